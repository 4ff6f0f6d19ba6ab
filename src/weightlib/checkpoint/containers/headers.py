"""Reads the headers of weights files, whichever format each turns out to be."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import NamedTuple, Self

from weightlib.checkpoint import limits
from weightlib.checkpoint.checkpoint import Checkpoint
from weightlib.checkpoint.containers import safetensors_file, torch_file
from weightlib.checkpoint.containers.container import Container
from weightlib.checkpoint.containers.dcp_safetensors import chunks_in, with_chunks_joined
from weightlib.checkpoint.damage import describe_impostor, within_memory
from weightlib.checkpoint.places.folder import Folder
from weightlib.checkpoint.places.local import LocalFolder
from weightlib.errors import MOST_PROBLEMS, CheckpointError, Problems, WeightlibError
from weightlib.lazy.storage import Storage, StoredTensor, read_bytes
from weightlib.registry import blaming, claimants, most_specific, registered
from weightlib.threads import map_in_pool

_THREADS = 8
_FIRST_READ = 4096
#: How long local headers may keep one thread waiting, beyond the time that it works, before others join.
_PATIENCE_SECONDS = 0.005


class SafetensorsContainer(Container):
    def tensors(self) -> Iterable[StoredTensor]:
        tensors, metadata = safetensors_file.read_header(self.file, self.handle, self.start)
        self.chunks = chunks_in(self.file, tensors, metadata)
        return tensors.values()

    @classmethod
    def assemble(cls, checkpoint: Checkpoint, opened: Sequence[Self]) -> Checkpoint:
        return with_chunks_joined(checkpoint, [chunk for container in opened for chunk in container.chunks])


class TorchContainer(Container):
    def tensors(self) -> Iterable[StoredTensor]:
        return torch_file.read_header(self.file, self.handle, self.start).values()


class Header(NamedTuple):
    file: Storage
    tensors: dict[str, StoredTensor]
    container: Container


def read_header(file: Storage, folder: Folder | None = None) -> dict[str, StoredTensor]:
    """The tensors in one file."""
    return _open_header(file, folder, os.path.basename(file.name)).tensors


def _open_header(file: Storage, folder: Folder | None, filename: str) -> Header:
    with closing(folder.open_header(file) if folder else file.open()) as handle:
        start = read_bytes(handle, 0, min(file.size, _FIRST_READ))
        if impostor := describe_impostor(start):
            raise CheckpointError(f"{file.name} {impostor}")
        kind = _container_for(filename, start)
        with blaming(kind, f"reading {file.name}", CheckpointError), within_memory(file.name):
            container = kind(file, handle, start, folder)
            listed = list(container.tensors())
            tensors = {tensor.name: tensor for tensor in listed}
    if len(tensors) < len(listed):
        repeated = next(tensor.name for tensor in listed if tensors[tensor.name] is not tensor)
        raise CheckpointError(f"{file.name} lists {repeated!r} twice. Download it again, or save it again")
    return Header(file, tensors, container)


def _container_for(filename: str, start: bytes) -> type[Container]:
    """Between the two usual formats the first bytes decide, since their suffixes lie."""
    if claims := claimants(registered(Container), "claims", filename, start):
        return most_specific(claims, filename)
    return TorchContainer if torch_file.is_torch_file(start) else SafetensorsContainer


def read_headers(folder: Folder, filenames: Sequence[str]) -> dict[str, Header]:
    """Report every damaged file at once."""
    count, faults, lock = 0, 0, threading.Lock()

    def read(filename: str) -> Header | WeightlibError | None:
        nonlocal count, faults
        if faults >= MOST_PROBLEMS:
            return None
        try:
            header = _open_header(folder.file(filename), folder, filename)
        except WeightlibError as error:
            faults += 1
            hint = folder.refetch_hint(filename)
            return type(error)(*(problem + hint for problem in error.problems)) if hint else error
        with lock:
            count += len(header.tensors)
        if count > limits.MAX_TENSORS:
            raise CheckpointError(
                f"{folder.name} holds more than the limit of {limits.MAX_TENSORS:,} tensors. Keep one model in a folder"
            )
        return header

    # Threads only hide waiting: parsing in them is slower.
    outcomes, wall, busy = [], time.monotonic(), time.thread_time()
    for filename in filenames if isinstance(folder, LocalFolder) else ():
        outcomes.append(read(filename))
        if time.monotonic() - wall > 2 * (time.thread_time() - busy) + _PATIENCE_SECONDS:
            break
    outcomes += map_in_pool(read, filenames[len(outcomes) :], _THREADS)
    headers, problems = {}, Problems()
    for filename, outcome in zip(filenames, outcomes, strict=True):
        if isinstance(outcome, Header):
            headers[filename] = outcome
        elif outcome is not None:
            problems.add(outcome)
    problems.raise_any()
    return headers
