"""The floors: bare reads and copies, with no header to parse and no tensor to make."""

import math
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.job import DTYPE, Job

_BLOCK = 4096
_HUGE_PAGE = 2 << 20
_REQUEST = 4 << 20
_COLD_THREADS = 16


def bare_read(job: Job) -> Callable[[], object]:
    """Parallel reads into huge pages: O_DIRECT when cold, and from the page cache when warm.

    A load onto a device reads into the same few buffers again and again, and so its floor does too.
    """
    threads = _COLD_THREADS if job.cold else len(os.sched_getaffinity(0))
    requests, total = [], 0
    for file, start, stop in _ranges(job):
        for offset in range(start, stop, _REQUEST):
            length = min(_REQUEST, stop - offset)
            place = total if job.device == "cpu" else len(requests) % threads * _REQUEST
            requests.append((file, offset, slice(place, place + length)))
            total = max(total, place + length)

    def run() -> object:
        region = mmap.mmap(-1, total + -total % _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        region.madvise(mmap.MADV_HUGEPAGE)
        memory = memoryview(region)
        fds = {file: os.open(file, os.O_RDONLY | (os.O_DIRECT if job.cold else 0)) for file in job.files}

        def read_every_nth(first: int) -> None:
            for file, offset, place in requests[first::threads]:
                os.preadv(fds[file], [memory[place]], offset)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read_every_nth, range(threads)))
        return region

    return run


def pinned_copy(job: Job) -> Callable[[], object]:
    """As many bytes as the rank keeps, from pinned memory to the device."""
    host = torch.zeros(64 << 20, dtype=torch.uint8, pin_memory=True)

    def run() -> object:
        target = torch.empty(job.nbytes, dtype=torch.uint8, device=job.device)
        for piece in target.split(len(host)):
            piece.copy_(host[: len(piece)], non_blocking=True)
        return target

    return run


def _ranges(job: Job) -> list[list]:
    """Whole blocks around the rank's bytes.

    A disk delivers a column cut's gaps too. From the cache, as many bytes are read in one piece.
    """
    ranges: list[list] = []
    for part in sorted(job.parts.values(), key=lambda part: (part.file, part.offset)):
        row = math.prod(part.stored_shape[1:]) * DTYPE.itemsize
        start = part.offset + part.index[0].start * row
        stop = start + (part.shape[0] * row if job.cold else math.prod(part.shape) * DTYPE.itemsize)
        start, stop = start - start % _BLOCK, stop + -stop % _BLOCK
        if ranges and ranges[-1][0] == part.file and start <= ranges[-1][2]:
            ranges[-1][2] = stop
        else:
            ranges.append([part.file, start, stop])
    return ranges
