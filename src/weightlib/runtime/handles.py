"""Keeps storages open for reuse, but never more than a few at once."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from weightlib.lazy.storage import Handle, Storage
from weightlib.runtime.disk import open_storage

_KEPT_OPEN = 16


class Handles:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: OrderedDict[Storage, Handle] = OrderedDict()
        self._users: Counter[Storage] = Counter()

    @contextmanager
    def of(self, storage: Storage) -> Iterator[Handle]:
        with self._lock:
            if storage not in self._open:
                idle = [other for other in self._open if not self._users[other]]
                for other in idle[: max(len(self._open) + 1 - _KEPT_OPEN, 0)]:
                    self._open.pop(other).close()
                self._open[storage] = open_storage(storage)
            self._open.move_to_end(storage)
            self._users[storage] += 1
            handle = self._open[storage]
        try:
            yield handle
        finally:
            with self._lock:
                self._users[storage] -= 1

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
