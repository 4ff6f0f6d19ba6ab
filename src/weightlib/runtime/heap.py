"""Lets a thread reuse its temporaries' memory, without changing how malloc treats the rest of the process.

glibc maps and faults in new pages for each large block. Once it has seen one freed, it keeps blocks up to that size
on its heaps instead, in the whole process and for good, so a server's own freed tensors would stay resident. It does
neither for a block that fits a gap in the thread's heap, so a gap is made for as long as the thread works.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from functools import cache

#: Just under the size from which glibc maps a block.
_BLOCK = 120 << 10
#: On Intel's CPUs, MKL takes over 4 MiB in each thread for even the smallest product.
_BLAS_BUFFER = 6 << 20
#: A thread's heap comes in parts of 64 MiB.
_LARGEST_GAP = 48 << 20


@contextlib.contextmanager
def room_for_temporaries(nbytes: int) -> Iterator[None]:
    libc = _glibc()
    if libc is None or not nbytes:
        yield
        return
    # Thrice the need, since blocks of several sizes fragment it. Only the pages that get used take memory.
    count = min(3 * nbytes + _BLAS_BUFFER, _LARGEST_GAP) // _BLOCK + 1
    *gap, fence = sorted(libc.malloc(_BLOCK) for _ in range(count))
    for block in gap:
        libc.free(block)
    try:
        yield
    finally:
        libc.free(fence)  # The gap now joins the heap's end, which glibc returns to the system.


@cache
def _glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux":
        return None
    libc = ctypes.PyDLL(None)  # These calls are quicker than handing the GIL over.
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_size_t
    libc.free.argtypes, libc.free.restype = [ctypes.c_size_t], None
    return libc if hasattr(libc, "gnu_get_libc_version") else None
