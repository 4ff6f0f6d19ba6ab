"""Makes writers of the same memory take turns. No lock lives in an object, so objects still pickle."""

import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

_changed = threading.Condition()
#: What each writer holds, with its thread.
_claims: list[tuple[int, frozenset[Hashable]]] = []


@contextmanager
def locked(keys: frozenset[Hashable]) -> Iterator[None]:
    """Wait until no other thread holds any of `keys`, and hold them all."""
    claim = (threading.get_ident(), keys)
    with _changed:
        _changed.wait_for(lambda: all(thread == claim[0] or keys.isdisjoint(held) for thread, held in _claims))
        _claims.append(claim)
    try:
        yield
    finally:
        with _changed:
            _claims[:] = [other for other in _claims if other is not claim]
            _changed.notify_all()


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _claims[:] = [claim for claim in _claims if claim[0] == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
