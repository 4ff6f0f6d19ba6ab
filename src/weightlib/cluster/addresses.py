"""Strided sets of bytes, at addresses that mean the same on every rank."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from weightlib.checkpoint import Storage
from weightlib.lazy.tensor import Shape
from weightlib.lazy.views import View, row_major


class Pattern(NamedTuple):
    """Runs of `length` bytes, repeated along axes. They ascend and never overlap."""

    start: int
    length: int
    counts: Shape = ()
    strides: Shape = ()

    @property
    def nbytes(self) -> int:
        return self.length * math.prod(self.counts)

    @property
    def stop(self) -> int:
        last = sum((count - 1) * stride for count, stride in zip(self.counts, self.strides, strict=True))
        return self.start + last + self.length

    def clipped(self, start: int, stop: int) -> Iterator["Pattern"]:
        """The bytes from `start` up to `stop`, in order."""
        low, high = max(start, self.start), min(stop, self.stop)
        if low >= high:
            return
        if (low, high) == (self.start, self.stop):
            yield self
        elif not self.counts:
            yield Pattern(low, high - low)
        else:
            stride = self.strides[0]
            first, last = (low - self.start) // stride, (high - 1 - self.start) // stride
            row = Pattern(self.start + first * stride, self.length, self.counts[1:], self.strides[1:])
            yield from row.clipped(start, stop)
            if last > first + 1:
                yield self._replace(start=row.start + stride, counts=(last - first - 1, *row.counts))
            if last > first:
                yield from row._replace(start=self.start + last * stride).clipped(start, stop)

    def gather(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Pack these bytes of `source` into `target`."""
        if source.is_cpu:
            # numpy copies a run at a time, and starts no threads.
            run = np.dtype((np.void, self.length))
            runs = np.ndarray(self.counts, run, source.numpy(), self.start, self.strides)
            np.ndarray(self.counts, run, target.numpy())[...] = runs
        else:
            shape = (*self.counts, self.length)
            target.view(shape).copy_(source[self.start :].as_strided(shape, (*self.strides, 1)))


class Addresses:
    """Numbers the bytes of the agreed files, one file after another. Another rank's file is only a size."""

    def __init__(self, files: Sequence[Storage | int]) -> None:
        self._files = list(files)
        # The spare byte keeps a range from running on into the next file.
        self._bases = [0, *itertools.accumulate((f if isinstance(f, int) else f.size) + 1 for f in files)]
        self._base_of = {id(file): base for file, base in zip(files, self._bases, strict=False)}

    def locate(self, address: int) -> tuple[Storage, int]:
        n = bisect.bisect_right(self._bases, address) - 1
        file = self._files[n]
        assert isinstance(file, Storage)
        return file, address - self._bases[n]

    def pattern_of(self, view: View) -> tuple[Pattern, Shape] | None:
        """The bytes that a view needs, and its strides once they are packed. `None` outside the agreed files."""
        base = self._base_of.get(id(view.tensor.storage))
        if base is None or not view.nbytes:
            return None
        itemsize = view.tensor.dtype.itemsize
        pattern = Pattern(base + view.start, itemsize)
        for count, elements in zip(reversed(view.shape), reversed(view.strides), strict=True):
            start, length, counts, strides = pattern
            stride = elements * itemsize
            if count == 1:
                continue
            if stride < pattern.stop - start:
                # A pickle can hold a tensor whose elements share memory.
                return Pattern(start, view.span), view.strides
            if stride == length and not counts:
                pattern = Pattern(start, length * count)
            else:
                pattern = Pattern(start, length, (count, *counts), (stride, *strides))
        return pattern, row_major(view.shape)
