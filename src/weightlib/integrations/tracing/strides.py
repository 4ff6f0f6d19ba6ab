"""Follows a strided copy back through relayouts, to indices of the tensor that it came from.

Each function returns `None` where the result is no longer one strided copy.
"""

import itertools
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from weightlib.integrations.tracing.layout import Layout
from weightlib.lazy.tensor import Shape
from weightlib.lazy.views import row_major
from weightlib.splits import Run

#: Beyond this many pieces, reading a tensor whole is quicker.
_MOST_PIECES = 1024


class Axis(NamedTuple):
    """Strides are in elements. Axes sort by their place in the source."""

    source_stride: int
    target_stride: int
    size: int


class CopyWindow(NamedTuple):
    """The elements that a copy takes from its source's storage, and where they go."""

    offset: int
    #: Outermost in the source first, with no axis of size 1 and no two that could be one.
    axes: tuple[Axis, ...]

    @classmethod
    def between(cls, source: Layout, target_strides: Shape) -> "CopyWindow":
        return cls(source.offset, _joined(list(map(Axis, source.strides, target_strides, source.shape))))


class CopyPiece(NamedTuple):
    """A part of a copy: the indices that it takes, and where they go, counting from the target's first element."""

    shape: Shape
    runs: tuple[Run, ...]
    target_offset: int
    target_strides: Shape


class _Placed(NamedTuple):
    run: Run
    target_offset: int
    target_stride: int


def through(window: CopyWindow, relayout: CopyWindow) -> CopyWindow | None:
    """`window` is on the dense storage that `relayout` fills. Gives the same elements in its source."""
    digits = sorted(relayout.axes, key=lambda axis: axis.target_stride, reverse=True)
    located = _locate(window, tuple([digit.size for digit in digits]))
    if located is None:
        return None
    offset, axes = relayout.offset, []
    for digit, (start, inside) in zip(digits, located, strict=True):
        offset += start * digit.source_stride
        axes += [axis._replace(source_stride=axis.source_stride * digit.source_stride) for axis in inside]
    return CopyWindow(offset, _joined(axes))


def pieces_of(window: CopyWindow, shape: Shape) -> list[CopyPiece] | None:
    """`window` is on a tensor of `shape`, laid out row-major."""
    located = _locate(window, shape)
    if located is None:
        return None
    choices = [_runs(start, inside) for start, inside in located]
    if prod(map(len, choices)) > _MOST_PIECES:
        return None
    return [
        CopyPiece(
            tuple(placed.run.size for placed in chosen),
            tuple(placed.run for placed in chosen),
            sum(placed.target_offset for placed in chosen),
            tuple(placed.target_stride for placed in chosen),
        )
        for chosen in itertools.product(*choices)
    ]


def _runs(start: int, axes: list[Axis], target_offset: int = 0) -> list[_Placed]:
    """The indices that `axes` take on one axis of the source, as runs that land evenly in the target."""
    match _joined(axes):
        case []:
            return [_Placed(Run(start, 1), target_offset, 1)]
        case [Axis(1, stride, size)]:
            return [_Placed(Run(start, size), target_offset, stride)]
        case [Axis(step, stride, size)]:
            return [_Placed(Run(start, 1, size, step), target_offset, stride)]
        case [Axis(step, jump, repeat), Axis(1, stride, size)] if jump == stride * size and step >= size:
            return [_Placed(Run(start, size, repeat, step), target_offset, stride)]
    (step, jump, repeat), *inner = _joined(axes)
    return [run for n in range(repeat) for run in _runs(start + n * step, inner, target_offset + n * jump)]


def _locate(window: CopyWindow, shape: Shape) -> list[tuple[int, list[Axis]]] | None:
    """For each axis of a row-major `shape`: the window's first index, and its axes that step along it."""
    units = row_major(shape)
    inside: list[list[Axis]] = [[] for _ in shape]
    waiting = list(window.axes)
    while waiting:
        stride, target_stride, size = waiting.pop()
        along = next((n for n, unit in enumerate(units) if unit <= stride < unit * shape[n]), None)
        if along is None or stride % units[along]:
            return None
        step = stride // units[along]
        if (size - 1) * step >= shape[along]:
            # The axis runs on into the next one out, which works if it wraps evenly.
            turn, uneven = divmod(shape[along], step)
            if uneven or size % turn:
                return None
            waiting.append(Axis(stride * turn, target_stride * turn, size // turn))
            size = turn
        inside[along].append(Axis(step, target_stride, size))
    located = []
    for unit, extent, axes in zip(units, shape, inside, strict=True):
        start = window.offset // unit % extent
        if start + sum([(axis.size - 1) * axis.source_stride for axis in axes]) >= extent:
            return None
        located.append((start, axes))
    return located


def _joined(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    joined: list[Axis] = []
    for axis in sorted(axes, reverse=True):
        if axis.size == 1:
            continue
        if joined and joined[-1][:2] == (axis.source_stride * axis.size, axis.target_stride * axis.size):
            axis = axis._replace(size=axis.size * joined.pop().size)
        joined.append(axis)
    return tuple(joined)
