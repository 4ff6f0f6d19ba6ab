"""Reads strided views of files into CPU tensors."""

import itertools
import threading
from collections.abc import Collection
from math import prod

import torch

from weightlib.checkpoint.storage import Handle, Storage
from weightlib.planning.views import Copy, View, row_major
from weightlib.runtime.convert import convert
from weightlib.runtime.handles import Handles
from weightlib.runtime.memory import bytes_of
from weightlib.runtime.workers import usable_cpus

#: Small enough that a tile is still in the cache when it is gathered or cast.
_LOCAL_TILE = 1 << 20
_REMOTE_TILE = 4 << 20
#: Skipping a gap costs a request, which is only worth it from this size.
_LOCAL_GAP = 32 << 10
_REMOTE_GAP = 1 << 20


class Reader:
    """One load's reading of `storages`. Threads share it."""

    def __init__(self, storages: Collection[Storage], method: str = "auto") -> None:
        self.bytes_read = 0
        #: How many threads keep these storages busy.
        self.threads = 16 if any(s.remote for s in storages) else min(max(usable_cpus(), 4), 16)
        self._handles = Handles()
        self._lock = threading.Lock()
        self._local = threading.local()

    def read(self, copy: Copy) -> None:
        """Perform a copy from a file to a CPU tensor."""
        view, target = copy
        storage = view.tensor.storage
        assert isinstance(storage, Storage)
        with self._handles.of(storage) as handle:
            if view.is_dense and target.dtype == view.tensor.dtype and target.is_contiguous():
                self._read(handle, view.start, bytes_of(target))
                return
            tile, gap = (_REMOTE_TILE, _REMOTE_GAP) if storage.remote else (_LOCAL_TILE, _LOCAL_GAP)
            exact = _smallest_gap(view) >= gap
            for piece, destination in copy.split(tile, count_gaps=not exact):
                source = self._exact(handle, piece) if exact else self._covering(handle, piece)
                convert(destination, source, view.tensor.name)

    def close(self) -> None:
        self._handles.close()
        self._local = threading.local()

    def _covering(self, handle: Handle, view: View) -> torch.Tensor:
        """Read from the view's first byte to its last."""
        buffer = self._scratch(view.span)
        self._read(handle, view.start, bytes_of(buffer))
        return buffer.view(view.tensor.dtype).as_strided(view.shape, view.strides)

    def _exact(self, handle: Handle, view: View) -> torch.Tensor:
        """Read each contiguous run on its own."""
        buffer = self._scratch(view.nbytes)
        outer, itemsize = _outer_axes(view), view.tensor.dtype.itemsize
        length, memory = prod(view.shape[outer:]) * itemsize, bytes_of(buffer)
        steps = [[n * view.strides[axis] for n in range(view.shape[axis])] for axis in range(outer)]
        for n, offsets in enumerate(itertools.product(*steps)):
            self._read(handle, view.start + sum(offsets) * itemsize, memory[n * length : (n + 1) * length])
        return buffer.view(view.tensor.dtype).view(view.shape)

    def _read(self, handle: Handle, offset: int, buffer: memoryview) -> None:
        handle.read_into(offset, buffer)
        with self._lock:
            self.bytes_read += len(buffer)

    def _scratch(self, nbytes: int) -> torch.Tensor:
        buffer: torch.Tensor | None = getattr(self._local, "buffer", None)
        if buffer is None or len(buffer) < nbytes:
            buffer = self._local.buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        return buffer[:nbytes]


def _outer_axes(view: View) -> int:
    """How many leading axes step from one contiguous run to the next."""
    dense = row_major(view.shape)
    return next(axis for axis in range(len(dense) + 1) if view.strides[axis:] == dense[axis:])


def _smallest_gap(view: View) -> int:
    outer = _outer_axes(view)
    if not outer:
        return 0
    return (view.strides[outer - 1] - prod(view.shape[outer:])) * view.tensor.dtype.itemsize
