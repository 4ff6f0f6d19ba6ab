"""The sending side: reads what the ranks asked for ahead of the exchange, and packs it for each of them."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from weightlib.checkpoint import StoredTensor
from weightlib.cluster.addresses import Addresses, Pattern
from weightlib.cluster.inbox import Request
from weightlib.lazy.views import Copy, View
from weightlib.runtime.devices import CPU, host_buffer
from weightlib.runtime.memory import allocate
from weightlib.threads import Background, result_of

ROUNDS_AHEAD = 4
_THREADS = 16
#: Object storage is only fast with many requests in flight, so a long range is read in parts.
_PART_BYTES = 2 << 20


class _Read(NamedTuple):
    pattern: Pattern
    #: In its round's buffer.
    position: int
    parts: list[Future[None]]


class Outbox:
    def __init__(
        self,
        requests: Sequence[Sequence[Request]],
        addresses: Addresses,
        read: Callable[[Copy], None],
        device: torch.device,
    ) -> None:
        """`requests` has a list from each rank, and the exchange is between buffers on `device`."""
        self._device = device
        self._addresses, self._read, self._ranks = addresses, read, len(requests)
        self._asked: dict[int, list[tuple[int, Pattern]]] = defaultdict(list)
        for rank, asked in enumerate(requests):
            for round_, (start, length, counts, strides) in asked:
                self._asked[round_].append((rank, Pattern(start, length, tuple(counts), tuple(strides))))
        self._covers = {n: _cover(pattern for _, pattern in asked) for n, asked in self._asked.items()}
        self._most = max((sum(p.nbytes for p in cover) for cover in self._covers.values()), default=0)
        self._uploaded = None if device == CPU else allocate((self._most,), torch.uint8, device)
        self._pool = Background(_THREADS, "weightlib")
        self._buffers: dict[int, torch.Tensor] = {}
        self._started: dict[int, list[_Read]] = {}

    def sizes(self, round_: int) -> list[int]:
        sizes = [0] * self._ranks
        for rank, pattern in self._asked[round_]:
            sizes[rank] += pattern.nbytes
        return sizes

    def pack(self, round_: int, outgoing: torch.Tensor) -> None:
        """Wait for this round's reads, and put each rank's bytes in `outgoing`. Rounds must come in order."""
        if not round_:
            for ahead in range(ROUNDS_AHEAD):
                self._start(ahead)
        reads = self._started.pop(round_)
        for read in reads:
            for part in read.parts:
                result_of(part)
        if reads:
            nbytes = reads[-1].position + reads[-1].pattern.nbytes
            self._gather_shards(self._asked.pop(round_), reads, self._buffers[round_ % ROUNDS_AHEAD][:nbytes], outgoing)
        self._start(round_ + ROUNDS_AHEAD)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _gather_shards(
        self, asked: Sequence[tuple[int, Pattern]], reads: Sequence[_Read], data: torch.Tensor, outgoing: torch.Tensor
    ) -> None:
        if self._uploaded is not None:
            # Each byte crosses the bus once, however many ranks want it. This blocks, so the buffer is then free.
            data = self._uploaded[: len(data)].copy_(data)
        starts, done = [read.pattern.start for read in reads], 0
        for _, pattern in asked:
            cover, position, _ = reads[bisect.bisect_right(starts, pattern.start) - 1]
            if pattern == cover:
                within = Pattern(position, pattern.nbytes)
            else:
                within = pattern._replace(start=position + pattern.start - cover.start)
            within.gather(data, outgoing[done : done + pattern.nbytes])
            done += pattern.nbytes

    def _start(self, round_: int) -> None:
        self._started[round_] = []
        slot, position = round_ % ROUNDS_AHEAD, 0
        for pattern in self._covers.pop(round_, []):
            if slot not in self._buffers:
                self._buffers[slot] = self._new_buffer()
            data = self._buffers[slot][position : position + pattern.nbytes]
            file, offset = self._addresses.locate(pattern.start)
            stored = StoredTensor(file.name, torch.uint8, (pattern.stop - pattern.start,), file, offset)
            view = View(stored, 0, (*pattern.counts, pattern.length), (*pattern.strides, 1))
            parts = Copy(view, data.view(view.shape)).split(_PART_BYTES)
            self._started[round_].append(_Read(pattern, position, [self._pool.submit(self._read, p) for p in parts]))
            position += len(data)

    def _new_buffer(self) -> torch.Tensor:
        if self._device == CPU:
            return allocate((self._most,), torch.uint8, CPU)
        return host_buffer(self._most, self._device)


def _cover(asked: Iterable[Pattern]) -> list[Pattern]:
    """What to read, in order: one range for patterns that interleave or ranges that touch, the rest as it is."""
    cover: list[Pattern] = []
    for pattern in sorted(set(asked)):
        while cover and _joins(cover[-1], pattern):
            last = cover.pop()
            pattern = Pattern(last.start, max(last.stop, pattern.stop) - last.start)
        cover.append(pattern)
    return cover


def _joins(first: Pattern, second: Pattern) -> bool:
    return second.start < first.stop or (second.start == first.stop and not (first.counts or second.counts))
