"""Keeps the cycle collector out of loops that make many small objects and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Each full collection walks all of torch's objects, which doubled the time to open 90,000 tensors.

    Where threads overlap, the first to pause is the one to resume, so the collector never stays off.
    """
    was_enabled = gc.isenabled()
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
