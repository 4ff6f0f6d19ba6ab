"""A pool of threads that leaves nothing running, whatever ends it."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import TypeVar

import torch

Item = TypeVar("Item")


def run_in_threads(
    work: Callable[[Item], None], items: Sequence[Item], threads: int, for_one: Sequence[Item] = ()
) -> None:
    """Start `work` on the items in order. One of the threads does all of `for_one` first.

    The first error, or Ctrl-C, stops the rest and is raised.
    """
    remaining = iter(items)
    errors: list[BaseException] = []

    def worker(own: Sequence[Item], finished: threading.Event) -> None:
        try:
            _use_one_core()
            # Inference mode may write to any tensor: parameters and inference tensors too.
            with torch.inference_mode():
                for item in chain(own, remaining):
                    if errors:
                        break
                    work(item)
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    pool: list[tuple[threading.Thread, threading.Event]] = []
    try:
        for others in reversed(range(min(threads, len(items) + bool(for_one)))):
            own, finished = () if others else for_one, threading.Event()
            pool.append((threading.Thread(target=worker, args=(own, finished), name="weightlib"), finished))
            pool[-1][0].start()
        # An interrupted Thread.join would mark its thread as stopped while it still writes.
        for _, finished in pool:
            finished.wait()
    except BaseException as error:
        errors.insert(0, error)
    for thread, _ in pool:
        if thread.ident is not None:
            thread.join()
    if errors:
        del errors[1:]
        raise errors.pop()


class Budget:
    """Bounds the memory of running tasks. A task larger than the whole budget runs alone."""

    def __init__(self, nbytes: int) -> None:
        self._total = self._free = nbytes
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def reserve(self, nbytes: int) -> Iterator[None]:
        nbytes = min(nbytes, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= nbytes)
            self._free -= nbytes
        try:
            yield
        finally:
            with self._changed:
                self._free += nbytes
                self._changed.notify_all()


def _use_one_core() -> None:
    """Stop torch from starting a team of threads inside each worker.

    `torch.set_num_threads` would change the whole process, so this thread's limits are set directly.
    """
    torch.get_num_threads()  # Runs torch's own set-up for this thread, which would undo ours.
    for limit in _thread_limits():
        limit(1)


@cache
def _thread_limits() -> list[Callable[[int], object]]:
    try:
        library = ctypes.CDLL(torch._C.__file__)
    except OSError:
        return []  # Only speed depends on it.
    names = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
    return [getattr(library, name) for name in names if hasattr(library, name)]
