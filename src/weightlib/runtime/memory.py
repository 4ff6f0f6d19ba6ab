"""Allocating outputs, and reaching their bytes.

Faulting in small pages costs about as much as reading into them, so on Linux memory is on huge pages.
"""

import contextlib
import ctypes
import math
import mmap
import sys
import threading
import weakref

import torch

from weightlib.errors import DeviceError
from weightlib.runtime.devices import is_out_of_memory

_HUGE_PAGE = 2 << 20
#: Smaller tensors come from torch's allocator.
_SMALL = 256 << 10
#: From this size a tensor has a mapping of its own. Below it, too much of it would miss the huge pages.
_LARGE = 8 << 20
_SLAB = 64 << 20
#: ctypes would make a new class for each length.
_ANY_LENGTH = ctypes.c_ubyte * sys.maxsize


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialized, ordinary tensor that owns its memory."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return allocate(shape, dtype, device)
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        if nbytes < _SMALL or device.type != "cpu" or sys.platform != "linux":
            return torch.empty(shape, dtype=dtype, device=device)
        memory = memoryview(_map(nbytes)) if nbytes >= _LARGE else _slabs.take(nbytes)
        return torch.frombuffer(memory, dtype=dtype).resize_(shape)
    except (OSError, MemoryError, RuntimeError) as error:
        # On the CPU, torch's allocator fails with a plain RuntimeError.
        if device.type != "cpu" and not is_out_of_memory(error):
            raise
        raise DeviceError(
            f"out of memory on {device} while allocating {nbytes:,} bytes: use more ranks or a smaller dtype"
            + ". If memory is free, raise `ulimit -v` or vm.max_map_count" * (device.type == "cpu")
        ) from error


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller must keep alive."""
    return bytes_at(tensor.data_ptr(), tensor.nbytes)


def bytes_at(address: int, nbytes: int) -> memoryview:
    return memoryview(_ANY_LENGTH.from_address(address)).cast("B")[:nbytes]


class Scratch:
    """A page-aligned buffer, as bytes, as an address or as a tensor. Freeing it returns it to the system."""

    def __init__(self, nbytes: int) -> None:
        self.memory = _aligned(nbytes) if sys.platform == "linux" else memoryview(mmap.mmap(-1, nbytes))
        self.bytes = torch.frombuffer(self.memory, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()


class _Slabs(threading.local):
    """Lets mid-sized tensors share huge pages. Each gives its own pages back when it is freed."""

    _slab: "weakref.ref[mmap.mmap] | None" = None
    _next = 0

    def take(self, nbytes: int) -> memoryview:
        padded = nbytes + -nbytes % mmap.PAGESIZE
        slab = self._slab() if self._slab else None
        if slab is None or self._next + padded > _SLAB:
            slab = _map(_SLAB)
            self._slab, self._next = weakref.ref(slab), 0
        start, self._next = self._next, self._next + padded
        memory = memoryview(slab)[start : start + nbytes]
        # Not at exit, when the tensor may still be in use.
        weakref.finalize(memory, _advise, slab, "MADV_DONTNEED", start, padded).atexit = False
        return memory


_slabs = _Slabs()


def _map(nbytes: int) -> mmap.mmap:
    """Advised as a whole and not padded, so that Linux joins it to its neighbours.

    They then share the huge pages at their edges, and count as one towards vm.max_map_count.
    """
    region = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _advise(region, "MADV_HUGEPAGE", 0, nbytes)
    return region


def _aligned(nbytes: int) -> memoryview:
    """Memory that starts on a huge page. Its tail stays on small pages, so nothing is held beyond it."""
    region = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(region)) % _HUGE_PAGE
    _advise(region, "MADV_HUGEPAGE", start, nbytes - nbytes % _HUGE_PAGE)
    return memoryview(region)[start : start + nbytes]


def _advise(region: mmap.mmap, advice: str, start: int, nbytes: int) -> None:
    # A kernel may lack huge pages, and keeps locked ones.
    with contextlib.suppress(OSError, AttributeError):
        region.madvise(getattr(mmap, advice), start, nbytes)
