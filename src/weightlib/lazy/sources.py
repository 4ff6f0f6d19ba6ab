"""Which stored tensors a lazy tensor is made from, and putting others in their place."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from weightlib.lazy.steps import Step
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Computed, Lazy, Patch, Stack, in_memory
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


def unaliased(targets: Iterable[torch.Tensor]) -> Callable[[StoredTensor], StoredTensor]:
    """A change that copies each source in the targets' own memory, which a write could spoil before it is read."""
    written = {(target.device, target.untyped_storage().data_ptr()) for target in targets}

    def change(tensor: StoredTensor) -> StoredTensor:
        data = tensor.storage
        if isinstance(data, torch.Tensor) and (data.device, data.untyped_storage().data_ptr()) in written:
            return in_memory(data.clone(), tensor.name)
        return tensor

    return change


class Substitution:
    """Rewrites lazy tensors to read `change(tensor)` for each stored tensor. Shared steps stay shared."""

    def __init__(self, change: Callable[[StoredTensor], StoredTensor]) -> None:
        self._change = change
        self._steps: dict[Step, Step] = {}

    def __call__(self, value: Lazy) -> Lazy:
        return value._replace(patches=tuple(self._patch(patch) for patch in value.patches))

    def _patch(self, patch: Patch) -> Patch:
        source = patch.source
        if isinstance(source, StoredTensor):
            return patch._replace(source=self._change(source))
        if isinstance(source, Stack):
            tensors = list(source.tensors)
            for index in indices(patch.runs[0]):
                tensors[index] = self._change(tensors[index])
            return patch._replace(source=Stack(tensors))
        if source is None:
            return patch
        if source.step not in self._steps:
            # A step that computes in float32 should see wider sources unrounded. Any other has fixed its dtypes.
            is_wide = all(result.dtype in (torch.float32, torch.float64) for result in source.step.results)
            rewrite = self._widened if is_wide else self
            operands = [operand._replace(value=rewrite(operand.value)) for operand in source.step.operands]
            self._steps[source.step] = replace(source.step, operands=operands)
        return patch._replace(source=Computed(self._steps[source.step], source.result))

    def _widened(self, value: Lazy) -> Lazy:
        changed = self(value)
        for old, new in zip(sources(value), sources(changed), strict=True):
            if new.dtype != old.dtype:
                changed = changed.to(torch.promote_types(changed.dtype, new.dtype))
        return changed


def indices(run: Run) -> Iterator[int]:
    for block in range(run.repeat):
        yield from range(run.start + block * run.stride, run.start + block * run.stride + run.length)
