"""Files and folders on a mounted filesystem."""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Collection
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self

from weightlib.checkpoint.places.folder import Folder
from weightlib.errors import CheckpointError, ConfigError, ReadError, did_you_mean
from weightlib.lazy.local_handle import LocalHandle
from weightlib.lazy.storage import Storage

_SAMPLES = 8
_SAMPLE_BYTES = 128
_BLOB_NAME = re.compile(r"[0-9a-f]{64}")


class _Metadata(NamedTuple):
    """The time of the inode's last change, which no program can set, and what else moves it besides a write."""

    changed: int
    attributes: tuple[int, ...]

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_ctime_ns, (status.st_mode, status.st_uid, status.st_gid, status.st_nlink))


class LocalFile(Storage):
    """A file, pinned to the contents that it has now."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = self.name = os.fspath(path)
        try:
            status = os.stat(self.path)
        except (OSError, ValueError) as cause:
            raise CheckpointError(f"{self.name} {_why_unreachable(self.path, cause)}") from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{self.name} is not a regular file. Put the file itself in its place")
        self.size = status.st_size
        self.version = str(status.st_mtime_ns)
        #: Equal for two `LocalFile`s only if they are the same file, and it was not touched in between.
        self.identity = (*_identity(status), status.st_ctime_ns)
        self._metadata = _Metadata.of(status)
        #: A few bytes from all over the file, as they were when it was first opened.
        self.sample: bytes | None = None

    def open(self) -> LocalHandle:
        try:
            # Without O_NONBLOCK, a FIFO put in the file's place would hang the load.
            flags = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
            handle = LocalHandle(os.open(self.path, flags), self.name)
        except OSError as cause:
            raise ReadError(f"{self.name} {_why_unreachable(self.path, cause)}") from cause
        try:
            self._check(handle)
        except BaseException:
            handle.close()
            raise
        return handle

    def check_unchanged(self) -> None:
        try:
            status = os.stat(self.path)
        except OSError as cause:
            raise ReadError(f"{self.name} {_why_unreachable(self.path, cause)}") from cause
        if (*_identity(status), status.st_ctime_ns) != (*self.identity[:-1], self._metadata.changed):
            self.open().close()

    def _check(self, handle: LocalHandle) -> None:
        # In this order, another thread that accepts a change meanwhile cannot make it look unexplained.
        known = self._metadata
        status = os.fstat(handle.fd)
        if _identity(status) != self.identity[:-1]:
            raise self._changed("truncated" if status.st_size < self.size else "replaced or modified")
        metadata = _Metadata.of(status)
        if metadata.changed != known.changed:
            # `cp -p` and `rsync --inplace` put the date back. A chmod or a new link shows, and spares the contents.
            is_harmless = metadata.attributes != known.attributes and self.sample in (None, self._sampled(handle))
            if not (is_harmless or self._matches_its_name()):
                raise self._changed("overwritten or touched, though its size and date are the same")
            self._metadata = metadata
        if self.sample is None:
            self.sample = self._sampled(handle)

    def _sampled(self, handle: LocalHandle) -> bytes:
        pieces = []
        try:
            for n in range(1, _SAMPLES + 1):
                os.lseek(handle.fd, max(self.size * n // _SAMPLES - _SAMPLE_BYTES, 0), os.SEEK_SET)
                pieces.append(os.read(handle.fd, _SAMPLE_BYTES))
        except OSError as cause:
            raise ReadError(f"reading {self.name} failed: {cause.strerror}. Check the disk or mount") from cause
        return b"".join(pieces)

    def _matches_its_name(self) -> bool:
        """Whether it is a blob of a Hub cache that still has the contents that it is named after."""
        if (checksum := blob_checksum(self.path)) is None:
            return False
        try:
            with open(self.path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == checksum
        except OSError as cause:
            raise ReadError(f"{self.name} {_why_unreachable(self.path, cause)}") from cause

    def _changed(self, how: str) -> ReadError:
        return ReadError(
            f"{self.name} has changed since its header was read: it was {how}. Load again when nothing is writing to it"
        )


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.name = path

    @classmethod
    def locate(cls, source: str, revision: str | None) -> tuple[Self, str | None]:
        # Links stay unresolved: in a Hub cache, a file's neighbours are beside the link.
        path = os.path.expanduser(source)
        if not os.path.lexists(path):
            raise CheckpointError(no_such_path(source))
        path = os.path.realpath(path) if os.path.isdir(path) and os.pardir in path else path
        if revision is not None:
            raise ConfigError(f"revision={revision!r} is for Hub ids, and {source} is a local path. Leave it out")
        if os.path.isdir(path):
            return cls(os.path.abspath(path)), None
        parent, filename = os.path.split(path)
        return cls(os.path.realpath(parent) if os.pardir in parent else os.path.abspath(parent)), filename

    def filenames(self) -> Collection[str]:
        try:
            with os.scandir(self.name) as entries:
                return {entry.name for entry in entries if not os.path.isdir(entry)}
        except OSError as cause:
            raise CheckpointError(f"{self.name} {_why_unreachable(self.name, cause)}") from None

    def has(self, filename: str) -> bool:
        return os.path.lexists(self.path(filename))

    def file(self, filename: str) -> LocalFile:
        return LocalFile(self.path(filename))

    def path(self, filename: str) -> str:
        return os.path.join(self.name, filename)

    def weights_below(self, suffixes: tuple[str, ...]) -> str | None:
        """A subfolder that holds weights, as a training run or a Hub cache has. It is only for a hint."""
        files = chain(*(islice(Path(self.name).glob(pattern), 10_000) for pattern in ("*/*", "snapshots/*/*")))
        try:
            return max((str(file.parent) for file in files if file.suffix in suffixes), default=None)
        except OSError:
            return None


def no_such_path(source: str) -> str:
    """The message for a mistyped path, with the nearest name at the first part that does not exist."""
    try:
        parent, missing = os.path.split(os.path.abspath(os.path.expanduser(source)))
    except FileNotFoundError:
        return f"the local path {source} does not exist: the working directory has been removed. Change to another"
    while missing and not os.path.lexists(parent):
        parent, missing = os.path.split(parent)
    try:
        hint = did_you_mean(missing, os.listdir(parent))
    except (OSError, ValueError):
        hint = ""
    return f"the local path {source} does not exist: {parent} has no {missing!r}{hint}. Check the path"


def blob_checksum(path: str | os.PathLike[str]) -> str | None:
    """A Hub cache links each large file to a blob that is named after its SHA-256."""
    target = os.path.basename(os.readlink(path)) if os.path.islink(path) else ""
    return target if _BLOB_NAME.fullmatch(target) else None


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _why_unreachable(path: str, cause: Exception) -> str:
    code = getattr(cause, "errno", None)
    if code in (errno.ENOENT, errno.ELOOP) and os.path.islink(path):
        return f"is a dangling link to {os.readlink(path)}. Download it again, or copy the link's target too"
    if code == errno.ENOENT:
        return "is missing. Download or copy it again"
    if code in (errno.EMFILE, errno.ENFILE):
        return "cannot be opened: too many files are open. Raise the limit (`ulimit -n`)"
    return f"cannot be opened: {getattr(cause, 'strerror', cause)}. Check the path and its permissions"
