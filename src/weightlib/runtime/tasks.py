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
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Computed, Lazy, Patch, Stack, covering, in_memory
from weightlib.lazy.views import Copy, View, copy_of
from weightlib.splits import Run

COPY_BYTES = 16 << 20
TASK_ELEMENTS = 16 << 20
#: A step's temporaries should stay in the cache, yet outweigh the Python that drives them.
TILE_ELEMENTS = 768 << 10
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


class _Wanted(NamedTuple):
    """A part of a step's result, and where it goes. `target` has the result's axes."""

    result: int
    runs: tuple[Run, ...]
    target: torch.Tensor


class StepTask(NamedTuple):
    step: Step
    element: int
    box: Box
    wanted: Sequence[_Wanted]

    @property
    def nbytes(self) -> int:
        return sum(target.nbytes for _, _, target in self._parts(self.box))

    @property
    def scratch_bytes(self) -> int:
        tile = next(_tiles(self.step, self.box, TILE_ELEMENTS))
        return _SCRATCH_PER_ELEMENT * self.step.depth * math.prod(map(len, tile))

    def sources(self) -> Sequence[StoredTensor]:
        operands = (self.step.operand_tile(operand, self.element, self.box) for operand in self.step.operands)
        return [tensor for operand in operands for tensor in sources(operand)]

    def views(self) -> Iterator[View]:
        for _, fresh in self._fresh_operands():
            for operand in fresh.values():
                yield from views_of(operand)

    def run(self, transfer: Transfer) -> None:
        tensors: dict[int, torch.Tensor] = {}
        for tile, fresh in self._fresh_operands():
            tensors |= {n: evaluate(operand, transfer) for n, operand in fresh.items()}
            self._write(tile, self.step.function(tile, *tensors.values()), transfer)

    def _write(self, tile: Box, computed: torch.Tensor | Sequence[torch.Tensor], transfer: Transfer) -> None:
        """The results die with this call, so that the next tile reuses their memory while it is in the cache."""
        results = [computed] if isinstance(computed, torch.Tensor) else computed
        self._check(tile, results)
        for result, runs, target in self._parts(tile):
            transfer(copy_of(in_memory(results[result], self.step.label), runs, target))

    def _fresh_operands(self) -> Iterator[tuple[Box, dict[int, Lazy]]]:
        """Each tile, with the operands that differ from the previous tile's."""
        previous: Box | None = None
        for tile in _tiles(self.step, self.box, TILE_ELEMENTS):
            fresh = {
                n: self.step.operand_tile(operand, self.element, tile)
                for n, operand in enumerate(self.step.operands)
                if previous is None or any(tile[a.axis] != previous[a.axis] for _, a in following(operand.geometry))
            }
            yield tile, fresh
            previous = tile

    def _parts(self, box: Box) -> Iterator[_Wanted]:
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
                yield _Wanted(result, tuple(run for _, run in piece), target[region] if region else target)

    def _check(self, tile: Box, results: Sequence[torch.Tensor]) -> None:
        # Strided copies would read the wrong elements of a misshapen result without complaint.
        sizes = tuple(map(len, tile))
        for result, declared in zip(results, self.step.results, strict=True):
            if result.shape != (expected := cell_shape(declared.geometry, sizes)):
                raise ValueError(f"{self.step.label} returned shape {tuple(result.shape)}, not {expected}")


def tasks_for(fills: Iterable[Fill]) -> Iterator[Task]:
    """Tasks that together write every element of every target once."""
    wanted: dict[tuple[Step, int], list[_Wanted]] = defaultdict(list)
    for lazy, tensor in fills:
        if lazy.shape != tensor.shape:
            raise ValueError(f"cannot write shape {lazy.shape} into shape {tuple(tensor.shape)}")
        for patch in lazy.patches:
            source, runs, target = patch.source, patch.runs, _region(patch, tensor)
            if source is None:
                yield ZeroTask(target)
            elif isinstance(source, StoredTensor):
                yield from map(CopyTask, copy_of(source, runs, target).split(COPY_BYTES))
            elif isinstance(source, Stack):
                for index, element in _elements(runs[0], target):
                    yield from map(CopyTask, copy_of(source.tensors[index], runs[1:], element).split(COPY_BYTES))
            else:
                _want(source, runs, target, wanted)
    # Everything wanted of a step is gathered first, so that a tile is computed once for all its uses.
    for (step, index), parts in wanted.items():
        for box in _boxes(step, parts):
            for chunk in _tiles(step, box, TASK_ELEMENTS):
                yield StepTask(step, index, chunk, parts)


def evaluate(lazy: Lazy, transfer: Transfer) -> torch.Tensor:
    """Compute a lazy tensor on the CPU, in this thread."""
    tensor = torch.empty(lazy.shape, dtype=lazy.dtype, device="cpu")
    for task in tasks_for([(lazy, tensor)]):
        task.run(transfer)
    return tensor


def views_of(lazy: Lazy) -> Iterator[View]:
    """What `evaluate` reads."""
    for task in tasks_for([(lazy, torch.empty(lazy.shape, dtype=lazy.dtype, device="meta"))]):
        yield from task.views()


def _region(patch: Patch, tensor: torch.Tensor) -> torch.Tensor:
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
    wanted: dict[tuple[Step, int], list[_Wanted]],
) -> None:
    if not source.step.batch:
        wanted[source.step, 0].append(_Wanted(source.result, runs, target))
        return
    for index, element in _elements(runs[0], target):
        wanted[source.step, index].append(_Wanted(source.result, runs[1:], element))


def _boxes(step: Step, parts: Sequence[_Wanted]) -> Iterator[Box]:
    """Disjoint boxes, aligned to the step's grain, that cover the wanted parts."""
    spans: list[list[range]] = [[] for _ in step.shape]
    for part in parts:
        geometry = step.results[part.result].geometry
        needed = [range(size) for size in step.shape]
        for position, along in following(geometry):
            run, grain = part.runs[position + len(geometry)], step.grain[along.axis]
            start = run.start // along.cells * along.elements
            stop = -(-run.stop // along.cells) * along.elements
            needed[along.axis] = range(start - start % grain, min(stop + -stop % grain, step.shape[along.axis]))
        for axis, span in enumerate(needed):
            spans[axis].append(span)
    return itertools.product(*map(_merged, spans))


def _merged(spans: list[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def _tiles(step: Step, box: Box, limit: int) -> Iterator[Box]:
    """Slabs of `box` of about `limit` elements, across the axis that keeps their bytes together."""
    divisible = [axis for axis in range(-len(box), 0) if len(box[axis]) > step.grain[axis]]
    elements = math.prod(map(len, box))
    if elements <= limit or not divisible:
        yield box
        return
    axis = step.slow_axis if step.slow_axis in divisible else divisible[0]
    edges, grain = box[axis], step.grain[axis]
    thickness = max(limit * len(edges) // elements // grain, 1) * grain
    tile = list(box)
    for start in range(edges.start, edges.stop, thickness):
        tile[axis] = range(start, min(start + thickness, edges.stop))
        yield from _tiles(step, tuple(tile), limit)
