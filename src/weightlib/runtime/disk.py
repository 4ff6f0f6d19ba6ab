"""Faster ways to read a file on a local Linux filesystem.

Each may decline, for any reason. The plain read that follows then succeeds or raises the proper error.
"""

import contextlib
import ctypes
import os
import random
import threading
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from weightlib.lazy.local_handle import LocalHandle
from weightlib.lazy.storage import Handle, Storage
from weightlib.runtime import linux

#: O_DIRECT needs offsets, lengths and addresses that are multiples of the disk's block, which divides this.
BLOCK = 4096
#: More than the kernel usually reads around a page, or ahead of it.
_READAHEAD = 1 << 20
#: The kernel cuts advice short at the disk's readahead size, which is at least this by default.
_ADVICE_BYTES = 128 << 10
#: The page cache holds a file in pieces of up to a huge page, and the last may overhang its end.
_PAST_END = 4 << 20
_random = random.SystemRandom()  # The caller's seeded generator is left alone.


def open_storage(storage: Storage) -> Handle:
    """A `DiskFile` where there can be one, and otherwise the storage's own handle."""
    handle = storage.open()
    # A subclass may do more than read its descriptor.
    if type(handle) is LocalHandle and not storage.remote and linux.is_on_local_filesystem(handle.fd):
        return DiskFile(handle, storage.size)
    return handle


class DiskFile(Handle):
    def __init__(self, handle: LocalHandle, size: int) -> None:
        self._handle, self._size = handle, size
        # Only ever asked about, never read. It reaches far past the file's end, where nothing can be cached.
        self._probe = linux.map_file(handle.fd, 0, size + _PAST_END)
        self._probe_lies = self._probe is not None and linux.is_resident(self._probe + size + _PAST_END - 1)
        self._lock = threading.Lock()
        self._direct_fd: int | None = None
        self._refuses_direct = False

    @override
    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._handle.read_into(offset, buffer)

    def is_cached(self, offset: int, nbytes: int, samples: int = 2) -> bool:
        """Whether a range seems to be in the page cache, judging by a few evenly spread pages."""
        if self._probe is None:
            return True
        first, step = self._probe + offset, nbytes // samples
        if self._probe_lies:
            # Asking this way caches the page, so the same one must not be asked about next time.
            places = (offset + n * step + _random.randrange(step + 1) for n in range(samples))
            return not any(linux.read_needs_disk(self._handle.fd, place) for place in places)
        return all(linux.is_resident(first + n * step + step // 2) for n in range(samples))

    def prefetch(self, offset: int, nbytes: int) -> None:
        """Start caching both ends of a range, which stops the kernel's readahead from running past them."""
        stop = offset + nbytes
        head = min(offset + _READAHEAD, stop)
        with contextlib.suppress(OSError):
            for start, end in ((offset, head), (max(stop - _READAHEAD, head), stop)):
                for at in range(start, end, _ADVICE_BYTES):
                    length = min(_ADVICE_BYTES, end - at)
                    os.posix_fadvise(self._handle.fd, at, length, os.POSIX_FADV_WILLNEED)

    def read_direct(self, offset: int, nbytes: int, buffer: memoryview) -> bool:
        """Read past the page cache into a page-aligned buffer, where the data starts at `offset % BLOCK`."""
        needed = offset % BLOCK + nbytes
        return self._read_blocks(offset - offset % BLOCK, needed, [buffer[: needed + -needed % BLOCK]])

    def read_in_place(self, offset: int, target: memoryview, address: int, spare: memoryview) -> bool:
        """Read past the page cache into `target`, which is at `address`, in one request.

        The disk writes only whole, aligned blocks. So the two ends go to the page-aligned `spare`, and the middle
        lands up to a block late, and is moved back.
        """
        skip, head = offset % BLOCK, -offset % BLOCK
        landing = head + -(address + head) % BLOCK
        middle = (len(target) - landing) // BLOCK * BLOCK
        if middle <= 0 or not linux.DIRECT_READS_SURVIVE_FORK:
            return False
        tail = len(target) - head - middle
        pieces = [spare[: skip + head], target[landing : landing + middle], spare[BLOCK : BLOCK + tail + -tail % BLOCK]]
        if not self._read_blocks(offset - skip, skip + len(target), [piece for piece in pieces if piece]):
            return False
        if landing != head:
            ctypes.memmove(address + head, address + landing, middle)
        target[:head], target[head + middle :] = spare[skip : skip + head], spare[BLOCK : BLOCK + tail]
        return True

    @contextlib.contextmanager
    def mapped(self, offset: int, nbytes: int) -> Iterator["MappedRange"]:
        """A range of the file, mapped until the block ends."""
        skip = offset % linux.PAGE
        address = linux.map_file(self._handle.fd, offset - skip, skip + nbytes)
        try:
            yield MappedRange(self._handle.fd, None if address is None else address + skip - offset)
        finally:
            if address is not None:
                linux.unmap(address, skip + nbytes)

    @override
    def close(self) -> None:
        if self._probe is not None:
            linux.unmap(self._probe, self._size + _PAST_END)
        if self._direct_fd is not None:
            os.close(self._direct_fd)
        self._probe = self._direct_fd = None
        self._handle.close()

    def _read_blocks(self, offset: int, needed: int, buffers: list[memoryview]) -> bool:
        if self._refuses_direct:
            return False
        try:
            return os.preadv(self._open_direct(), buffers, offset) >= needed
        except OSError:
            self._refuses_direct = True
            return False

    def _open_direct(self) -> int:
        with self._lock:
            if self._direct_fd is None:
                # Through the descriptor, since the path may lead to another file by now.
                self._direct_fd = os.open(f"/proc/self/fd/{self._handle.fd}", os.O_RDONLY | os.O_DIRECT)
            return self._direct_fd


class MappedRange:
    def __init__(self, fd: int, origin: int | None) -> None:
        self._fd = fd
        #: Where the file's first byte would be, or `None` if mapping was refused.
        self._origin = origin

    def gather(self, starts: Sequence[int], steps: NDArray[np.int64], length: int, destinations: Sequence[int]) -> bool:
        """`linux.gather` from offsets in the file. The last start and the last step are the highest."""
        origin = self._origin
        if origin is None or not linux.gather([origin + start for start in starts], steps, length, destinations):
            return False
        # After a truncation, the rest of the last page reads as zeros.
        return os.fstat(self._fd).st_size >= starts[-1] + int(steps[-1]) + length
