"""Decides who reads what, and when. Every rank works out the same schedule from the same wishes."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

#: One rank's rows of (first address, last address + 1, due). What is needed sooner has a lower due.
Spans: TypeAlias = npt.NDArray[np.int64]


class Range(NamedTuple):
    start: int
    stop: int
    reader: int
    round: int


class Schedule:
    """Divides the bytes where spans overlap among the ranks that want them, `quota` bytes a rank and round.

    A span that overlaps no other is left out: its rank reads it straight into place.
    """

    def __init__(self, spans: Sequence[Spans], quota: int) -> None:
        extents = _shared_extents(spans)
        total = sum(extent.stop - extent.start for extent in extents)
        #: In address order.
        self.ranges = sorted(_deal(extents, len(spans), min(quota, -(-total // len(spans)))))
        self.rounds = max((found.round + 1 for found in self.ranges), default=0)
        self._stops = [found.stop for found in self.ranges]

    def overlapping(self, start: int, stop: int) -> Iterator[Range]:
        for n in range(bisect.bisect_right(self._stops, start), len(self.ranges)):
            if self.ranges[n].start >= stop:
                return
            yield self.ranges[n]


class _Extent(NamedTuple):
    start: int
    stop: int
    audience: npt.NDArray[np.int64]


def _shared_extents(spans: Sequence[Spans]) -> list[_Extent]:
    """The unions of overlapping spans, soonest due first.

    So a weight's scales and LoRA factors travel with it, wherever they are stored, and nothing waits long.
    """
    rows = np.concatenate(spans)
    if not len(rows):
        return []
    order = np.argsort(rows[:, 0], kind="stable")
    ranks = np.repeat(np.arange(len(spans)), [len(own) for own in spans])[order]
    starts, stops, dues = rows[order].T
    reach = np.maximum.accumulate(stops)
    firsts = np.flatnonzero(np.concatenate([[True], starts[1:] >= reach[:-1]]))
    ends = np.append(firsts[1:], len(rows))
    starts, stops, dues = starts[firsts], reach[ends - 1], np.minimum.reduceat(dues, firsts)
    soonest = np.lexsort((stops - starts, dues))
    return [
        _Extent(int(starts[n]), int(stops[n]), np.unique(ranks[firsts[n] : ends[n]]))
        for n in soonest[(ends - firsts)[soonest] > 1]
    ]


def _deal(extents: Sequence[_Extent], ranks: int, quota: int) -> Iterator[Range]:
    """Only a rank that wants part of an extent reads from it, so none opens a file that it would not alone."""
    # How far each rank's rounds are booked, in bytes.
    booked = np.zeros(ranks, dtype=np.int64)
    for start, stop, audience in extents:
        # Ranks that share bytes keep in step, or the one behind would have to hold on to them.
        booked[audience] = np.maximum(booked[audience], (booked[audience].max() // quota - 1) * quota)
        while start < stop:
            reader = int(audience[np.argmin(booked[audience] // quota)])
            round_, used = divmod(int(booked[reader]), quota)
            size = min(quota - used, stop - start)
            yield Range(start, start + size, reader, round_)
            booked[reader] += size
            start += size
