"""The Linux calls that Python does not offer. Each releases the GIL, and reports failure by its result."""

import contextlib
import ctypes
import mmap
import os
import re
import sys
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

AVAILABLE = sys.platform == "linux" and ctypes.sizeof(ctypes.c_long) == 8
PAGE = mmap.PAGESIZE
#: Before Linux 5.8, a write after a fork copies a whole huge page, and loses what the disk is still writing to it.
DIRECT_READS_SURVIVE_FORK = AVAILABLE and [*map(int, re.findall(r"\d+", os.uname().release)[:2])] >= [5, 8]

_IOV_MAX = 1024
#: The size of an address and a length.
_IOVEC = 16
#: The most runs that are listed at once, unless one copy has more.
_TABLE_RUNS = 1 << 17
_MAP_FAILED = 2**64 - 1
#: `statfs` types whose files live in this kernel's page cache, and that no other host can change.
_LOCAL_FILESYSTEMS = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0xF2F52010: "f2fs",
    0xCA451A4E: "bcachefs",
    0x01021994: "tmpfs",
    0x858458F6: "ramfs",
    0x794C7630: "overlay",
    0x73717368: "squashfs",
    0xE0F5E1E2: "erofs",
}

if AVAILABLE:
    import resource

    _libc = ctypes.CDLL(None)
    _int, _word = ctypes.c_int, ctypes.c_size_t
    _libc.fstatfs.argtypes = [_int, ctypes.c_void_p]
    _libc.mmap.argtypes, _libc.mmap.restype = [_word, _word, _int, _int, _int, _word], _word
    _libc.munmap.argtypes = [_word, _word]
    _libc.process_vm_writev.argtypes = [_int, _word, _word, ctypes.c_void_p, _word, _word]
    _libc.process_vm_writev.restype = ctypes.c_ssize_t
    # Asking about one page is quicker than handing the GIL over.
    _mincore = ctypes.PyDLL(None).mincore
    _mincore.argtypes = [_word, _word, ctypes.c_void_p]


def is_on_local_filesystem(fd: int) -> bool:
    """False for NFS, Lustre, FUSE and anything else that is not known to be local."""
    status = (ctypes.c_ulong * 32)()
    return AVAILABLE and _libc.fstatfs(fd, status) == 0 and status[0] & 0xFFFFFFFF in _LOCAL_FILESYSTEMS


def map_file(fd: int, offset: int, nbytes: int) -> int | None:
    """The address of a new read-only mapping. `offset` is a multiple of the page size."""
    address: int = _libc.mmap(0, nbytes, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset)
    return None if address == _MAP_FAILED else address


def unmap(address: int, nbytes: int) -> None:
    _libc.munmap(address, nbytes)


def is_resident(address: int) -> bool:
    """Whether a mapped page is cached. Linux says yes for files that the user neither owns nor may write."""
    answer = ctypes.c_ubyte(1)
    _mincore(address - address % PAGE, 1, ctypes.byref(answer))
    return bool(answer.value & 1)


def read_needs_disk(fd: int, offset: int) -> bool:
    """Read one byte, and tell from this thread's count of blocks whether it had to be fetched."""
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    with contextlib.suppress(OSError):
        os.pread(fd, 1, offset)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock > before


def gather(starts: Sequence[int], steps: NDArray[np.int64], length: int, destinations: Sequence[int]) -> bool:
    """Copy `length` bytes from each of `steps` past each address in `starts`, packed from its destination onwards.

    The kernel does the copying, so a mapped page that has left its file is a failure and not SIGBUS.
    This process "writes" to itself, since Linux pins the far side's pages piece by piece, which is slow,
    and copies the near side's directly.
    """
    together = max(_TABLE_RUNS // len(steps), 1)
    for first in range(0, len(starts), together):
        own = np.array(starts[first : first + together])
        table = _table.of(len(own) * len(steps), length)
        np.add(own[:, None], steps, out=table[:, 0].reshape(len(own), -1))
        if not _write_runs(table.ctypes.data, len(steps), length, destinations[first : first + together]):
            return False
    return True


def _write_runs(table: int, runs: int, length: int, destinations: Sequence[int]) -> bool:
    """`table` lists so many runs for each destination. A call takes several whole copies, or a part of one."""
    together, pid = min(max(_IOV_MAX // runs, 1), len(destinations)), os.getpid()
    far = (ctypes.c_size_t * (2 * together))()
    for first in range(0, len(destinations), together):
        copies = min(together, len(destinations) - first)
        for done in range(0, runs, _IOV_MAX):
            count = min(runs - done, _IOV_MAX)
            for n in range(copies):
                far[2 * n], far[2 * n + 1] = destinations[first + n] + done * length, count * length
            near = table + (first * runs + done) * _IOVEC
            if _libc.process_vm_writev(pid, near, copies * count, far, copies, 0) != copies * count * length:
                return False
    return True


class _Table(threading.local):
    """A thread's table of runs. It is kept, since each large numpy call hands the GIL over."""

    _rows, _length = np.empty((0, 2), np.int64), 0

    def of(self, runs: int, length: int) -> NDArray[np.int64]:
        """Each row has room for an address, and then this length."""
        if runs <= len(self._rows) and length == self._length:
            return self._rows[:runs]
        rows = np.full((runs, 2), length, np.int64)
        if runs > _IOV_MAX:  # The table for a weight's scales must not replace that of the weights.
            self._rows, self._length = rows, length
        return rows


_table = _Table()
