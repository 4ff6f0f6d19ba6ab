"""The threads that compute and write tensors."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TypeVar

import torch

from weightlib.runtime.heap import room_for_temporaries
from weightlib.threads import run_in_pool

Item = TypeVar("Item")


def run_in_threads(
    work: Callable[[Item], None], items: Sequence[Item], threads: int, for_one: Sequence[Item] = (), scratch: int = 0
) -> None:
    """`run_in_pool`, for work that calls torch and needs about `scratch` bytes of temporaries for an item."""
    run_in_pool(work, items, threads, for_one, partial(_as_worker, scratch))


@contextlib.contextmanager
def _as_worker(scratch: int) -> Iterator[None]:
    _use_one_core()
    # Inference mode may write to any tensor: parameters and inference tensors too.
    with room_for_temporaries(scratch), torch.inference_mode():
        yield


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
