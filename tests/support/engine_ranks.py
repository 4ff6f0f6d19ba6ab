"""Two long-lived processes of an engine, since each takes many seconds to start."""

import contextlib
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, wait

import torch
from pydantic import ValidationError

_TIMEOUT = 300
_engine = None


class Ranks:
    """`package` has the modules `engine`, with a class `Engine`, and `on_rank`."""

    def __init__(self, package, store, size=2):
        self._package = package
        fork = multiprocessing.get_context("forkserver")
        fork.set_forkserver_preload([f"{package}.engine"])  # So the engine is imported once.
        self._pools = [ProcessPoolExecutor(1, fork, _start, (package, rank, size, str(store))) for rank in range(size)]

    def run(self, function, *args, **kwargs):
        """Call a function of `on_rank` on every rank, and return each result."""
        calls = [pool.submit(_call, self._package, function, args, kwargs) for pool in self._pools]
        if wait(calls, _TIMEOUT).not_done:
            for process in multiprocessing.active_children():
                process.kill()
            raise TimeoutError(f"a rank hangs in {function}")
        return [call.result() for call in calls]

    def close(self):
        for pool in self._pools:
            pool.shutdown()


@contextlib.contextmanager
def poisoned():
    """Makes `torch.empty` give NaN, so that memory left unwritten compares equal only to the same."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _start(package, rank, size, store):
    global _engine
    _engine = importlib.import_module(f"{package}.engine").Engine(rank, size, store)


def _call(package, function, args, kwargs):
    try:
        return getattr(importlib.import_module(f"{package}.on_rank"), function)(_engine, *args, **kwargs)
    except ValidationError as error:
        raise ValueError(str(error)) from error  # It cannot be pickled.
    finally:
        _engine.leave()
