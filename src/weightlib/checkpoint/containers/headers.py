"""Reads the headers of weights files, whichever format each turns out to be."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

from weightlib.checkpoint import limits
from weightlib.checkpoint.containers import safetensors_file, torch_file
from weightlib.checkpoint.damage import describe_impostor, within_memory
from weightlib.checkpoint.places.folder import Folder
from weightlib.checkpoint.places.local import LocalFolder
from weightlib.errors import CheckpointError, Problems
from weightlib.lazy.storage import Storage, StoredTensor, read_bytes

_THREADS = 8
_FIRST_READ = 4096


class Header(NamedTuple):
    file: Storage
    tensors: dict[str, StoredTensor]


def read_header(file: Storage, folder: Folder | None = None) -> dict[str, StoredTensor]:
    """The tensors in one file. Its first bytes decide the format, since suffixes lie."""
    with closing(folder.open_header(file) if folder else file.open()) as handle:
        start = read_bytes(handle, 0, min(file.size, _FIRST_READ))
        if impostor := describe_impostor(start):
            raise CheckpointError(f"{file.name} {impostor}")
        reader = torch_file if torch_file.is_torch_file(start) else safetensors_file
        with within_memory(file.name):
            tensors: dict[str, StoredTensor] = reader.read_header(file, handle, start)
        return tensors


def read_headers(folder: Folder, filenames: Sequence[str]) -> dict[str, Header]:
    """Report every damaged file at once."""

    def read(filename: str) -> Header:
        file = folder.file(filename)
        return Header(file, read_header(file, folder))

    headers, problems, count = {}, Problems(), 0
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="weightlib-header")
    try:
        # Starting a thread takes longer than reading a local header.
        is_quick = isinstance(folder, LocalFolder) and len(filenames) <= _THREADS
        reads: list[Callable[[], Header]] = [partial(read, filename) for filename in filenames]
        for filename, result in zip(filenames, reads if is_quick else [_start(pool, r) for r in reads], strict=True):
            with problems.collect():
                headers[filename] = result()
                count += len(headers[filename].tensors)
            if count > limits.MAX_TENSORS:
                raise CheckpointError(
                    f"{folder.name} holds more than the limit of {limits.MAX_TENSORS:,} tensors. "
                    "Keep one model in a folder"
                )
    finally:
        pool.shutdown(cancel_futures=True)
    problems.raise_any()
    return headers


def _start(pool: ThreadPoolExecutor, read: Callable[[], Header]) -> Callable[[], Header]:
    """Threads hide a network's latency. Under a memory cap there may be no room for one's stack."""
    try:
        return pool.submit(read).result
    except RuntimeError:
        return read
