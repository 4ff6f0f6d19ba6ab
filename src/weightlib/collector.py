"""Keeps the cycle collector out of loops that make many small objects and no cycles."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

#: A threshold that is never reached. Unlike `gc.disable`, it can be told from a setting of the host's.
_NEVER = 2**31 - 2
_usual = gc.get_threshold()[0]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Each full collection walks all of torch's objects, which doubled the time to open 90,000 tensors.

    Where threads overlap, the first to pause is the one to resume, so the collector never stays off.
    """
    global _usual
    threshold = gc.get_threshold()[0]
    if threshold == _NEVER:
        yield
        return
    try:
        _usual = threshold
        gc.set_threshold(_NEVER)
        yield
    finally:
        _resume()


def _resume() -> None:
    if gc.get_threshold()[0] == _NEVER:
        gc.set_threshold(_usual)


if hasattr(os, "register_at_fork"):
    # The thread that would resume does not exist in the child.
    os.register_at_fork(after_in_child=_resume)
