"""The sending side: reads a rank's ranges ahead of the exchange, and packs what each rank asked for."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from weightlib.checkpoint import StoredTensor
from weightlib.cluster.inbox import Request
from weightlib.cluster.patterns import Addresses, Pattern
from weightlib.cluster.schedule import Range
from weightlib.planning.views import Copy, View

#: Also the number of reading threads, which object storage needs many of.
ROUNDS_AHEAD = 8


class Outbox:
    def __init__(
        self,
        ranges: Sequence[Range],
        requests: Sequence[Sequence[Request]],
        addresses: Addresses,
        read: Callable[[Copy], None],
    ) -> None:
        """`ranges` are this rank's to read, in address order. `requests` has a list from each rank."""
        self._addresses, self._read, self._ranks = addresses, read, len(requests)
        self._reads: dict[int, list[range]] = defaultdict(list)
        for start, stop, _, round_ in ranges:
            reads = self._reads[round_]
            reads.append(range(reads.pop().start if reads and reads[-1].stop == start else start, stop))
        self._asked: dict[int, list[tuple[int, Pattern]]] = defaultdict(list)
        for rank, asked in enumerate(requests):
            for round_, pattern in asked:
                self._asked[round_].append((rank, Pattern(*pattern)))
        self._quota = max((sum(map(len, reads)) for reads in self._reads.values()), default=0)
        self._pool = ThreadPoolExecutor(ROUNDS_AHEAD, thread_name_prefix="weightlib")
        self._buffers: dict[int, torch.Tensor] = {}
        self._started: dict[int, list[tuple[torch.Tensor, Future[None]]]] = {}
        for round_ in range(ROUNDS_AHEAD):
            self._start(round_)

    def sizes(self, round_: int) -> list[int]:
        sizes = [0] * self._ranks
        for rank, pattern in self._asked[round_]:
            sizes[rank] += pattern.nbytes
        return sizes

    def pack(self, round_: int, outgoing: torch.Tensor) -> None:
        """Wait for this round's reads, and put each rank's bytes in `outgoing`. Rounds must come in order."""
        started = self._started.pop(round_)
        for _, read in started:
            read.result()
        sources = [data.numpy() for data, _ in started]
        starts = [read.start for read in self._reads[round_]]
        remaining = outgoing.numpy()
        for _, pattern in self._asked.pop(round_, []):
            n = bisect.bisect_right(starts, pattern.start) - 1
            pattern.gather(sources[n], starts[n], remaining)
            remaining = remaining[pattern.nbytes :]
        self._start(round_ + ROUNDS_AHEAD)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start(self, round_: int) -> None:
        self._started[round_] = []
        slot, position = round_ % ROUNDS_AHEAD, 0
        for read in self._reads[round_]:
            if slot not in self._buffers:
                with torch.inference_mode(False):
                    self._buffers[slot] = torch.empty(self._quota, dtype=torch.uint8, device="cpu")
            data = self._buffers[slot][position : position + len(read)]
            file, offset = self._addresses.locate(read.start)
            stored = StoredTensor(file.name, torch.uint8, (len(read),), file, offset)
            copy = Copy(View(stored, 0, stored.shape, (1,)), data)
            self._started[round_].append((data, self._pool.submit(self._read, copy)))
            position += len(read)
