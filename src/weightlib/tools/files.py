"""Writes one file, which takes its name only once it is whole."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import BinaryIO

import torch

from weightlib.errors import WriteError, at_resource_limits
from weightlib.runtime.memory import bytes_of
from weightlib.threads import Background


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        with at_resource_limits():
            yield
    except OSError as error:
        raise WriteError(
            f"cannot write {path}: {error.strerror or error}. Put that right and run the same command again"
        ) from error


@contextlib.contextmanager
def replacing(path: Path, work: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole and on disk."""
    temporary = work / f".{path.name}.{uuid.uuid4().hex[:12]}.partial"
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_chunks(file: BinaryIO, chunks: Iterable[bytes | torch.Tensor]) -> str:
    """Write and hash each chunk while the next is being made. Returns the SHA-256."""
    digest = hashlib.sha256()

    def consume(sink: Callable[[bytes | memoryview], object], chunk: bytes | torch.Tensor) -> None:
        sink(chunk if isinstance(chunk, bytes) else bytes_of(chunk))

    with Background(2, "weightlib-write") as pool:
        running: list[Future[None]] = []
        for chunk in chunks:
            for future in running:
                future.result()
            running = [pool.submit(consume, sink, chunk) for sink in (file.write, digest.update)]
        for future in running:
            future.result()
    return digest.hexdigest()


def digest_of(chunks: Iterable[bytes | torch.Tensor]) -> str:
    """What `write_chunks` would return."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk if isinstance(chunk, bytes) else bytes_of(chunk))
    return digest.hexdigest()
