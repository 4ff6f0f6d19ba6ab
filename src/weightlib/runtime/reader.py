"""Reads strided views of files into CPU tensors, choosing a method for each.

=====================  ==================================  ============================================
                       Contiguous                          Strided
=====================  ==================================  ============================================
Local, cached          `pread` into the target             gathered from a mapping
Local, not cached      O_DIRECT into the target            the same, as other ranks want the same pages
Network or remote      a request into the target           one request with the gaps, or one for each run
=====================  ==================================  ============================================
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from weightlib.lazy.storage import Handle, Storage
from weightlib.lazy.views import Copy, View
from weightlib.runtime.convert import convert
from weightlib.runtime.disk import BLOCK, DiskFile, MappedRange
from weightlib.runtime.handles import Handles
from weightlib.runtime.host import local_ranks, usable_cpus
from weightlib.runtime.memory import Scratch, bytes_at, bytes_of
from weightlib.runtime.runs import Runs

#: Each thread has one buffer of this size, so the reader's staging is at most 32 MiB.
BUFFER_BYTES = 2 << 20
MAX_THREADS = 16
#: Small enough that a tile is still in the CPU's cache when it is gathered or cast.
_TILE = 1 << 20
#: A back end may hold a copy of each reply.
_REMOTE_REQUEST = 4 << 20
#: The most that a thread maps at once.
_MAPPED_BYTES = 32 << 20
#: Skipping a gap costs a request, which is only worth it from these sizes.
_LOCAL_GAP = 32 << 10
_REMOTE_GAP = 1 << 20
#: Below this length, listing runs costs more than reading over their gaps.
_SHORT_RUN = 64
_RUNS_PER_GATHER = 16384
#: Below this size, the blocks around a read outweigh what O_DIRECT saves.
_SMALL_READ = 64 << 10
#: A load that is slower than this, in bytes a second, loses nothing by filling the cache for the next one.
_FAST_LOAD = 500e6
_TRIAL_SECONDS = 0.5
_SAMPLED_FILES = 8


class Alike(NamedTuple):
    """Views of one file that differ only in where they start, and the address that each is packed at."""

    runs: Runs
    #: Ascending.
    starts: Sequence[int]
    addresses: Sequence[int]

    @property
    def is_worth_listing(self) -> bool:
        """Whether to list its runs, rather than read each view with its gaps."""
        length = self.runs.length
        return length >= _SHORT_RUN or len(self.starts) * self.runs.view.nbytes <= length * _RUNS_PER_GATHER


class _BufferedRange(NamedTuple):
    """A range of a storage that is in this thread's buffer, from `position` on."""

    storage: Storage
    start: int
    stop: int
    position: int


class _PerThread(threading.local):
    scratch: Scratch | None = None
    buffered: _BufferedRange | None = None


class Reader:
    """One load's reading of `storages`. Threads share it. `method` is `LoadConfig.reader`."""

    def __init__(self, storages: Collection[Storage], method: str = "auto") -> None:
        self.bytes_read = 0
        self._method = method
        self._handles = Handles()
        self._lock = threading.Lock()
        self._thread = _PerThread()
        self._started = time.monotonic()
        self._can_gather = method in ("auto", "mapped")
        # Ranks on one host may want the same bytes, which the page cache lets them share.
        self._bypass_cache = method == "auto" and local_ranks() == 1
        try:
            #: Whether reads will wait for a disk or a network.
            self.waits = method == "direct" or not self._all_cached(list(storages))
        except BaseException:
            self.close()
            raise
        #: Whether `read_ranges` may bypass the page cache, and so needs whole blocks around each range.
        self.wants_blocks = self.waits and (method == "direct" or self._bypass_cache)
        self.wants_blocks &= not all(storage.remote for storage in storages)
        #: How many threads keep these storages busy.
        self.threads = MAX_THREADS if self.waits else min(max(usable_cpus(), 2), MAX_THREADS)

    def read(self, copy: Copy) -> None:
        """Perform a copy from a file to a CPU tensor."""
        view, target = copy
        storage = view.tensor.storage
        assert isinstance(storage, Storage)
        if not target.numel() or self._read_buffered(copy):
            return
        runs = Runs.of(view)
        with self._handles.of(storage) as handle:
            if not isinstance(handle, DiskFile):
                gap = _REMOTE_GAP if storage.remote else _LOCAL_GAP
                self._read_plainly(handle, copy, runs.gap >= gap, BUFFER_BYTES)
            elif self._method == "mapped" or (runs.outer_axes and self._method == "auto"):
                self._read_runs(handle, copy, runs)
            elif self._wants_direct(handle, view.start, view.span):
                self._read_directly(handle, copy)
            else:
                self._read_plainly(handle, copy, runs.gap >= _LOCAL_GAP, _TILE)

    def is_on_disk(self, storage: Storage) -> bool:
        with self._handles.of(storage) as handle:
            return isinstance(handle, DiskFile)

    def read_ranges(self, storage: Storage, ranges: Sequence[Sequence[int]], memory: memoryview) -> None:
        """Read each (start, position, length) of a file into page-aligned `memory`, with no second copy."""
        with self._handles.of(storage) as handle:
            disk = handle if self.waits and isinstance(handle, DiskFile) else None
            for start, position, nbytes in ranges:
                is_direct = disk and self._wants_direct(disk, start, nbytes) and self.wants_blocks
                if not (disk and is_direct and disk.read_direct(start, nbytes, memory[position - start % BLOCK :])):
                    _read_range(handle, start, memory[position : position + nbytes])
        self._count(sum([nbytes for _, _, nbytes in ranges]))

    def read_alike(self, storage: Storage, groups: Sequence[Alike]) -> bool:
        """Pack cached views into memory, with one mapping for all. It may decline."""
        if self._method != "mapped" and not any(group.runs.outer_axes for group in groups):
            with self._handles.of(storage) as handle:
                for runs, starts, addresses in groups:
                    for start, address in zip(starts, addresses, strict=True):
                        _read_range(handle, start, bytes_at(address, runs.length))
        elif not (self._can_gather and self._gather_alike(storage, groups)):
            return False
        self._count(sum([len(starts) * runs.view.nbytes for runs, starts, _ in groups]))
        return True

    @contextlib.contextmanager
    def buffering(self, storage: Storage, start: int, stop: int) -> Iterator[None]:
        """Fetch up to `BUFFER_BYTES` in one request, to serve this thread's reads inside the block."""
        with self._handles.of(storage) as handle:
            nbytes, on_disk = stop - start, isinstance(handle, DiskFile)
            direct = isinstance(handle, DiskFile) and self._wants_direct(handle, start, nbytes)
            if direct or not on_disk:
                self._thread.buffered = _BufferedRange(storage, start, stop, self._fetch(handle, start, nbytes, direct))
        try:
            yield
        finally:
            self._thread.buffered = None

    def close(self) -> None:
        self._handles.close()
        self._thread = _PerThread()

    def _all_cached(self, storages: list[Storage]) -> bool:
        if any(storage.remote for storage in storages):
            return False
        for storage in storages[:: len(storages) // _SAMPLED_FILES + 1]:
            with self._handles.of(storage) as handle:
                if not (isinstance(handle, DiskFile) and handle.is_cached(0, storage.size, samples=8)):
                    return False
        return True

    def _wants_direct(self, file: DiskFile, start: int, nbytes: int) -> bool:
        """Whether to bypass the page cache. If not, a range that is missing from it is asked for."""
        if self._method == "direct":
            return True
        if (nbytes < _TILE and not self.waits) or file.is_cached(start, nbytes):
            return False
        elapsed = time.monotonic() - self._started
        if elapsed > _TRIAL_SECONDS and self.bytes_read < elapsed * _FAST_LOAD:
            self._bypass_cache = False
        if self._bypass_cache and nbytes >= _SMALL_READ:
            return True
        file.prefetch(start, nbytes)
        return False

    def _read_buffered(self, copy: Copy) -> bool:
        buffered, view = self._thread.buffered, copy.view
        if buffered is None:
            return False
        if view.tensor.storage is buffered.storage and buffered.start <= view.start <= buffered.stop - view.span:
            self._unpack(copy, buffered.position + view.start - buffered.start)
            return True
        self._thread.buffered = None  # This read will reuse the buffer.
        return False

    def _read_directly(self, file: DiskFile, copy: Copy) -> None:
        view, target = copy
        if _is_verbatim(copy) and file.read_in_place(view.start, bytes_of(target), target.data_ptr(), self._spare):
            self._count(target.nbytes)
            return
        for piece, part in copy.split(BUFFER_BYTES, count_gaps=True):
            self._unpack(Copy(piece, part), self._fetch(file, piece.start, piece.span, direct=True))

    def _read_plainly(self, handle: Handle, copy: Copy, skip_gaps: bool, tile: int) -> None:
        view, target = copy
        if _is_verbatim(copy):
            _read_range(handle, view.start, bytes_of(target))
            self._count(target.nbytes)
            return
        for piece, part in copy.split(tile, count_gaps=not skip_gaps):
            if not skip_gaps:
                self._unpack(Copy(piece, part), self._fetch(handle, piece.start, piece.span, direct=False))
                continue
            runs, memory = Runs.of(piece), self._scratch.memory
            for n, offset in enumerate(runs.offsets().tolist()):
                handle.read_into(offset, memory[n * runs.length : (n + 1) * runs.length])
            self._count(piece.nbytes)
            self._convert_packed(piece, part)

    def _read_runs(self, file: DiskFile, copy: Copy, runs: Runs) -> None:
        skip_gaps = runs.gap >= _LOCAL_GAP
        tile = runs.length * _RUNS_PER_GATHER
        if not self._can_gather or (runs.length < _SHORT_RUN and not skip_gaps and copy.view.nbytes > tile):
            self._read_plainly(file, copy, skip_gaps, _TILE)
            return
        for part in copy.split(_MAPPED_BYTES, count_gaps=True):
            start, span = part.view.start, part.view.span
            if not file.is_cached(start, span):
                if skip_gaps and self._method == "auto":
                    # A fault would bring in the gaps too.
                    self._read_plainly(file, part, skip_gaps, _TILE)
                    continue
                file.prefetch(start, span)
            with file.mapped(start, span) as mapped:
                gathered = self._gather(mapped, part, tile)
            if gathered:
                self._count(part.view.nbytes)
            else:
                self._can_gather = False
                self._read_plainly(file, part, skip_gaps, _TILE)

    def _gather_alike(self, storage: Storage, groups: Sequence[Alike]) -> bool:
        first = min([starts[0] for _, starts, _ in groups])
        last, span = max([(starts[-1], runs.view.span) for runs, starts, _ in groups], key=sum)
        with self._handles.of(storage) as file:
            if not (isinstance(file, DiskFile) and file.is_cached(last, span)):
                return False
            with file.mapped(first, last + span - first) as mapped:
                return all(mapped.gather(starts, runs.steps(), runs.length, at) for runs, starts, at in groups)

    def _gather(self, mapped: MappedRange, copy: Copy, tile: int) -> bool:
        in_place = _takes_bytes(copy)
        for piece, part in copy.split(tile if in_place else min(tile, _TILE)):
            runs = Runs.of(piece)
            destination = part.data_ptr() if in_place else self._scratch.address
            if not mapped.gather([piece.start], runs.steps(), runs.length, [destination]):
                return False
            if not in_place:
                self._convert_packed(piece, part)
        return True

    def _fetch(self, handle: Handle, start: int, nbytes: int, direct: bool) -> int:
        """Read a range into this thread's buffer, and return its position there."""
        memory, position = self._scratch.memory, start % BLOCK
        if not (direct and isinstance(handle, DiskFile) and handle.read_direct(start, nbytes, memory)):
            position = 0
            handle.read_into(start, memory[:nbytes])
        self._count(nbytes)
        return position

    def _unpack(self, copy: Copy, position: int) -> None:
        """Finish a copy whose bytes, gaps included, are in this thread's buffer from `position` on."""
        (tensor, _, shape, strides), target = copy
        scratch = self._scratch
        if _is_verbatim(copy):
            ctypes.memmove(target.data_ptr(), scratch.address + position, target.nbytes)
            return
        covered = scratch.bytes[position : position + copy.view.span]
        if position % tensor.dtype.itemsize:
            covered = covered.clone()  # torch needs each element on a multiple of its size.
        convert(target, covered.view(tensor.dtype).as_strided(shape, strides), tensor.name)

    def _convert_packed(self, view: View, target: torch.Tensor) -> None:
        """Finish a copy whose elements are at the start of this thread's buffer, without their gaps."""
        source = self._scratch.bytes[: view.nbytes].view(view.tensor.dtype).view(view.shape)
        convert(target, source, view.tensor.name)

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self.bytes_read += nbytes

    @property
    def _spare(self) -> memoryview:
        """The end of this thread's buffer, which is on small pages and so is cheap to touch."""
        return self._scratch.memory[-3 * BLOCK :]

    @property
    def _scratch(self) -> Scratch:
        if self._thread.scratch is None:
            self._thread.scratch = Scratch(BUFFER_BYTES + -BUFFER_BYTES % BLOCK + 3 * BLOCK)
        return self._thread.scratch


def _read_range(handle: Handle, start: int, memory: memoryview) -> None:
    if isinstance(handle, DiskFile):
        handle.read_into(start, memory)
        return
    for done in range(0, len(memory), _REMOTE_REQUEST):
        handle.read_into(start + done, memory[done : done + _REMOTE_REQUEST])


def _takes_bytes(copy: Copy) -> bool:
    """Whether the target's memory is the view's runs, one after another."""
    return copy.target.dtype == copy.view.tensor.dtype and copy.target.is_contiguous()


def _is_verbatim(copy: Copy) -> bool:
    return copy.view.is_dense and _takes_bytes(copy)
