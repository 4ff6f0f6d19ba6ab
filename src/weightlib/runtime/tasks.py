"""Breaks lazy tensors into tasks of bounded size that can run in any order."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch

from weightlib.lazy.geometry import Along, cell_shape, following
from weightlib.lazy.sources import indices, sources
from weightlib.lazy.steps import Box, Step
from weightlib.lazy.storage import Storage, StoredTensor
from weightlib.lazy.tensor import Computed, Lazy, Patch, Stack, covering, in_memory
from weightlib.lazy.views import Copy, View, copy_of
from weightlib.runtime.devices import CPU
from weightlib.runtime.tiles import ResultPart, boxes, tiles
from weightlib.splits import Run

COPY_BYTES = 16 << 20
TASK_ELEMENTS = 16 << 20
#: A step's temporaries should stay in the cache, yet outweigh the Python that drives them.
TILE_ELEMENTS = 768 << 10
#: On a device they should outweigh the launching of kernels. Nested steps divide this among them.
DEVICE_TILE_ELEMENTS = 16 << 20
#: An operand, a float32 result and one more temporary.
_SCRATCH_PER_ELEMENT = 12

#: A lazy tensor, and the tensor of the same shape that it is written to.
Fill: TypeAlias = tuple[Lazy, torch.Tensor]
#: Performs one copy.
Transfer: TypeAlias = Callable[[Copy], None]


class Task(Protocol):
    @property
    def nbytes(self) -> int:
        """How much the task writes."""

    @property
    def scratch_bytes(self) -> int:
        """Roughly how much memory it needs while it runs."""

    def sources(self) -> Sequence[StoredTensor]:
        """The stored tensors that it may read from. The first decides its turn."""

    def views(self) -> Iterator[View]:
        """Exactly what it will read, in order."""

    def run(self, transfer: Transfer) -> None: ...


class CopyTask(NamedTuple):
    copy: Copy

    @property
    def nbytes(self) -> int:
        return self.copy.target.nbytes

    @property
    def scratch_bytes(self) -> int:
        return 0

    def sources(self) -> Sequence[StoredTensor]:
        return (self.copy.view.tensor,)

    def views(self) -> Iterator[View]:
        yield self.copy.view

    def run(self, transfer: Transfer) -> None:
        transfer(self.copy)


class StackTask(NamedTuple):
    """The same part of several tensors in files. A task for each would cost more than its copy."""

    #: The part of the first tensor.
    first: View
    tensors: Sequence[StoredTensor]
    #: Has a leading axis for the tensors, and their dtype.
    targets: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.targets.nbytes

    @property
    def scratch_bytes(self) -> int:
        return 0

    def sources(self) -> Sequence[StoredTensor]:
        return self.tensors

    def views(self) -> Iterator[View]:
        return (self.first._replace(tensor=tensor) for tensor in self.tensors)

    def copies(self) -> Iterator[Copy]:
        return map(Copy, self.views(), self.targets.unbind())

    def run(self, transfer: Transfer) -> None:
        for copy in self.copies():
            transfer(copy)


class ZeroTask(NamedTuple):
    target: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.target.nbytes

    @property
    def scratch_bytes(self) -> int:
        return 0

    def sources(self) -> Sequence[StoredTensor]:
        return ()

    def views(self) -> Iterator[View]:
        yield from ()

    def run(self, transfer: Transfer) -> None:
        # As bytes, since some one-byte float types have no zero or no fill kernel.
        (self.target.view(torch.uint8) if self.target.itemsize == 1 else self.target).zero_()


class StepTask(NamedTuple):
    step: Step
    element: int
    box: Box
    wanted: Sequence[ResultPart]
    #: Where the function runs.
    device: torch.device = CPU

    @property
    def nbytes(self) -> int:
        return sum(target.nbytes for _, _, target in self._parts(self.box))

    @property
    def scratch_bytes(self) -> int:
        tile = next(self._tiles())
        return _SCRATCH_PER_ELEMENT * self.step.depth * math.prod(map(len, tile))

    def sources(self) -> Sequence[StoredTensor]:
        operands = (self.step.operand_tile(operand, self.element, self.box) for operand in self.step.operands)
        return [tensor for operand in operands for tensor in sources(operand)]

    def views(self) -> Iterator[View]:
        for _, fresh in self._fresh_operands():
            for operand in fresh.values():
                yield from views_of(operand, self.device)

    def run(self, transfer: Transfer) -> None:
        tensors: dict[int, torch.Tensor] = {}
        for tile, fresh in self._fresh_operands():
            tensors |= {n: evaluate(operand, transfer, self.device) for n, operand in fresh.items()}
            self._write(tile, self.step.function(tile, *tensors.values()), transfer)

    def _write(self, tile: Box, computed: torch.Tensor | Sequence[torch.Tensor], transfer: Transfer) -> None:
        """The results die with this call, so that the next tile reuses their memory while it is in the cache."""
        results = [computed] if isinstance(computed, torch.Tensor) else computed
        self._check(tile, results)
        for result, runs, target in self._parts(tile):
            transfer(copy_of(in_memory(results[result], self.step.label), runs, target))

    def _tiles(self) -> Iterator[Box]:
        limit = TILE_ELEMENTS if self.device == CPU else DEVICE_TILE_ELEMENTS // self.step.depth
        return tiles(self.step, self.box, limit)

    def _fresh_operands(self) -> Iterator[tuple[Box, dict[int, Lazy]]]:
        """Each tile, with the operands that differ from the previous tile's."""
        previous: Box | None = None
        for tile in self._tiles():
            fresh = {
                n: self.step.operand_tile(operand, self.element, tile)
                for n, operand in enumerate(self.step.operands)
                if previous is None or any(tile[a.axis] != previous[a.axis] for _, a in following(operand.geometry))
            }
            yield tile, fresh
            previous = tile

    def _parts(self, box: Box) -> Iterator[ResultPart]:
        """The wanted parts inside `box`, with indices that count from its corner."""
        for result, runs, target in self.wanted:
            pieces = []
            for run, along in zip(runs, self.step.results[result].geometry, strict=False):
                if isinstance(along, Along) and along.cut:
                    edges = box[along.axis]
                    pieces.append(list(run.clipped(along.count(edges.start), along.count(edges.stop))))
                else:
                    pieces.append([(0, run)])
            for piece in itertools.product(*pieces):
                region = tuple(slice(position, position + run.size) for position, run in piece)
                yield ResultPart(result, tuple(run for _, run in piece), target[region] if region else target)

    def _check(self, tile: Box, results: Sequence[torch.Tensor]) -> None:
        # Strided copies would read the wrong elements of a misshapen result without complaint.
        sizes = tuple(map(len, tile))
        for result, declared in zip(results, self.step.results, strict=True):
            if result.shape != (expected := cell_shape(declared.geometry, sizes)):
                raise ValueError(f"{self.step.label} returned shape {tuple(result.shape)}, not {expected}")


def tasks_for(fills: Iterable[Fill], steps_on: torch.device = CPU) -> Iterator[Task]:
    """Tasks that together write every element of every target once."""
    wanted: dict[tuple[Step, int], list[ResultPart]] = defaultdict(list)
    for lazy, tensor in fills:
        if lazy.shape != tensor.shape:
            raise ValueError(f"cannot write shape {lazy.shape} into shape {tuple(tensor.shape)}")
        for patch in lazy.patches:
            source, runs, target = patch.source, patch.runs, region_of(patch, tensor)
            if source is None:
                yield ZeroTask(target)
            elif isinstance(source, StoredTensor):
                yield from map(CopyTask, copy_of(source, runs, target).split(COPY_BYTES))
            elif isinstance(source, Stack):
                yield from _stack_tasks([source.tensors[index] for index in indices(runs[0])], runs[1:], target)
            else:
                _want(source, runs, target, wanted)
    # Everything wanted of a step is gathered first, so that a tile is computed once for all its uses.
    for (step, index), parts in wanted.items():
        for box in boxes(step, parts):
            for chunk in tiles(step, box, TASK_ELEMENTS):
                yield StepTask(step, index, chunk, parts, steps_on)


def unstacked(tasks: Iterable[Task]) -> Iterator[Task]:
    """The same work, with a task for each tensor of a stack."""
    for task in tasks:
        yield from map(CopyTask, task.copies()) if isinstance(task, StackTask) else (task,)


def evaluate(lazy: Lazy, transfer: Transfer, device: torch.device = CPU) -> torch.Tensor:
    """Compute a lazy tensor in this thread."""
    tensor = torch.empty(lazy.shape, dtype=lazy.dtype, device=device)
    for task in tasks_for([(lazy, tensor)], device):
        task.run(transfer)
    return tensor


def views_of(lazy: Lazy, device: torch.device = CPU) -> Iterator[View]:
    """What `evaluate` reads."""
    for task in tasks_for([(lazy, torch.empty(lazy.shape, dtype=lazy.dtype, device="meta"))], device):
        yield from task.views()


def _stack_tasks(tensors: Sequence[StoredTensor], runs: tuple[Run, ...], targets: torch.Tensor) -> Iterator[Task]:
    if len(tensors) > 1 and targets.nbytes <= len(tensors) * COPY_BYTES:
        files = {id(tensor.storage): tensor.storage for tensor in tensors}.values()
        is_uniform = {(tensor.dtype, tensor.strides) for tensor in tensors} == {(targets.dtype, tensors[0].strides)}
        if is_uniform and all(isinstance(file, Storage) for file in files):
            view, first = copy_of(tensors[0], runs, targets[0])
            shape, strides = (len(tensors), *first.shape), (targets.stride(0), *first.stride())
            yield StackTask(view, tensors, targets.as_strided(shape, strides))
            return
    for tensor, target in zip(tensors, targets.unbind(), strict=True):
        yield from map(CopyTask, copy_of(tensor, runs, target).split(COPY_BYTES))


def region_of(patch: Patch, tensor: torch.Tensor) -> torch.Tensor:
    """The part of `tensor` that a patch covers, with its axes in the source's order."""
    if patch[1:] == covering(tensor.shape):
        return tensor
    strides = [0] * len(patch.runs)
    offset = int(tensor.storage_offset())
    for axis, position, stride in zip(patch.axes, patch.corner, tensor.stride(), strict=True):
        strides[axis] = stride
        offset += position * stride
    return tensor.as_strided([run.size for run in patch.runs], strides, offset)


def _elements(run: Run, target: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    return zip(indices(run), target.unbind(), strict=True)


def _want(
    source: Computed,
    runs: tuple[Run, ...],
    target: torch.Tensor,
    wanted: dict[tuple[Step, int], list[ResultPart]],
) -> None:
    if not source.step.batch:
        wanted[source.step, 0].append(ResultPart(source.result, runs, target))
        return
    for index, element in _elements(runs[0], target):
        wanted[source.step, index].append(ResultPart(source.result, runs[1:], element))
