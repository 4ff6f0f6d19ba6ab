"""Strided windows on stored tensors: the unit of reading."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Shape
from weightlib.splits import Run


class View(NamedTuple):
    """Offsets and strides are in elements, from the tensor's first. Strides descend."""

    tensor: StoredTensor
    offset: int
    shape: Shape
    strides: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.tensor.dtype.itemsize

    @property
    def start(self) -> int:
        """The position of the first byte in the storage."""
        return self.tensor.offset + self.offset * self.tensor.dtype.itemsize

    @property
    def span(self) -> int:
        """The number of bytes from the first to the last, with the gaps."""
        last = sum([(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)])
        return (last + 1) * self.tensor.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return self.strides == row_major(self.shape)

    @property
    def key(self) -> tuple[int, int, Shape, Shape, torch.dtype]:
        """Equal for views of the same elements."""
        return id(self.tensor.storage), self.start, self.shape, self.strides, self.tensor.dtype


class Copy(NamedTuple):
    """Fill `target`, which has the view's shape and any dtype, strides and device."""

    view: View
    target: torch.Tensor

    def split(self, limit: int, *, count_gaps: bool = False) -> Iterator["Copy"]:
        """Pieces of at most `limit` bytes, or of one element, on both sides."""
        (tensor, offset, shape, strides), target = self
        size = max(self.view.span if count_gaps else 0, self.view.nbytes, target.nbytes)
        if size <= limit or not shape:
            yield self
            return
        rows = shape[0] * limit // size
        if rows <= 1:
            for row in range(shape[0]):
                view = View(tensor, offset + row * strides[0], shape[1:], strides[1:])
                yield from Copy(view, target[row]).split(limit, count_gaps=count_gaps)
            return
        for row in range(0, shape[0], rows):
            count = min(rows, shape[0] - row)
            view = View(tensor, offset + row * strides[0], (count, *shape[1:]), strides)
            piece = Copy(view, target[row : row + count])
            yield from piece.split(limit, count_gaps=True) if count_gaps else (piece,)


def copy_of(tensor: StoredTensor, runs: tuple[Run, ...], target: torch.Tensor) -> Copy:
    """The copy of `runs` of `tensor` into `target`, whose axes are the tensor's."""
    offset, shape, strides, target_strides = _fewest_axes(runs, strides_of(tensor), target.stride())
    return Copy(View(tensor, offset, shape, strides), target.as_strided(shape, target_strides))


@lru_cache(maxsize=1024)  # Every layer asks the same.
def _fewest_axes(runs: tuple[Run, ...], source: Shape, target: Shape) -> tuple[int, Shape, Shape, Shape]:
    """A copy's offset, shape, source strides and target strides, with its axes in storage order."""
    offset = 0
    axes: list[tuple[int, int, int]] = []
    for run, stride, target_stride in zip(runs, source, target, strict=False):
        offset += run.start * stride
        axes.append((run.stride * stride, run.length * target_stride, run.repeat))
        axes.append((stride, target_stride, run.length))
    shape: list[int] = []
    strides: list[int] = []
    target_strides: list[int] = []
    for stride, target_stride, size in sorted(axes, reverse=True):
        if size == 1:
            continue
        if shape and strides[-1] == stride * size and target_strides[-1] == target_stride * size:
            size *= shape.pop()
            del strides[-1], target_strides[-1]
        shape.append(size)
        strides.append(stride)
        target_strides.append(target_stride)
    return offset, tuple(shape), tuple(strides), tuple(target_strides)


def strides_of(tensor: StoredTensor) -> Shape:
    if tensor.strides is not None:
        return tensor.strides
    if isinstance(tensor.storage, torch.Tensor) and not tensor.storage.is_contiguous():
        return tensor.storage.stride()
    return row_major(tensor.shape)


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)
