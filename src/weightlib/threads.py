"""Pools of threads that end promptly on Ctrl-C, even while a server stalls."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any, TypeVar

from weightlib.errors import NO_THREAD, DeviceError, at_resource_limits

_POLL_SECONDS = 0.1

Item = TypeVar("Item")
Result = TypeVar("Result")


class _NoThread(DeviceError):
    """Not even one thread could be started."""


class _Membership(threading.local):
    #: In a pool's thread, the event that says that the pool's caller was interrupted.
    interrupted: threading.Event | None = None


_pool = _Membership()


def run_in_pool(
    work: Callable[[Item], None],
    items: Sequence[Item],
    threads: int,
    for_one: Sequence[Item] = (),
    setting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> None:
    """Start `work` on the items in order, in threads that each enter `setting`. One does all of `for_one` first.

    The first error, or Ctrl-C, stops the rest and is raised.
    """
    remaining = iter(items)
    errors: list[BaseException] = []
    interrupted = _pool.interrupted or threading.Event()

    def worker(own: Sequence[Item], finished: threading.Event) -> None:
        try:
            _pool.interrupted = interrupted
            with setting():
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
        for _ in range(min(threads, len(items) + bool(for_one))):
            own, finished = () if pool else for_one, threading.Event()
            pool.append((threading.Thread(target=worker, args=(own, finished), name="weightlib"), finished))
            if not _start(pool[-1][0]):
                pool.pop()
                break
        # An interrupted Thread.join would mark its thread as stopped while it still writes.
        for _, finished in pool:
            _wait_for(finished)
    except BaseException as error:
        errors.insert(0, error)
        interrupted.set()
    for thread, _ in pool:
        if thread.ident is not None:
            thread.join()
    if errors:
        del errors[1:]
        with at_resource_limits():
            raise errors.pop()
    if not pool and (items or for_one):
        raise _NoThread(NO_THREAD)


def map_in_pool(request: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`map`, with threads to hide a network's latency if there is room for any."""
    results: dict[int, Result] = {}

    def work(number: int) -> None:
        results[number] = request(items[number])

    if min(threads, len(items)) > 1:
        with contextlib.suppress(_NoThread):
            run_in_pool(work, range(len(items)), threads)
    return [results[number] if number in results else request(item) for number, item in enumerate(items)]


class Background(ThreadPoolExecutor):
    """Threads that work ahead of their caller. After Ctrl-C, shutting down does not wait for a stalled server."""

    def __init__(self, threads: int, name: str) -> None:
        self._interrupted, self._handled_before = threading.Event(), sys.exception()
        super().__init__(threads, name, initializer=setattr, initargs=(_pool, "interrupted", self._interrupted))

    def submit(self, call: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        with at_resource_limits():
            return super().submit(call, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        passing = sys.exception()
        if passing is not self._handled_before and isinstance(passing, KeyboardInterrupt | GeneratorExit | SystemExit):
            self._interrupted.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


def result_of(future: Future[Result]) -> Result:
    """`future.result()`, which Ctrl-C is sure to end."""
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    _wait_for(done)
    try:
        return future.result()
    finally:
        del future  # Its error's traceback reaches this frame, and must not be reached from it.


def interruptibly(call: Callable[[], Result]) -> Result:
    """Make a call that may block for long, so that Ctrl-C reaches a pool's thread as it would the main one.

    The call is then left to end by itself, so from then on it must not write to the caller's memory.
    """
    interrupted = _pool.interrupted
    if interrupted is None:
        return call()
    if interrupted.is_set():
        raise KeyboardInterrupt
    outcome: Future[Result] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, name="weightlib-request", daemon=True)
    if not _start(thread):
        return call()
    while thread.is_alive():
        if interrupted.is_set():
            raise KeyboardInterrupt
        thread.join(_POLL_SECONDS)
    try:
        return outcome.result()
    finally:
        outcome = Future()  # An error's traceback reaches this frame, and must not be reached from it.


def _wait_for(event: threading.Event) -> None:
    while not event.wait(_POLL_SECONDS):
        pass  # A signal that lands just before a wait, or in another thread, does not end the wait.


def _start(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:  # The process is at its limit of threads, or has no room for a stack.
        return False
    return True
