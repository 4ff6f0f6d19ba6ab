"""Matches a trainer's tensors, which come a few at a time, with the names of the last source."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from weightlib.checkpoint import Checkpoint, StoredTensor
from weightlib.errors import CheckpointError, Problems, did_you_mean
from weightlib.lazy.tensor import Lazy, in_memory
from weightlib.loading.base import Lent
from weightlib.planner.binding import Bound
from weightlib.planner.model import PlannedModel
from weightlib.runtime.executor import Executor
from weightlib.splits import Fused
from weightlib.weights.contents import is_ordinary_float
from weightlib.weights.names import EXPERT, any_of, fill_layer
from weightlib.weights.stored import same_bits


class Arrivals:
    """A trainer may spell a name differently, stack experts that the files hold apart, or repeat a tied tensor."""

    def __init__(self, base: Checkpoint, model: PlannedModel) -> None:
        self.seen: set[str] = set()
        self._base = base
        self._roots = model.family.roots if model.family else ("",)
        self._is_ignored = any_of(model.family.ignored() if model.family else ())
        self._in_plan = model.planner.names.read_early if model.planner else set()
        self._respelled: dict[str, str] = {}
        self._stacked: dict[str, Bound] = {}
        #: The tensors that stand for two tied names, and the values that have come for them.
        self._tied: dict[str, torch.Tensor | None] = {}
        for bound in model.planner.bound if model.planner else ():
            self._learn(bound)

    def accept(self, given: Checkpoint) -> dict[str, StoredTensor]:
        """The given tensors under the base's names, checked against its headers."""
        accepted = {}
        problems = Problems()
        for tensor in given.tensors.values():
            with problems.collect():
                if tensor.name in given.pieces:
                    raise CheckpointError(f"{tensor.name} is in several files of {given.name}: keep one")
                for part in self._translated(tensor):
                    if self._is_new(part):
                        accepted[part.name] = part
        problems.raise_any()
        return accepted

    def _translated(self, tensor: StoredTensor) -> Iterator[StoredTensor]:
        name = tensor.name
        if name in self._base.tensors or name in self._respelled:
            yield tensor._replace(name=name if name in self._base.tensors else self._respelled[name])
        elif name in self._stacked and isinstance(tensor.storage, torch.Tensor):
            yield from _unstacked(self._stacked[name], tensor.storage, name)
        elif not self._is_ignored(name):
            raise CheckpointError(
                f"{name} is not a tensor of the loaded model{did_you_mean(name, self._base.tensors)}: "
                "use the names of its checkpoint"
            )

    def _is_new(self, tensor: StoredTensor) -> bool:
        name, old = tensor.name, self._base.tensors[tensor.name]
        if name in self._in_plan:
            raise CheckpointError(
                f"{name} describes its module's format, so it cannot come in a stream or a partial update: "
                "pass a complete source"
            )
        converts = tensor.dtype == old.dtype or (is_ordinary_float(tensor.dtype) and is_ordinary_float(old.dtype))
        if tensor.shape != old.shape or not converts:
            raise CheckpointError(
                f"{name} is {list(tensor.shape)} {tensor.dtype}, but the loaded model's is {list(old.shape)} "
                f"{old.dtype}: pass the full tensor, not a rank's share, in the form that the checkpoint has"
            )
        data = tensor.storage if isinstance(tensor.storage, torch.Tensor) else None
        if name not in self.seen:
            self.seen.add(name)
            if name in self._tied and data is not None:
                self._tied[name] = data.to("cpu", copy=True)
            return True
        earlier = self._tied.get(name)
        if earlier is None or data is None or not same_bits(earlier, data.cpu()):
            why = "is tied to another tensor that came with other values" if name in self._tied else "came twice"
            raise CheckpointError(f"{name} {why}: pass it once")
        return False

    def _learn(self, bound: Bound) -> None:
        modules = [experts[0].stored for experts in bound.parts]
        for stored in modules:
            if stored.borrowed_from:
                self._tied[stored.borrowed_from] = None
        for infos in (bound.declaration.weights, *bound.declaration.alternatives):
            if any(EXPERT in spelling for info in infos for spelling in info.spellings):
                continue
            if modules[0].experts is not None:
                rows = (bound.declaration.axes or (None, None))[1]
                if len(infos) == 1 and not infos[0].transposed and not (isinstance(rows, Fused) and rows.repeat > 1):
                    self._stacked |= dict.fromkeys(self._names(infos[0].spellings, bound.layer), bound)
            elif len(infos) == len(modules):
                for info, stored in zip(infos, modules, strict=True):
                    if info.transposed == stored.info.transposed and stored.has("weight"):
                        self._respelled |= dict.fromkeys(self._names(info.spellings, bound.layer), stored.label())

    def _names(self, spellings: Iterable[str], layer: int | None) -> Iterator[str]:
        for spelling in spellings:
            name = fill_layer(spelling, layer)
            yield name
            if name.startswith(self._roots[0]):
                yield from (root + name.removeprefix(self._roots[0]) for root in self._roots)


def without_tied_copies(base: Checkpoint, model: PlannedModel) -> Checkpoint:
    """Where a tied head is stored too, and is equal, forget it, so that updating either name updates both."""
    modules = (bound.first.stored for bound in (model.planner.bound if model.planner else ()))
    tied = [stored.header() for stored in modules if stored.info.ties and not stored.borrowed_from]
    if len(tied) != 2 or tied[0] is None or tied[1] is None or not _are_equal(tied[0], tied[1]):
        return base
    return replace(base, tensors={name: tensor for name, tensor in base.tensors.items() if tensor is not tied[1]})


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if isinstance(first.storage, Lent) or isinstance(second.storage, Lent):
        sums = [getattr(tensor.storage, "checksum", None) for tensor in (first, second)]
        return sums[0] is not None and sums[0] == sums[1]
    return same_bits(*Executor().tensors([Lazy.stored(first), Lazy.stored(second)], torch.device("cpu")))


def _unstacked(bound: Bound, stack: torch.Tensor, name: str) -> Iterator[StoredTensor]:
    names = [[own for held in experts for own in held.stored.own_names()] for experts in bound.parts]
    rows = [experts[0].content.shape[1] for experts in bound.parts]
    if stack.shape[:2] != (len(names[0]), sum(rows)) or not bound.first.stored.has("weight"):
        raise CheckpointError(
            f"{name} is {list(stack.shape)}, but the loaded model has {len(names[0])} experts of {sum(rows)} rows: "
            "pass the full tensor, in the form that the checkpoint has"
        )
    for part, part_names in zip(stack.split(rows, dim=1), names, strict=True):
        yield from map(in_memory, part.unbind(), part_names)
