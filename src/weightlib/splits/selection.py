"""Ordered choices of indices along one axis."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_PADDING = -1


class Run(NamedTuple):
    """`repeat` blocks of `length` ascending indices, whose starts are `stride` apart.

    Public: `start`, `length`, `repeat`, `stride`.
    """

    start: int
    length: int
    repeat: int = 1
    stride: int = 0

    @property
    def is_padding(self) -> bool:
        return self.start == _PADDING

    @property
    def size(self) -> int:
        return self.length * self.repeat

    @property
    def stop(self) -> int:
        return self.start + (self.repeat - 1) * self.stride + self.length

    def shifted(self, by: int) -> "Run":
        return Run(self.start + by, self.length, self.repeat, self.stride)

    def count_below(self, index: int) -> int:
        """How many of the run's indices are smaller than `index`."""
        if index <= self.start:
            return 0
        if index >= self.stop:
            return self.size
        if self.repeat == 1:
            return index - self.start
        blocks, rest = divmod(index - self.start, self.stride)
        return blocks * self.length + min(rest, self.length)

    def between(self, first: int, last: int) -> Iterator["Run"]:
        """The run's elements at positions `first` up to `last`."""
        while first < last:
            block, inside = divmod(first, self.length)
            start = _PADDING if self.is_padding else self.start + block * self.stride + inside
            blocks = 0 if inside else (last - first) // self.length
            if blocks > 1:
                run = Run(start, self.length, blocks, self.stride)
            else:
                run = Run(start, min(self.length - inside, last - first))
            yield run
            first += run.size

    def take(self, positions: "Run") -> Iterator["Run"]:
        """The run's elements at `positions`."""
        if self.is_padding:
            yield Run(_PADDING, positions.size)
        elif self.repeat == 1:
            yield positions.shifted(self.start)
        else:
            for block in range(positions.repeat):
                first = positions.start + block * positions.stride
                yield from self.between(first, first + positions.length)

    def clipped(self, low: int, high: int) -> Iterator[tuple[int, "Run"]]:
        """The parts whose indices lie in [low, high): each one's position, and its indices less `low`."""
        position = self.count_below(low)
        for run in self.between(position, self.count_below(high)):
            yield position, run.shifted(-low)
            position += run.size


@dataclass(frozen=True, slots=True)
class Selection:
    """Indices in order. They may repeat (redundant experts) and include padding, which reads as zero.

    Public: `span`, `of`, `padding`, `from_runs`.
    """

    runs: tuple[Run, ...] = ()

    @classmethod
    def span(cls, start: int, stop: int) -> "Selection":
        """The indices from `start` up to `stop`."""
        return cls((Run(start, stop - start),) if stop > start else ())

    @classmethod
    def of(cls, indices: Iterable[int]) -> "Selection":
        """These indices, in this order."""
        if isinstance(indices, range) and indices.step == 1:
            return cls.span(indices.start, indices.stop)
        return cls.from_runs(Run(index, 1) for index in indices)

    @classmethod
    def padding(cls, size: int) -> "Selection":
        """`size` elements that read as zero."""
        return cls((Run(_PADDING, size),) if size > 0 else ())

    @classmethod
    def from_runs(cls, runs: Iterable[Run]) -> "Selection":
        """Join `runs`, merging neighbours so that each becomes one copy."""
        merged: list[Run] = []
        for run in runs:
            if not run.size:
                continue
            if run.repeat == 1 or run.stride == run.length:
                run = Run(run.start, run.size)
            if merged and _continues(merged[-1], run):
                merged[-1] = Run(merged[-1].start, merged[-1].length + run.length)
            else:
                merged.append(run)
        return cls(tuple(merged))

    @classmethod
    def join(cls, selections: Iterable["Selection"]) -> "Selection":
        return cls.from_runs(run for selection in selections for run in selection.runs)

    def __len__(self) -> int:
        return sum(run.size for run in self.runs)

    def __add__(self, other: "Selection") -> "Selection":
        return Selection.join((self, other))

    def __iter__(self) -> Iterator[int | None]:
        """Every index in order, with `None` for padding."""
        for run in self.runs:
            for block in range(run.repeat):
                start = run.start + block * run.stride
                yield from [None] * run.length if run.is_padding else range(start, start + run.length)

    @property
    def real(self) -> "Selection":
        """The selection without its padding."""
        return Selection.from_runs(run for run in self.runs if not run.is_padding)

    @property
    def hull(self) -> range:
        """The smallest range that holds every real index."""
        runs = self.real.runs
        return range(min((r.start for r in runs), default=0), max((r.stop for r in runs), default=0))

    def placed(self) -> Iterator[tuple[int, Run]]:
        """Each run, with the position at which it begins."""
        position = 0
        for run in self.runs:
            yield position, run
            position += run.size

    def take(self, positions: "Selection") -> "Selection":
        """This selection's elements at `positions`."""
        runs: list[Run] = []
        for wanted in positions.runs:
            if wanted.is_padding:
                runs.append(wanted)
                continue
            for position, run in self.placed():
                for _, inside in wanted.clipped(position, position + run.size):
                    runs.extend(run.take(inside))
        return Selection.from_runs(runs)


def _continues(first: Run, second: Run) -> bool:
    if first.is_padding or second.is_padding:
        return first.is_padding and second.is_padding
    return first.repeat == second.repeat == 1 and first.stop == second.start
