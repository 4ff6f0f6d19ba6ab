"""Finds the parts of a stored module that an adapter changes, whatever names and layout it was trained under."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import torch

from weightlib.errors import AdapterError
from weightlib.lazy.geometry import Along, elementwise
from weightlib.lazy.steps import Box, Operand, Result, Step, reordered
from weightlib.lazy.tensor import Lazy, Shape, concat
from weightlib.lora.keys import Entry
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.splits import Fused, Run, Selection
from weightlib.splits.fused import Axis, Reordered
from weightlib.weights.declaration import Declaration
from weightlib.weights.names import EXPERT, fill_layer
from weightlib.weights.stored import StoredModule


class _Spelling(NamedTuple):
    """A name that a weight, or one segment of it, may have had in training."""

    name: str
    segment: str | None = None
    transposed: bool = False
    #: The name is the fused layout's, whose rows are in transformers' order however they are stored.
    is_alias: bool = False


class Origin(NamedTuple):
    """What a step keeps of a target, to name it when its data is bad."""

    adapter: str
    module: str
    rank: int
    has_several_experts: bool


@dataclass(frozen=True)
class Target:
    """A block of a stored module, and the adapter's entries for it."""

    adapter: OpenAdapter
    stored: StoredModule
    #: One, or one for each expert of the block. Those are all alike.
    entries: Sequence[Entry]
    per_expert: bool = False
    #: The block's experts, counted from the stored module's first, and its rows. `None` is all of them.
    experts: range | None = None
    rows: range | None = None
    #: Where the entry covers more segments than the module: the module's rows in it, and how many it has.
    window: tuple[range, int] | None = None
    #: The block's row `order[j]` is the entry's row j.
    order: Selection | None = None
    #: A whole tensor in the entry is [in, out].
    transposed: bool = False

    @property
    def entry(self) -> Entry:
        return self.entries[0]

    @property
    def origin(self) -> Origin:
        return Origin(self.adapter.name, self.entry.module, self.entry.rank, len(self.entries) > 1)

    def part(self, name: str) -> Lazy:
        """A tensor of the entry as it is stored, or a stack of each expert's. It now counts as used."""
        tensors = [self.adapter.use(entry, name) for entry in self.entries]
        return Lazy.stacked(tensors) if self.per_expert else Lazy.stored(tensors[0])

    def covers(self, whole: Shape) -> bool:
        return all(len(span) == whole[axis] for axis, span in self._spans())

    def block(self, whole: Lazy) -> Lazy:
        for axis, span in self._spans():
            whole = whole.take(axis, span_selection(span))
        return whole

    def pasted(self, whole: Lazy, block: Lazy) -> Lazy:
        """`whole`, with `block` in place of this block. The rest is not touched."""
        return _pasted(whole, block, self._spans())

    def entry_shape(self, whole: Shape) -> Shape:
        """The shape of the parameter that the entry was trained on, for a module of shape `whole`."""
        shape = list(whole)
        for axis, span in self._spans():
            shape[axis] = len(span)
        if self.window:
            shape[self.stored.is_stack] = self.window[1]
        if self._is_one_of_stack:
            shape[0] = self.stored.axes[0].extent if self.stored.axes else shape[0]
        return tuple(shape)

    def in_block(self, value: Lazy) -> Lazy:
        """The block's part of a tensor whose experts and rows are the entry's."""
        axis = int(self.stored.is_stack)
        if self._is_one_of_stack and self.stored.experts:
            value = value.narrow(0, self.stored.experts.start, self.stored.experts.stop)
        if self.window:
            value = value.take(axis, span_selection(self.window[0]))
        return reordered(value, axis, self.order) if self.order else value

    def misfit(self, part: str, expected: Sequence[int]) -> AdapterError:
        tensor = self.entry.parts[part]
        return AdapterError(
            f"{tensor.name} in {self.adapter.name} has shape {list(tensor.shape)}, but {self.stored.label()} and "
            f"the adapter's config call for {list(expected)}. Check that the adapter was trained on this model, "
            "and that the config was saved with it"
        )

    @property
    def _is_one_of_stack(self) -> bool:
        return self.stored.experts is not None and not self.per_expert

    def _spans(self) -> list[tuple[int, range]]:
        spans = [(0, self.experts), (int(self.stored.is_stack), self.rows)]
        return [(axis, span) for axis, span in spans if span is not None]


def find_targets(
    adapter: OpenAdapter, stored: StoredModule, declaration: Declaration, *, of_weight: bool = False
) -> list[Target]:
    """The blocks of `stored` that the adapter has entries for. They do not overlap.

    With `of_weight`, `stored` is a bias, and the entries are those for its module's weight.
    """
    axes = None if declaration.process_fun else declaration.axes
    rows = axes[stored.is_stack] if axes and len(axes) == len(stored.axes or ()) > stored.is_stack else None
    spans = segment_spans(rows)
    own = stored.segment if isinstance(rows, Fused) and stored.axes and rows not in stored.axes else None
    spellings = [_Spelling(stored.template, own, stored.info.transposed)]
    if rows is not None:
        spellings += _other_spellings(declaration, rows, stored)

    owner: str | None = fill_layer(declaration.name, stored.layer)
    if of_weight:
        owner = None
        spellings = [s._replace(name=s.name.removesuffix("bias") + "weight") for s in spellings]
    found: dict[str | None, list[Target]] = {}
    for spelling in spellings:
        segment, block, window = spelling.segment, None, None
        if segment in found or (found and (segment is None or own is not None or None in found)):
            continue
        if segment != own:
            if own is None and segment in spans:
                block = spans[segment]
            elif segment is None and own in spans and rows is not None:
                window = spans[own], rows.extent
            else:
                continue
        axis = rows.parts[segment] if isinstance(rows, Fused) and segment else rows
        order = axis.order if spelling.is_alias and isinstance(axis, Reordered) else None
        targets = [
            Target(adapter, stored, entries, ids is not None, ids, block, window, order, spelling.transposed)
            for ids, entries in _entries(adapter, stored, spelling.name, owner)
        ]
        if targets:
            found[segment] = targets
    return [target for targets in found.values() for target in targets]


def tied_target(adapter: OpenAdapter, stored: StoredModule) -> Target | None:
    """The entry for the weight that this one is tied to."""
    for name in stored.info.ties:
        if entry := adapter.find(stored.names.resolve(name, stored.layer), stored.names):
            return Target(adapter, stored, [entry], transposed=stored.info.transposed)
    return None


def _entries(
    adapter: OpenAdapter, stored: StoredModule, name: str, owner: str | None
) -> Iterator[tuple[range | None, list[Entry]]]:
    """The entry of this name, or each run of experts whose entries are alike."""
    if EXPERT not in name:
        if entry := adapter.find(name, stored.names, owner):
            yield None, [entry]
        return
    ids = stored.experts or range((stored.shape and stored.shape[0]) or 0)
    found = [adapter.find(name.replace(EXPERT, str(expert)), stored.names, owner) for expert in ids]
    start = 0
    for _, group in groupby(found, _likeness):
        run = list(group)
        if entries := [entry for entry in run if entry]:
            yield range(start, start + len(run)), entries
        start += len(run)


def _likeness(entry: Entry | None) -> object:
    return entry and (
        entry.rank,
        entry.scale,
        entry.outputs_are_columns,
        {part: (t.shape, t.dtype) for part, t in entry.parts.items()},
    )


def _other_spellings(declaration: Declaration, rows: Axis, stored: StoredModule) -> Iterator[_Spelling]:
    """transformers renames and restacks some checkpoints as it loads them, and adapters keep its names."""
    parts = rows.parts if isinstance(rows, Fused) else {}
    for infos in (declaration.weights, *declaration.alternatives):
        if len(infos) in (1, len(parts)):
            for info, segment in zip(infos, parts if len(infos) > 1 else [None], strict=True):
                for name in info.spellings:
                    yield _Spelling(stored.names.resolve(name, stored.layer), segment, info.transposed)

    module, _, kind = fill_layer(declaration.name, stored.layer).rpartition(".")
    parent, _, last = module.rpartition(".")
    # A short convolution has the segments of the projections before it, but is none of them.
    if not module or kind not in ("weight", "bias") or (parts and "conv" in last):
        return
    if stored.is_stack:
        yield _Spelling(module if kind == "weight" else f"{module}_bias")
        parent, module = f"{parent}.{EXPERT}", f"{parent}.{EXPERT}.{last}"
    if not parts:
        yield _Spelling(f"{module}.{kind}", is_alias=True)
    for segment, axis in parts.items():
        if not isinstance(axis, Fused):
            yield _Spelling(f"{parent}.{segment}_proj.{kind}", segment, is_alias=True)


def segment_spans(rows: Axis | None) -> dict[str, range]:
    """Where each segment lies on an axis that holds them one after another, or alternates them row by row."""
    if not isinstance(rows, Fused):
        return {}
    if rows.repeat > 1:
        step = len(rows.parts)
        alternates = rows.extent == rows.repeat * step
        return {name: range(n, rows.extent, step) for n, name in enumerate(rows.parts)} if alternates else {}
    stops = accumulate(part.extent for part in rows.parts.values())
    return {n: range(stop - part.extent, stop) for (n, part), stop in zip(rows.parts.items(), stops, strict=True)}


def _pasted(whole: Lazy, block: Lazy, spans: Sequence[tuple[int, range]]) -> Lazy:
    if not spans:
        return block
    axis, span = spans[0]
    if span.step > 1:
        return _interleaved(whole, block, axis, span)
    middle = _pasted(whole.narrow(axis, span.start, span.stop), block, spans[1:])
    return concat([whole.narrow(axis, 0, span.start), middle, whole.narrow(axis, span.stop, whole.shape[axis])], axis)


def span_selection(span: range) -> Selection:
    return Selection.from_runs([Run(span.start, 1, len(span), span.step)])


def _interleaved(whole: Lazy, block: Lazy, axis: int, rows: range) -> Lazy:
    """A step, as a patch cannot fill every other row."""
    geometry = elementwise(len(whole.shape))
    sparse = (*geometry[:axis], Along(axis - len(geometry), rows.step), *geometry[axis + 1 :])
    dtype = torch.promote_types(whole.dtype, block.dtype)
    operands = [Operand(whole.to(dtype), geometry), Operand(block, sparse)]
    paste = partial(_paste_rows, axis, slice(rows.start, None, rows.step))
    return Step("interleave", whole.shape, operands, [Result(dtype, geometry)], paste, any_device=True).outputs()[0]


def _paste_rows(axis: int, rows: slice, _: Box, whole: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    result = whole.clone()
    result.movedim(axis, 0)[rows] = block.movedim(axis, 0)
    return result
