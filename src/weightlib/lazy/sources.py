"""Which stored tensors a lazy tensor is made from, and putting others in their place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import torch

from weightlib.lazy.steps import Step, reshape
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Computed, Lazy, Patch, Stack, covering, in_memory, patchwork
from weightlib.splits import Run, Selection


def sources(value: Lazy) -> Iterator[StoredTensor]:
    """The stored tensors that `value` reads, perhaps more than once each."""
    for source, runs, _, _ in value.patches:
        if isinstance(source, StoredTensor):
            yield source
        elif isinstance(source, Stack):
            yield from (source.tensors[index] for index in indices(runs[0]))
        elif source is not None:
            for operand, _ in source.step.operands:
                yield from sources(operand.take(0, Selection(runs[:1])) if source.step.batch else operand)


def by_leading_index(patch: Patch) -> Iterator[Patch]:
    """The patch, divided into one for each index of the lazy tensor's first axis."""
    source, runs, axes, corner = patch
    for position, index in enumerate(indices(runs[axes[0]]), corner[0]):
        yield Patch(source, (*runs[: axes[0]], Run(index, 1), *runs[axes[0] + 1 :]), axes, (position, *corner[1:]))


def without_checks(value: Lazy) -> Lazy:
    """With the operands of each step that only checks in its place. Where there are several, their patches overlap."""
    patches: list[Patch] = []
    for patch in value.patches:
        if isinstance(patch.source, Computed) and patch.source.step.only_checks:
            for operand, _ in patch.source.step.operands:
                patches += _within(without_checks(operand), patch)
        else:
            patches.append(patch)
    return value._replace(patches=tuple(patches))


def unaliased(targets: Iterable[torch.Tensor]) -> "Substitution":
    """Copies each source in the targets' own memory, which a write could spoil before it is read."""
    written = {(target.device, target.untyped_storage().data_ptr()) for target in targets}
    copies: dict[int, torch.Tensor] = {}

    def change(tensor: StoredTensor) -> StoredTensor:
        data = tensor.storage
        if not isinstance(data, torch.Tensor) or (data.device, data.untyped_storage().data_ptr()) not in written:
            return tensor
        if id(data) not in copies:
            copies[id(data)] = data.clone()
        return in_memory(copies[id(data)], tensor.name)

    return Substitution(change)


class Substitution:
    """Rewrites lazy tensors to read `change(tensor)`, of as many elements, for each stored tensor.

    Shared steps stay shared.
    """

    def __init__(self, change: Callable[[StoredTensor], StoredTensor]) -> None:
        self._change = change
        self._steps: dict[Step, Step] = {}

    def __call__(self, value: Lazy) -> Lazy:
        return Lazy(value.shape, value.dtype, tuple([new for patch in value.patches for new in self._patch(patch)]))

    def _patch(self, patch: Patch) -> Sequence[Patch]:
        source = patch.source
        if isinstance(source, StoredTensor):
            new = self._changed(source)
            return (patch,) if new is source else _within(Lazy.stored(new), patch)
        if isinstance(source, Stack):
            tensors = list(source.tensors)
            for index in indices(patch.runs[0]):
                tensors[index] = self._changed(tensors[index])
            return _within(Lazy.stacked(tensors), patch)
        if source is None:
            return (patch,)
        if source.step not in self._steps:
            # A step that computes in float32 should see wider sources unrounded. Any other has fixed its dtypes.
            is_wide = all(result.dtype in (torch.float32, torch.float64) for result in source.step.results)
            rewrite = self._widened if is_wide else self
            operands = [operand._replace(value=rewrite(operand.value)) for operand in source.step.operands]
            self._steps[source.step] = replace(source.step, operands=operands)
        return (patch._replace(source=Computed(self._steps[source.step], source.result)),)

    def _changed(self, tensor: StoredTensor) -> StoredTensor:
        new = self._change(tensor)
        if new.shape == tensor.shape:
            return new
        return patchwork(new.name, reshape(Lazy.stored(new), tensor.shape))

    def _widened(self, value: Lazy) -> Lazy:
        wider = {new.dtype for old in sources(value) if (new := self._change(old)).dtype != old.dtype}
        return self(value).to(reduce(torch.promote_types, wider, value.dtype))


def _within(whole: Lazy, patch: Patch) -> Sequence[Patch]:
    """The patches that take from `whole` what `patch` takes from its own source, and put it in the same place."""
    if len(whole.patches) == 1 and whole.patches[0][1:] == covering(whole.shape):
        return (patch._replace(source=whole.patches[0].source),)
    for axis, run in enumerate(patch.runs):
        whole = whole.take(axis, Selection((run,))) if axis < len(whole.shape) else whole.unsqueeze(axis)
    # Axes that the patch does not lie along have one index, and go.
    dropped = [axis for axis in range(len(patch.runs)) if axis not in patch.axes]
    whole = whole.permuted([*dropped, *patch.axes])
    for _ in dropped:
        whole = whole.element(0)
    return [inner._replace(corner=tuple(map(add, inner.corner, patch.corner))) for inner in whole.patches]


def indices(run: Run) -> Iterator[int]:
    for block in range(run.repeat):
        yield from range(run.start + block * run.stride, run.start + block * run.stride + run.length)
