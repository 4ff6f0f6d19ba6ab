"""Files and folders on a mounted filesystem."""

import errno
import os
import stat
from collections.abc import Collection
from itertools import chain, islice
from pathlib import Path
from typing import Self

from weightlib.checkpoint.places.folder import Folder
from weightlib.errors import CheckpointError, ConfigError, ReadError, did_you_mean
from weightlib.lazy.local_handle import LocalHandle
from weightlib.lazy.storage import Storage


class LocalFile(Storage):
    """A file, pinned to the inode, size and modification time that it has now."""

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
        self.identity = _identity(status)

    def open(self) -> LocalHandle:
        try:
            # Without O_NONBLOCK, a FIFO put in the file's place would hang the load.
            flags = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
            handle = LocalHandle(os.open(self.path, flags), self.name)
        except OSError as cause:
            raise ReadError(f"{self.name} {_why_unreachable(self.path, cause)}") from cause
        try:
            self._check(os.fstat(handle.fd))
        except BaseException:
            handle.close()
            raise
        return handle

    def check_unchanged(self) -> None:
        try:
            self._check(os.stat(self.path))
        except OSError as cause:
            raise ReadError(f"{self.name} {_why_unreachable(self.path, cause)}") from cause

    def _check(self, status: os.stat_result) -> None:
        if _identity(status) != self.identity:
            how = "truncated" if status.st_size < self.size else "replaced or modified"
            raise ReadError(
                f"{self.name} has changed since its header was read: it was {how}. "
                "Load again when nothing is writing to it"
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
    parent, missing = os.path.split(os.path.abspath(os.path.expanduser(source)))
    while missing and not os.path.lexists(parent):
        parent, missing = os.path.split(parent)
    try:
        hint = did_you_mean(missing, os.listdir(parent))
    except (OSError, ValueError):
        hint = ""
    return f"the local path {source} does not exist: {parent} has no {missing!r}{hint}. Check the path"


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
