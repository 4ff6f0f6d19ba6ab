"""Writes to a module's memory: those that still wait, and how much has been written."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from weightlib.lazy.tensor import Shape
from weightlib.runtime.executor import Executor
from weightlib.runtime.tasks import Fill


class _Region(NamedTuple):
    """A tensor's place in its storage. `start` and `stop` are in bytes, and include the gaps."""

    start: int
    stop: int
    shape: Shape
    strides: Shape
    itemsize: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Region":
        shape, strides, itemsize = tuple(tensor.shape), tensor.stride(), tensor.itemsize
        start = int(tensor.storage_offset()) * itemsize
        last = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
        return cls(start, start if 0 in shape else start + (last + 1) * itemsize, shape, strides, itemsize)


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
        self.written: set[_Region] = set()
        self.may_wait = True
        #: Disjoint, in order.
        self.waiting: list[_Waiting] = []

    def overlapping(self, region: _Region) -> slice:
        first = bisect_right(self.waiting, region.start, key=lambda found: found.stop)
        return slice(first, bisect_left(self.waiting, region.stop, first, key=lambda found: found.start))


class Writes:
    """Puts off writes to some tensors, so that they are read together, in file order and in parallel."""

    def __init__(self, tensors: Iterable[torch.Tensor], executor: Executor) -> None:
        self._executor = executor
        self._memories = {key: _Memory(t.untyped_storage()) for t in tensors if (key := _storage_key(t))}

    def add(self, target: torch.Tensor, fills: list[Fill]) -> None:
        """Do the writes that fill `target`, now or before anything looks at it."""
        memory = self._memories.get(_storage_key(target))
        if memory is None or not memory.may_wait:
            self._executor.fill(fills)
            return
        region = _Region.of(target)
        place = memory.overlapping(region)
        earlier = memory.waiting[place]
        start = min([region.start, *(found.start for found in earlier)])
        stop = max([region.stop, *(found.stop for found in earlier)])
        memory.waiting[place] = [_Waiting(start, stop, [*_in_waves(earlier), fills])]

    def note(self, target: torch.Tensor) -> None:
        """Count `target` as written."""
        if memory := self._memories.get(_storage_key(target)):
            memory.written.add(_Region.of(target))

    def settle(self, tensor: torch.Tensor) -> None:
        """Do the waiting writes that may touch `tensor`."""
        memory = self._memories.get(_storage_key(tensor))
        if memory is not None and memory.waiting:
            place = memory.overlapping(_Region.of(tensor))
            due, memory.waiting[place] = memory.waiting[place], []
            self._run(due)

    def expose(self, tensor: torch.Tensor) -> None:
        """The tensor's memory can now be reached unseen, so no write to it may wait any more."""
        if memory := self._memories.get(_storage_key(tensor)):
            self._stop_waiting([memory])

    def finish(self) -> None:
        """Do every waiting write, and each later one at once."""
        self._stop_waiting(self._memories.values())

    def bytes_written(self, tensor: torch.Tensor) -> int | None:
        """Never too low. `None` for memory that is not watched, such as a parameter made since."""
        memory = self._memories.get(_storage_key(tensor))
        if memory is None:
            return None
        own = _Region.of(tensor)
        return sum(prod(r.shape) * r.itemsize for r in memory.written if r.start < own.stop and own.start < r.stop)

    def _stop_waiting(self, memories: Iterable[_Memory]) -> None:
        due: list[_Waiting] = []
        for memory in memories:
            due += memory.waiting
            memory.waiting, memory.may_wait = [], False
        self._run(due)

    def _run(self, due: Iterable[_Waiting]) -> None:
        for wave in _in_waves(due):
            self._executor.fill(wave)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is ordinary strided memory, rather than a subclass that wraps other tensors."""
    ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return ordinary and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def _storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if is_dense(tensor) else 0


def _in_waves(disjoint: Iterable[_Waiting]) -> list[list[Fill]]:
    waves: dict[int, list[Fill]] = defaultdict(list)
    for found in disjoint:
        for n, wave in enumerate(found.waves):
            waves[n] += wave
    return list(waves.values())
