"""Allocating outputs, and reaching their bytes."""

import contextlib
import ctypes
import math
import mmap
import sys

import torch

from weightlib.errors import DeviceError

_HUGE_PAGE = 2 << 20


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialized, ordinary tensor that owns its memory."""
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        with torch.inference_mode(False):
            if device.type == "cpu" and nbytes >= _HUGE_PAGE and sys.platform == "linux":
                return torch.empty(0, dtype=dtype, device="cpu").set_(_huge_pages(nbytes), 0, shape)
            return torch.empty(shape, dtype=dtype, device=device)
    except (OSError, torch.OutOfMemoryError) as error:
        raise DeviceError(
            f"out of memory on {device} while allocating {nbytes:,} bytes: use more ranks or a smaller dtype"
        ) from error


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller must keep alive."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class Scratch:
    """A page-aligned buffer, as bytes, as an address or as a tensor. Freeing it returns it to the system."""

    def __init__(self, nbytes: int) -> None:
        if sys.platform == "linux":
            self.bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(_huge_pages(nbytes))
        else:
            self.bytes = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        self.address = self.bytes.data_ptr()
        self.memory = bytes_of(self.bytes)


def _huge_pages(nbytes: int) -> torch.UntypedStorage:
    """Faulting in small pages costs about as much as reading into them."""
    region = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(region)) % _HUGE_PAGE
    # The tail stays on small pages, so nothing is held beyond the tensor. A kernel may lack huge pages.
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE, skip, nbytes - nbytes % _HUGE_PAGE)
    return torch.frombuffer(region, dtype=torch.uint8, count=nbytes, offset=skip).untyped_storage()
