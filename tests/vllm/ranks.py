"""Two long-lived vLLM processes, since each takes many seconds to start."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, wait

from pydantic import ValidationError

_TIMEOUT = 120
_engine = None


class Ranks:
    def __init__(self, store, size=2):
        spawn = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, spawn, _start, (rank, size, str(store))) for rank in range(size)]

    def run(self, function, *args, **kwargs):
        """Call a function of tests.vllm.on_rank on every rank, and return each result."""
        calls = [pool.submit(_call, function, args, kwargs) for pool in self._pools]
        if wait(calls, _TIMEOUT).not_done:
            for process in multiprocessing.active_children():
                process.kill()
            raise TimeoutError(f"a rank hangs in {function}")
        return [call.result() for call in calls]

    def close(self):
        for pool in self._pools:
            pool.shutdown()


def _start(rank, size, store):
    global _engine
    _engine = importlib.import_module("tests.vllm.engine").Engine(rank, size, store)


def _call(function, args, kwargs):
    try:
        return getattr(importlib.import_module("tests.vllm.on_rank"), function)(_engine, *args, **kwargs)
    except ValidationError as error:
        raise ValueError(str(error)) from error  # It cannot be pickled.
    finally:
        _engine.leave()
