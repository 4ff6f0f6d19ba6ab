"""Computations that run tile by tile on a rank's share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import torch

from weightlib.lazy.geometry import Along, Geometry, cell_shape, elementwise, following
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Computed, Lazy, Shape, Stack, concat
from weightlib.splits import Run, Selection

#: The part of the logical tensor that a tile covers: one range for each axis.
Box: TypeAlias = tuple[range, ...]


class Operand(NamedTuple):
    """An input of a step, and how its tiles follow the step's."""

    value: Lazy
    #: Describes the value's last axes. An empty geometry hands all of it to every tile.
    geometry: Geometry = ()


class Result(NamedTuple):
    """An output of a step."""

    dtype: torch.dtype
    geometry: Geometry


@dataclass(frozen=True, eq=False)
class Step:
    """`function(box, *operands)` gives a tile of each result from the matching tile of each operand.

    Tiles are whole cells of every operand and result, so splits of the results may fall anywhere. Operands
    arrive as contiguous tensors, which the function must not change. It is a module-level function or a
    `partial` of one, so that a plan pickles.

    Public: `outputs`.
    """

    label: str
    #: The logical shape, without the batch axis.
    shape: Shape
    operands: Sequence[Operand]
    results: Sequence[Result]
    function: Callable[..., torch.Tensor | Sequence[torch.Tensor]]
    #: Logical axes that the function reduces along, and so must see whole. Counted from the end.
    reduces: tuple[int, ...] = ()
    #: Empty, or the size of a leading axis on every operand and result, which the function does not see.
    batch: Shape = ()
    #: The function takes operands on any device, and checks their values only through `flags`. Others get the CPU's.
    any_device: bool = False
    #: The function only checks its operands, and its result equals each of them.
    only_checks: bool = False

    def outputs(self) -> list[Lazy]:
        """One for each of `results`."""
        return [
            Lazy.whole(Computed(self, n), self.batch + cell_shape(result.geometry, self.shape), result.dtype)
            for n, result in enumerate(self.results)
        ]

    @cached_property
    def grain(self) -> Shape:
        """What a tile's edges must be multiples of, on each logical axis."""
        grain = [1] * len(self.shape)
        tensors: list[Operand | Result] = [*self.operands, *self.results]
        for tensor in tensors:
            for _, along in following(tensor.geometry):
                grain[along.axis] = math.lcm(grain[along.axis], along.elements)
        for axis in range(-len(self.shape), 0):
            followed = all(any(a.axis == axis for _, a in following(r.geometry)) for r in self.results)
            if axis in self.reduces or not followed:
                grain[axis] = max(self.shape[axis], 1)
        return tuple(grain)

    @cached_property
    def depth(self) -> int:
        """The most steps that are under way while this one runs, as when a merge dequantizes its operand."""
        return 1 + max((step.depth for step in self._inner()), default=0)

    @cached_property
    def runs_anywhere(self) -> bool:
        return self.any_device and all(step.runs_anywhere for step in self._inner())

    @cached_property
    def slow_axis(self) -> int:
        """The logical axis along which the first operand's bytes lie furthest apart."""
        if self.operands:
            value, geometry = self.operands[0]
            for position, along in following(geometry):
                if position == _slow_axis(value, len(self.batch)):
                    return along.axis
        return -len(self.shape)

    def operand_tile(self, operand: Operand, element: int, box: Box) -> Lazy:
        """The part of `operand` that `box` needs, for one element of the batch."""
        tile = operand.value.element(element) if self.batch else operand.value
        for position, along in following(operand.geometry):
            edges = box[along.axis]
            tile = tile.narrow(position, along.count(edges.start), along.count(edges.stop))
        return tile

    def _inner(self) -> list["Step"]:
        """The steps whose results are its operands."""
        patches = (patch for operand in self.operands for patch in operand.value.patches)
        return [patch.source.step for patch in patches if isinstance(patch.source, Computed)]


def check(label: str, values: Sequence[Lazy], function: Callable[..., None], batch: Shape = ()) -> Lazy:
    """A value whose only use is that computing it calls `function(*values)`, which raises on bad data."""

    operands = [Operand(value) for value in values]
    return Step(label, (), operands, [Result(torch.uint8, ())], partial(_checked, function), batch=batch).outputs()[0]


def discarded(value: Lazy) -> Lazy:
    """A byte for each row. Computing it computes `value`, a tile at a time."""
    if not value.shape:
        return value
    geometry = elementwise(len(value.shape))
    operands, results = [Operand(value, geometry)], [Result(torch.uint8, geometry[:1])]
    return Step("discard", value.shape, operands, results, _row_bytes, any_device=True).outputs()[0]


def reshape(value: Lazy, shape: Shape) -> Lazy:
    """Any lazy tensor in another shape. Unless it is one whole stored tensor, any part of it reads all of it."""
    if (direct := value.reshaped(shape)) is not None:
        return direct
    if len(value.patches) == 1 and isinstance(source := value.patches[0].source, Computed):
        inner = source.step.operands[0].value if source.step.function is _reshaped else None
        if inner is not None and inner.shape == shape and value.patches == source.step.outputs()[0].patches:
            return inner.to(value.dtype)
    axes = tuple(range(-len(shape), 0))
    result = Result(value.dtype, elementwise(len(shape)))
    return Step("reshape", shape, [Operand(value)], [result], _reshaped, axes, any_device=True).outputs()[0]


def reordered(value: Lazy, axis: int, order: Selection) -> Lazy:
    """The result's index `order[j]` is `value`'s j. A step, as inverting a strided order takes a patch for each."""
    gather = partial(_gather, axis, torch.tensor(list(order), device="cpu").argsort())
    geometry = elementwise(len(value.shape))
    operands, results = [Operand(value, geometry)], [Result(value.dtype, geometry)]
    step = Step("reorder", value.shape, operands, results, gather, (axis - len(value.shape),), any_device=True)
    return step.outputs()[0]


def scattered(pieces: Sequence[tuple[Run, Lazy]], axis: int, size: int) -> Lazy:
    """Each piece at its run's indices, on an axis of `size`. The runs do not overlap, and the rest is zeros."""
    joined = concat([value for _, value in pieces], axis)
    order = Selection.from_runs(run for run, _ in pieces)
    if all(run.repeat == 1 for run in order.runs):
        taken, stop = [], 0
        for position, run in sorted(order.placed(), key=lambda placed: placed[1].start):
            taken += [Selection.padding(run.start - stop), Selection.span(position, position + run.size)]
            stop = run.stop
        return joined.take(axis, Selection.join([*taken, Selection.padding(size - stop)]))
    rest = Selection.of(sorted(set(range(size)).difference(order)))
    padded = joined.take(axis, Selection.span(0, len(order)) + Selection.padding(len(rest)))
    return reordered(padded, axis, order + rest)


def scaled(value: Lazy, factor: float) -> Lazy:
    """Multiplied in at least float32."""
    geometry, dtype = elementwise(len(value.shape)), torch.promote_types(value.dtype, torch.float32)
    operands, results = [Operand(value, geometry)], [Result(dtype, geometry)]
    step = Step("scale", value.shape, operands, results, partial(_multiply, factor), any_device=True)
    return step.outputs()[0].to(value.dtype)


def _gather(axis: int, index: torch.Tensor, _: Box, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.index_select(axis, index.to(tensor.device))


def _multiply(factor: float, _: Box, tile: torch.Tensor) -> torch.Tensor:
    return tile.to(torch.promote_types(tile.dtype, torch.float32)) * factor


def _checked(function: Callable[..., None], _: Box, *tensors: torch.Tensor) -> torch.Tensor:
    function(*tensors)
    return torch.zeros((), dtype=torch.uint8)


def _row_bytes(_: Box, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(len(tensor), dtype=torch.uint8)


def _reshaped(box: Box, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape([len(edges) for edges in box])


def _slow_axis(value: Lazy, batch_axes: int) -> int | None:
    """The axis of `value`, counted from the end, that is its source's outermost."""
    if not value.patches or len(value.shape) <= batch_axes:
        return None
    source, _, axes, _ = value.patches[0]
    own = axes[batch_axes:]
    slowest = min(own)
    if isinstance(source, Computed):
        geometry = source.step.results[source.result].geometry
        for n, along in enumerate(geometry, len(source.step.batch)):
            if isinstance(along, Along) and along.axis == source.step.slow_axis and n in own:
                slowest = n
    elif not isinstance(source, StoredTensor | Stack):
        return None
    return own.index(slowest) - len(own)
