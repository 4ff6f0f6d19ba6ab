"""Sends each copy the way that its two ends need: from a file or from memory, to the host or through a ring."""

import threading
from collections.abc import Callable

import torch

from weightlib.lazy.views import Copy
from weightlib.runtime import staging
from weightlib.runtime.convert import convert


class Router:
    def __init__(self, read: Callable[[Copy], None]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._rings: dict[torch.device, staging.Ring | None] = {}

    def transfer(self, copy: Copy) -> None:
        ring = self._ring(copy.target.device)
        storage = copy.view.tensor.storage
        if ring is None or (isinstance(storage, torch.Tensor) and not storage.is_cpu):
            self._direct(copy)
        else:
            ring.transfer(copy, self._direct)

    def close(self) -> None:
        for device, ring in self._rings.items():
            if ring is not None:
                ring.close()
            staging.wait_for(device)

    def _direct(self, copy: Copy) -> None:
        tensor, offset, shape, strides = copy.view
        if isinstance(tensor.storage, torch.Tensor):
            source = tensor.storage.as_strided(shape, strides, int(tensor.storage.storage_offset()) + offset)
            convert(copy.target, source, tensor.name)
        else:
            self._read(copy)

    def _ring(self, device: torch.device) -> staging.Ring | None:
        if device not in self._rings:
            with self._lock:
                if device not in self._rings:
                    # The targets' memory may still be in use by work that the caller has queued.
                    staging.wait_for(device)
                    link = staging.link_to(device)
                    self._rings[device] = None if link is None else staging.Ring(link)
        return self._rings[device]
