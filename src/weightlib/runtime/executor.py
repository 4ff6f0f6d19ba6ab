"""The one executor: writes lazy tensors into real ones, in parallel and in bounded memory."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from weightlib.collector import collector_paused
from weightlib.lazy.feed import Feed, PeerMemory
from weightlib.lazy.storage import Storage, StoredTensor, read_bytes
from weightlib.lazy.tensor import Lazy
from weightlib.lazy.views import row_major, strides_of
from weightlib.runtime import devices
from weightlib.runtime.alike import grouped
from weightlib.runtime.batches import batched
from weightlib.runtime.lanes import Lane
from weightlib.runtime.memory import allocate, bytes_of
from weightlib.runtime.ordering import survey
from weightlib.runtime.progress import progress_bar
from weightlib.runtime.reader import Reader
from weightlib.runtime.routing import Router, placed
from weightlib.runtime.tasks import Fill, Task, Transfer, tasks_for
from weightlib.runtime.workers import Budget, run_in_threads

SCRATCH_BYTES = 40 << 20
_SMALL_TASK_BYTES = 256 << 10
#: malloc holds about 20 MiB for each, and with more they would mostly wait for the GIL.
_LARGE_SCRATCH_THREADS = 4
_PARALLEL_DOWNLOADS = 4


class Executor:
    """Runs one load. `bytes_read` adds up over its calls, and a device's streams and buffers are kept between them."""

    def __init__(
        self, method: str = "auto", progress: bool = False, compute: str = "auto", feed: Feed | None = None
    ) -> None:
        self.bytes_read = 0
        self._feed = feed
        self._method = method
        self._progress = progress
        self._compute = compute
        self._lanes: dict[torch.device, list[Lane]] = {}

    def tensors(self, values: Sequence[Lazy], device: torch.device) -> list[torch.Tensor]:
        """New tensors with these values."""
        tensors = [allocate(value.shape, value.dtype, device) for value in values]
        self.fill(list(zip(values, tensors, strict=True)))
        return tensors

    def fill(self, fills: Iterable[Fill]) -> None:
        """Write each lazy tensor into its target, after the work on this thread's stream, and wait for the writes."""
        fills = [(lazy, target.detach()) for lazy, target in fills if not target.is_meta]
        if self._feed is not None:
            fills = self._feed.fetch_copies(fills, self)
        with collector_paused():
            tasks = list(tasks_for(fills))
        self.run(tasks)

    def prepare(self, files: Sequence[Storage]) -> None:
        """Fetch the files that need it, and raise if any has changed, before anything is written."""
        unprepared = [file for file in files if type(file).prepare is not Storage.prepare]
        run_in_threads(lambda file: file.prepare(), sorted(unprepared, key=lambda file: file.name), _PARALLEL_DOWNLOADS)
        for file in files:
            file.check_unchanged()

    def run(self, tasks: Sequence[Task]) -> None:
        """Run tasks in the order of their bytes in the files."""
        if not tasks:
            return
        tasks = [placed(task, self._compute) for task in tasks]
        ordered, sources = survey(tasks)
        try:
            if peer := next((t.storage for t in sources if isinstance(t.storage, PeerMemory)), None):
                peer.feed.run(tasks, self)
                return
            with self.reading(sources) as reader:
                self.perform(ordered, reader)
        finally:
            # A worker's traceback reaches these lists, and through them every output.
            ordered.clear()
            tasks.clear()

    @contextlib.contextmanager
    def reading(self, sources: Iterable[StoredTensor]) -> Iterator[Reader]:
        """A reader for these tensors' files, which must not change while it is open."""
        held = {id(tensor.storage): tensor.storage for tensor in sources}.values()
        files = [storage for storage in held if isinstance(storage, Storage)]
        for device in {storage.device for storage in held if isinstance(storage, torch.Tensor)}:
            devices.wait_for(device)
        unprepared = [file for file in files if type(file).prepare is not Storage.prepare]
        run_in_threads(lambda file: file.prepare(), unprepared, _PARALLEL_DOWNLOADS)
        with contextlib.closing(Reader(files, self._method)) as reader:
            yield reader
        self.bytes_read += reader.bytes_read
        for storage in files:
            storage.check_unchanged()

    def perform(self, tasks: Sequence[Task], reader: Reader) -> None:
        """Run `placed` tasks on threads, with `reader` doing their copies from files to host memory."""
        try:
            with (
                contextlib.closing(Router(reader, self._lanes, self._compute)) as router,
                progress_bar(lambda: sum(task.nbytes for task in tasks), self._progress) as bar,
            ):
                # Where reads wait, requests are what is costly. From the cache, Python is.
                join = batched if reader.waits else grouped
                _run_on_cpu(join(router.run_on_devices(tasks, bar), reader), reader, router.transfer, bar)
        except BaseException as error:
            # A kept error must not keep buffers or outputs alive.
            while self._lanes:
                self._lanes.popitem()[1].clear()
            for raised in filter(None, (error, error.__cause__)):
                traceback.clear_frames(raised.__traceback__)
            raise


def _run_on_cpu(tasks: Sequence[Task], reader: Reader, transfer: Transfer, bar: Callable[[int], None] | None) -> None:
    budget = Budget(SCRATCH_BYTES)

    def work(task: Task) -> None:
        scratch = task.scratch_bytes
        with budget.reserve(scratch) if scratch >= _SMALL_TASK_BYTES else contextlib.nullcontext():
            task.run(transfer)
        if bar is not None:
            bar(task.nbytes)

    small, ordinary, large_scratch = _by_size(tasks, reader)
    most = max((task.scratch_bytes for task in (*small, *ordinary)), default=0)
    run_in_threads(work, ordinary, reader.threads, for_one=small, scratch=most)
    if large_scratch:
        needs = sorted(task.scratch_bytes for task in large_scratch)
        threads = min(max(SCRATCH_BYTES // needs[len(needs) // 2], 1), _LARGE_SCRATCH_THREADS)
        run_in_threads(work, large_scratch, threads, scratch=needs[-1])


def _by_size(tasks: Sequence[Task], reader: Reader) -> tuple[list[Task], list[Task], list[Task]]:
    """The tasks for one thread, those for all, and those for a few.

    Small tasks are mostly Python, so several threads would only hand the GIL around. Large scratch memory is kept
    by malloc for the thread that freed it.
    """
    small: list[Task] = []
    ordinary: list[Task] = []
    large_scratch: list[Task] = []
    for task in tasks:
        scratch = task.scratch_bytes
        if scratch * reader.threads > SCRATCH_BYTES:
            large_scratch.append(task)
        else:
            (ordinary if reader.waits or max(scratch, task.nbytes) >= _SMALL_TASK_BYTES else small).append(task)
    return small, ordinary, large_scratch


def stored_bytes(tensor: StoredTensor) -> bytes:
    """A tensor's elements in row-major order. For a small one, starting threads would cost more than the read."""
    file = tensor.storage
    if isinstance(file, Storage) and strides_of(tensor) == row_major(tensor.shape):
        file.prepare()
        with contextlib.closing(file.open()) as handle:
            return read_bytes(handle, tensor.offset, tensor.nbytes)
    (data,) = Executor().tensors([Lazy.stored(tensor)], torch.device("cpu"))
    return bytes(bytes_of(data)) if tensor.nbytes else b""
