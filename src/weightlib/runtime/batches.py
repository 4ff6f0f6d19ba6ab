"""Joins small neighbouring reads into one request, for storage where each request is costly."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from weightlib.collector import collector_paused
from weightlib.lazy.storage import Storage, StoredTensor
from weightlib.lazy.views import View
from weightlib.runtime.ordering import survey
from weightlib.runtime.reader import BUFFER_BYTES, Reader
from weightlib.runtime.tasks import CopyTask, StackTask, Task, Transfer, unstacked

#: A request may be longer than its wanted bytes by this part of them.
_WASTE = 1 / 32
#: From this size, a local disk is quicker with a request of its own, which needs no buffer.
_DISK_REQUEST = 256 << 10


@dataclass(slots=True)
class _Batch:
    reader: Reader
    storage: Storage
    start: int
    stop: int
    wanted_bytes: int
    tasks: list[Task]
    scratch_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return sum(task.nbytes for task in self.tasks)

    def sources(self) -> Sequence[StoredTensor]:
        return [tensor for task in self.tasks for tensor in task.sources()]

    def views(self) -> Iterator[View]:
        for task in self.tasks:
            yield from task.views()

    def run(self, transfer: Transfer) -> None:
        with self.reader.buffering(self.storage, self.start, self.stop):
            for task in self.tasks:
                task.run(transfer)

    def take(self, other: "_Batch") -> bool:
        stop, wanted = max(self.stop, other.stop), self.wanted_bytes + other.wanted_bytes
        follows = other.storage is self.storage and other.start >= self.start
        if not follows or stop - self.start > min(BUFFER_BYTES, wanted * (1 + _WASTE)):
            return False
        self.stop, self.wanted_bytes = stop, wanted
        self.tasks += other.tasks
        return True


def batched(tasks: Sequence[Task], reader: Reader) -> Sequence[Task]:
    """The same work as `tasks`, which are in file order, with fewer requests."""
    if any(isinstance(task, StackTask) for task in tasks):
        with collector_paused():
            tasks, _ = survey(list(unstacked(tasks)))
    joined: list[Task] = []
    largest = cache(lambda file: _DISK_REQUEST if not file.remote and reader.is_on_disk(file) else BUFFER_BYTES // 2)
    for task in tasks:
        batch, last = _batch_of(task, reader, largest), joined[-1] if joined else None
        if not (batch and isinstance(last, _Batch) and last.take(batch)):
            joined.append(batch or task)
    return [task.tasks[0] if isinstance(task, _Batch) and len(task.tasks) == 1 else task for task in joined]


def _batch_of(task: Task, reader: Reader, largest: Callable[[Storage], int]) -> _Batch | None:
    if not isinstance(task, CopyTask):
        return None
    view = task.copy.view
    storage, start, span = view.tensor.storage, view.start, view.span
    # A small view of a remote file is read with its gaps in any case.
    if isinstance(storage, Storage) and span <= largest(storage) and (storage.remote or view.is_dense):
        return _Batch(reader, storage, start, start + span, span, [task])
    return None
