"""Writes to a module's memory: those that still wait, and how much has been written."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from operator import attrgetter
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from weightlib.integrations.tracing.layout import Layout, span_of, storage_key, strided_parts
from weightlib.lazy.sources import sources
from weightlib.lazy.storage import Storage
from weightlib.runtime.devices import on_callers_streams
from weightlib.runtime.executor import Executor
from weightlib.runtime.tasks import Fill
from weightlib.threads import Background, result_of

#: Waiting writes are started in the background once there are this many, or this many bytes of them.
BATCH_WRITES, BATCH_BYTES = 2048, 256 << 20

_START, _STOP = attrgetter("start"), attrgetter("stop")


class _Waiting(NamedTuple):
    """Writes whose bytes may overlap. Tasks run in any order, so each is in a later wave than those before."""

    start: int
    stop: int
    waves: list[list[Fill]]


class _Memory:
    """One storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        # Lets the engine free a parameter that it replaces, yet keeps its identity from being reused.
        self._identity = StorageWeakRef(storage)
        self.written: set[Layout] = set()
        self.may_wait = True
        #: Whether a write to it has begun.
        self.has_changed = False


class Writes:
    """Puts off writes to some tensors, so that they are read together, in file order and in parallel.

    With a `background` executor, they are read in batches while the engine goes on. With `in_temporaries`, writes
    also wait in tensors that the engine makes meanwhile.
    """

    def __init__(
        self,
        tensors: Iterable[torch.Tensor],
        executor: Executor,
        background: Executor | None = None,
        *,
        in_temporaries: bool = False,
    ) -> None:
        #: For what cannot wait.
        self.executor = executor
        self._background, self._in_temporaries = background, in_temporaries
        self._memories: dict[int, _Memory] = {}
        self.start_counting(tensors)
        self._temporaries: dict[int, _Memory] = {}
        #: By storage: disjoint, in order.
        self._waiting: dict[int, list[_Waiting]] = defaultdict(list)
        self._running: dict[int, list[_Waiting]] = {}
        self._batch: Future[None] | None = None
        self._count = self._nbytes = 0
        self._pool = Background(1, "weightlib-traced")
        self._may_wait = True

    def start_counting(self, tensors: Iterable[torch.Tensor]) -> None:
        self._memories |= {storage_key(p): _Memory(p.untyped_storage()) for t in tensors for p in strided_parts(t)}

    def adopt(self, tensor: torch.Tensor) -> None:
        """The engine has just made this tensor."""
        if self._in_temporaries and (key := storage_key(tensor)):
            self._temporaries[key] = _Memory(tensor.untyped_storage())

    def add(self, target: torch.Tensor, place: Layout, fills: list[Fill]) -> None:
        """Do the writes that fill `target`, now or before anything looks at it."""
        key = target.untyped_storage()._cdata
        memory = self._memories.get(key) or self._temporaries.get(key)
        if memory is not None:
            memory.written.add(place)
        if memory is None or not (memory.may_wait and self._may_wait):
            self._begin(key)
            self.executor.fill(fills)
            return
        waiting, (start, stop) = self._waiting[key], span_of(place)
        overlap = _overlapping(waiting, start, stop)
        if earlier := waiting[overlap]:
            start, stop = min(start, earlier[0].start), max(stop, earlier[-1].stop)
            waiting[overlap] = [_Waiting(start, stop, [*_in_waves(earlier), fills])]
        else:
            waiting.insert(overlap.start, _Waiting(start, stop, [fills]))
        if self._background is not None and key in self._memories:
            self._count += 1
            self._nbytes += stop - start
            if self._count >= BATCH_WRITES or self._nbytes >= BATCH_BYTES:
                self._start_batch(self._background)

    def note(self, target: torch.Tensor) -> bool:
        """Count `target` as written. Returns whether the write is to take place."""
        if memory := self._memories.get(storage_key(target)):
            memory.written.add(Layout.of(target))
            memory.has_changed = True
        return True

    def settle(self, tensor: torch.Tensor) -> None:
        """Do the waiting writes that may touch `tensor`."""
        key = storage_key(tensor)
        if key not in self._waiting and key not in self._running:
            return
        span, waiting, running = span_of(Layout.of(tensor)), self._waiting[key], self._running.get(key, [])
        overlap = _overlapping(waiting, *span)
        due, waiting[overlap] = waiting[overlap], []
        if running and (due or running[_overlapping(running, *span)]):
            self._await_batch()
        if due:
            self._begin(key)
            _run(_in_waves(due), self.executor)

    def expose(self, tensor: torch.Tensor) -> None:
        """The tensor's memory can now be reached unseen, so no write to it may wait any more."""
        key = storage_key(tensor)
        if memory := self._memories.get(key) or self._temporaries.get(key):
            memory.may_wait = False
            if key in self._running:
                self._await_batch()
            if due := self._waiting.pop(key, None):
                self._begin(key)
                _run(_in_waves(due), self.executor)

    def waiting_files(self) -> list[Storage]:
        fills = (fill for waiting in self._waiting.values() for wave in _in_waves(waiting) for fill in wave)
        places = {id(tensor.storage): tensor.storage for value, _ in fills for tensor in sources(value)}
        return [file for file in places.values() if isinstance(file, Storage)]

    def take_waiting(self) -> list[list[Fill]]:
        """The writes that still wait, for the caller to do, one wave after another."""
        self._await_batch()
        return _in_waves(found for waiting in self._take().values() for found in waiting)

    def finish(self) -> None:
        """Do every waiting write, and each later one at once."""
        self._may_wait = False
        _run(self.take_waiting(), self.executor)

    def close(self) -> None:
        """Drop what waits, and leave nothing running."""
        self._may_wait = False
        self._waiting.clear()
        self._pool.shutdown()
        self._batch, self._running = None, {}

    def bytes_written(self, tensor: torch.Tensor) -> int | None:
        """Never too low. `None` for memory that is not watched, such as a parameter made since."""
        memory = self._memories.get(storage_key(tensor))
        if memory is None:
            return None
        start, stop = span_of(Layout.of(tensor))
        spans = ((place, *span_of(place)) for place in memory.written)
        return sum(place.nbytes for place, first, last in spans if first < stop and start < last)

    def has_changed(self, tensor: torch.Tensor) -> bool:
        memories = (self._memories.get(storage_key(part)) for part in strided_parts(tensor))
        return any(memory is not None and memory.has_changed for memory in memories)

    def _begin(self, key: int) -> None:
        if memory := self._memories.get(key):
            memory.has_changed = True

    def _take(self) -> dict[int, list[_Waiting]]:
        taken, self._waiting = self._waiting, defaultdict(list)
        self._count = self._nbytes = 0
        for key, waiting in taken.items():
            if waiting:
                self._begin(key)
        return taken

    def _start_batch(self, executor: Executor) -> None:
        """One batch runs at a time, which keeps writes in order. Meanwhile the next one grows."""
        if self._batch is None or self._batch.done():
            self._await_batch()
            self._running = dict(self._take())
            waves = _in_waves(found for running in self._running.values() for found in running)
            written = {target.device for wave in waves for _, target in wave}
            self._batch = self._pool.submit(on_callers_streams(_run, written), waves, executor)

    def _await_batch(self) -> None:
        if self._batch is not None:
            result_of(self._batch)
        self._batch, self._running = None, {}


class RehearsedWrites(Writes):
    """Counts the writes to some tensors, and does none of them."""

    def add(self, target: torch.Tensor, place: Layout, fills: list[Fill]) -> None:
        if self.note(target):
            super().add(target, place, fills)

    def note(self, target: torch.Tensor) -> bool:
        super().note(target)
        return storage_key(target) not in self._memories


def _overlapping(disjoint: list[_Waiting], start: int, stop: int) -> slice:
    first = bisect_right(disjoint, start, key=_STOP)
    return slice(first, bisect_left(disjoint, stop, first, key=_START))


def _in_waves(disjoint: Iterable[_Waiting]) -> list[list[Fill]]:
    waves: dict[int, list[Fill]] = defaultdict(list)
    for found in disjoint:
        for n, wave in enumerate(found.waves):
            waves[n] += wave
    return list(waves.values())


def _run(waves: Iterable[list[Fill]], executor: Executor) -> None:
    for wave in waves:
        executor.fill(wave)
