"""Reads the headers of weights files, whichever format each turns out to be."""

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from weightlib.checkpoint import limits
from weightlib.checkpoint.containers import safetensors_file, torch_file
from weightlib.checkpoint.damage import describe_impostor, within_memory
from weightlib.checkpoint.places.folder import Folder
from weightlib.checkpoint.places.local import LocalFolder
from weightlib.errors import MOST_PROBLEMS, CheckpointError, Problems, WeightlibError
from weightlib.lazy.storage import Storage, StoredTensor, read_bytes
from weightlib.threads import map_in_pool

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
    count, faults, lock = 0, 0, threading.Lock()

    def read(filename: str) -> Header | WeightlibError | None:
        nonlocal count, faults
        if faults >= MOST_PROBLEMS:
            return None
        try:
            file = folder.file(filename)
            header = Header(file, read_header(file, folder))
        except WeightlibError as error:
            faults += 1
            return error
        with lock:
            count += len(header.tensors)
        if count > limits.MAX_TENSORS:
            raise CheckpointError(
                f"{folder.name} holds more than the limit of {limits.MAX_TENSORS:,} tensors. Keep one model in a folder"
            )
        return header

    # Starting a thread takes longer than reading a local header.
    is_quick = isinstance(folder, LocalFolder) and len(filenames) <= _THREADS
    headers, problems = {}, Problems()
    for filename, outcome in zip(filenames, map_in_pool(read, filenames, 1 if is_quick else _THREADS), strict=True):
        if isinstance(outcome, Header):
            headers[filename] = outcome
        elif outcome is not None:
            problems.add(outcome)
    problems.raise_any()
    return headers
