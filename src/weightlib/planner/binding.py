"""Matches a declaration with a checkpoint's headers. Nothing here depends on the rank."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from weightlib.errors import CheckpointError, Problems, QuantError
from weightlib.lazy.tensor import Shape
from weightlib.options import LoadConfig
from weightlib.splits import Dim, Experts
from weightlib.splits.fused import Axis
from weightlib.weights.contents import Packed, Plain
from weightlib.weights.declaration import CkptWeightInfo, Declaration
from weightlib.weights.family import DRAFT, TEXT
from weightlib.weights.module import Leaf
from weightlib.weights.names import EXPERT, Names, Verbatim, fill_layer, module_of
from weightlib.weights.stored import StoredModule, UnevenExperts


class BoundModule(NamedTuple):
    """The whole content of a stored module, and how each of its axes is split."""

    stored: StoredModule
    content: Plain | Packed
    axes: tuple[Axis, ...]
    #: Set if a plugin's layout takes only this segment of its rows.
    segment: str = ""

    @property
    def row_axis(self) -> int:
        return int(self.stored.is_stack)

    def segment_name(self, parts: int) -> str:
        """What its rows are called in a weight of so many parts, unless they hold several segments."""
        return self.segment or (self.stored.segment if parts > 1 else "")


class Bound(NamedTuple):
    """A weight of one layer, found in the checkpoint."""

    name: str
    declaration: Declaration
    layer: int | None
    #: For each `CkptWeightInfo`: its content, or each expert's where they are not stored alike.
    parts: Sequence[Sequence[BoundModule]]
    #: The name of the family's stack that it belongs to.
    stack: str = TEXT
    #: A plugin's layout wants it as [in, out].
    transposed: bool = False

    @property
    def is_text(self) -> bool:
        return self.stack == TEXT

    @property
    def text_layer(self) -> int | None:
        """Its layer, as pipeline stages and expert placements count them."""
        return self.layer if self.stack in (TEXT, DRAFT) else None

    @property
    def first(self) -> BoundModule:
        return self.parts[0][0]

    @property
    def modules(self) -> list[BoundModule]:
        return [part for experts in self.parts for part in experts]


def bind(leaf: Leaf, names: Names, options: LoadConfig, layer: int | None, stack: str) -> Bound | None:
    """`None` if the weight is optional and absent."""
    parts = []
    problems = Problems()
    for stored in locate(leaf, names, options, layer):
        with problems.collect():
            parts.append(read_whole(leaf, stored))
    problems.raise_any()
    return Bound(fill_layer(leaf.name, layer), leaf.declaration, layer, parts, stack) if parts else None


def locate(leaf: Leaf, names: Names, options: LoadConfig, layer: int | None) -> list[StoredModule]:
    """The weight's stored modules, in the spelling that this checkpoint uses."""
    declaration, components = leaf.declaration, leaf.stored_as

    def find(spellings: Sequence[str]) -> str | None:
        for spelling in spellings:
            template = names.resolve(spelling, layer)
            first = template if isinstance(template, Verbatim) else template.replace(EXPERT, "0")
            for component in components:
                if names.companion(first, component) in names.tensors:
                    return template
        return None

    infos, found = declaration.weights, [find(info.spellings) for info in declaration.weights]
    for alternative in declaration.alternatives:
        if not any(found) and any(others := [find(info.spellings) for info in alternative]):
            infos, found = alternative, others

    if not any(found) and all(info.optional and not info.tied_to for info in infos):
        return []
    modules = []
    for info, template, (segment, axes) in zip(infos, found, declaration.stored_axes(infos), strict=True):
        borrowed = None if template else find(info.ties)
        # A fused weight has no place for a gap, but a process_fun can cope with one.
        if not (template or borrowed) and info.optional and (declaration.process_fun or not any(found)):
            continue
        template = template or _likeliest(info, names, layer, found)
        experts = None
        if EXPERT in template and not isinstance(template, Verbatim):
            if axes is not None and not (axes and isinstance(axes[0], Experts)):
                axes = (Experts(), *axes)
            declared = axes[0].size if axes and isinstance(axes[0], Experts) else None
            experts = range(declared or _count_experts(template, leaf, names))
        segment = segment or module_of(template).rpartition(".")[2]
        modules.append(StoredModule(names, options, info, template, axes, segment, experts, borrowed, layer))
    return modules


def read_whole(leaf: Leaf, stored: StoredModule) -> list[BoundModule]:
    try:
        return [bound_module(stored, leaf.read(stored))]
    except UnevenExperts:
        problems = Problems()
        parts = []
        for expert in stored.each_expert():
            with problems.collect():
                parts += read_whole(leaf, expert)
        problems.raise_any()
        if any(part.content.shape != parts[0].content.shape for part in parts):
            raise CheckpointError(f"the experts of {stored.template} differ in shape, so they cannot stack") from None
        count = len(parts)
        return [part._replace(axes=(Experts(count), *part.axes[1:])) for part in parts]
    except (CheckpointError, QuantError):
        stored.names.write_off(stored.own_names())
        raise


def bound_module(stored: StoredModule, content: Plain | Packed) -> BoundModule:
    return BoundModule(stored, content, sized_axes(stored, content.shape))


def sized_axes(stored: StoredModule, shape: Shape) -> tuple[Axis, ...]:
    """The declared axes, with the sizes that the declaration left open."""
    axes = stored.axes or [Experts() if stored.is_stack and not n else Dim() for n in range(len(shape))]
    pairs = zip(axes, shape, strict=True)
    return tuple([replace(a, size=size) if isinstance(a, Dim) and a.size is None else a for a, size in pairs])


def _likeliest(info: CkptWeightInfo, names: Names, layer: int | None, siblings: Sequence[str | None]) -> str:
    """The spelling to report an absent tensor under: one whose parent module a sibling shows to exist."""
    spellings = [names.resolve(spelling, layer) for spelling in info.spellings]
    parents = {module_of(sibling).rpartition(".")[0] for sibling in siblings if sibling}
    return next((s for s in spellings if module_of(s).rpartition(".")[0] in parents), spellings[0])


def _count_experts(template: str, leaf: Leaf, names: Names) -> int:
    config = names.checkpoint.config
    if config is not None and config.num_experts:
        return config.num_experts

    def is_stored(expert: int) -> bool:
        weight = template.replace(EXPERT, str(expert))
        return any(names.companion(weight, component) in names.tensors for component in leaf.stored_as)

    total = next(expert for expert in count(1) if not is_stored(expert))
    # Without a count to go by, a gap must not pass for the end.
    before = template.partition(EXPERT)[0]
    numbers = (name.removeprefix(before).partition(".")[0] for name in names.tensors if name.startswith(before))
    return max([total, *(int(number) + 1 for number in numbers if number.isdecimal() and len(number) < 6)])
