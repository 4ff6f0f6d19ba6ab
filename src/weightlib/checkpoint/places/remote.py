"""Object storage and any other fsspec URL, read by range with no local copy."""

import os
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeVar

import fsspec
from fsspec.asyn import sync

from weightlib.checkpoint.places.folder import Denied, Folder
from weightlib.checkpoint.places.ranges import Filler, RangedFile, range_header
from weightlib.checkpoint.places.retry import BadResponse, describe, redact, status_of, with_retries
from weightlib.errors import CheckpointError, ConfigError, WeightlibError
from weightlib.lazy.storage import Storage

_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
    "http": "http",
    "https": "http",
}
#: What the back ends call the things that change when an object is replaced.
_VERSION_KEYS = (
    *("etag", "generation", "versionid", "version_id", "md5hash", "crc32c", "blob_id"),
    *("mtime", "lastmodified", "last_modified", "modify", "created", "ino"),
)
#: These read through one connection or file position, so concurrent requests would mix up their bytes.
_SERIAL_PROTOCOLS = {"tar", "zip", "libarchive", "ftp", "sftp", "ssh", "smb"}
_CHUNK = 1 << 20

T = TypeVar("T")


def connect(url: str, revision: str | None) -> tuple[Any, str]:
    """The filesystem of `url`, configured in the back end's usual ways, and the path in it."""
    name = redact(url)
    if revision is not None:
        raise ConfigError(f"revision={revision!r} is for Hub ids, and {name} is not one. Leave it out")
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        return filesystem, path
    except ImportError as cause:
        extras = [_EXTRAS[p] for part in url.split("::") if (p := part.partition("://")[0]) in _EXTRAS]
        remedy = f"Run `pip install 'weightlib[{extras[0]}]'`" if extras else "Install it"
        fault = f"needs an fsspec back end that is not installed ({describe(cause, url)}). {remedy}"
    except Exception as cause:
        fault = f"cannot be opened: {describe(cause, url)}. Check the URL and the back end's settings"
    raise CheckpointError(f"{name} {fault}")


def ask(request: Callable[[], T], name: str, url: str) -> T | None:
    """The answer to a question about `name`, with retries, or `None` if there is no such object."""
    error: type[CheckpointError]
    try:
        return with_retries(request)
    except WeightlibError:
        raise
    except Exception as cause:
        status, kind = status_of(cause), type(cause).__name__
        if status in (401, 403) or isinstance(cause, PermissionError) or "Credentials" in kind:
            error, fault = Denied, f"access was denied ({describe(cause, url)}). Check the credentials and their rights"
        elif status in (404, 410) or isinstance(cause, FileNotFoundError):
            return None
        else:
            error, fault = CheckpointError, f"{describe(cause, url)}. Check the URL, the network and the server"
    # Outside the handler, since the back end's own error may quote credentials.
    raise error(f"cannot open {name}: {fault}")


class FsspecFolder(Folder):
    def __init__(self, filesystem: Any, root: str, url: str, name: str) -> None:
        self.filesystem, self.url, self.name = filesystem, url, name
        self._root = root.rstrip("/")
        self._listing: Collection[str] | None = None
        protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
        self._file_class = S3File if hasattr(filesystem, "call_s3") else FsspecFile
        serial = protocols & _SERIAL_PROTOCOLS or "::" in url
        self.turn: AbstractContextManager[Any] = threading.Lock() if serial else nullcontext()

    @classmethod
    def locate(cls, source: str, revision: str | None) -> tuple[Self, str | None]:
        filesystem, path = connect(source, revision)
        folder = cls(filesystem, path, source, redact(source).rstrip("/"))
        info = folder.info(path, folder.name) if path else {"type": "directory"}
        if info is None:
            raise CheckpointError(f"{folder.name} does not exist. Check the URL")
        if info["type"] == "directory":
            return folder, None
        parent, _, filename = path.rpartition("/")
        return cls(filesystem, parent, source, folder.name.replace(f"/{filename}", "", 1)), filename

    def info(self, path: str, name: str) -> dict[str, Any] | None:
        """What the back end says of `path` now. It would otherwise answer from its listings, for ever."""

        def request() -> dict[str, Any]:
            with self.turn:
                self.filesystem.invalidate_cache(path)
                self.filesystem.invalidate_cache(path.rpartition("/")[0])
                return dict(self.filesystem.info(path))

        return ask(request, name, self.url)

    def filenames(self) -> Collection[str]:
        def request() -> Iterable[dict[str, Any]]:
            self.filesystem.invalidate_cache(self._root)
            return list(self.filesystem.ls(self._root, detail=True))

        if self._listing is None:
            entries = ask(request, self.name, self.url) or ()
            self._listing = {os.path.basename(e["name"]) for e in entries if e["type"] != "directory"}
        return self._listing

    def has(self, filename: str) -> bool:
        # Credentials may allow reading a file but not listing its folder.
        if self._listing is None or "/" in filename:
            return self.info(self._path_of(filename), self.path(filename)) is not None
        return filename in self._listing

    def file(self, filename: str) -> Storage:
        path, name = self._path_of(filename), self.path(filename)
        info = self.info(path, name)
        if info is None or info["type"] == "directory":
            raise CheckpointError(f"{name} is missing. Upload it again")
        if not isinstance(info.get("size"), int):
            raise CheckpointError(f"the back end does not tell the size of {name}. Copy it to a local folder")
        return self._file_class(self, path, name, info)

    def _path_of(self, filename: str) -> str:
        return f"{self._root}/{filename}" if self._root else filename


class FsspecFile(RangedFile):
    """An object of any back end. Its version is compared again after the last read."""

    def __init__(self, folder: FsspecFolder, path: str, name: str, info: dict[str, Any]) -> None:
        self._folder, self._path, self._url = folder, path, folder.url
        self.name, self.size = name, info["size"]
        self._version = _version(info)
        self.version = next((str(self._version[key]) for key in _VERSION_KEYS if self._version.get(key)), None)

    def fetch(self, offset: int, buffer: memoryview) -> None:
        with self._folder.turn:
            data = self._folder.filesystem.cat_file(self._path, start=offset, end=offset + len(buffer))
        if len(data) == len(buffer):
            buffer[:] = data
            return
        self.check_unchanged()
        if len(data) == self.size:
            self.check_reply(200, {}, offset, len(buffer))
        raise BadResponse(f"the server sent {len(data):,} bytes instead of {len(buffer):,}")

    def check_unchanged(self) -> None:
        info = self._folder.info(self._path, self.name)
        if info is None or _version(info) != self._version:
            raise self.changed()


class S3File(FsspecFile):
    """Each request names the object's ETag, and each reply's range is checked. `cat_file` does neither."""

    def fetch(self, offset: int, buffer: memoryview) -> None:
        filesystem, etag = self._folder.filesystem, self._version.get("etag")
        bucket, key, version = filesystem.split_path(self._path)
        pins = {name: value for name, value in (("IfMatch", etag), ("VersionId", version)) if value}
        reply = filesystem.call_s3(
            "get_object",
            Bucket=bucket,
            Key=key,
            Range=range_header(offset, len(buffer)),
            **pins,
            **filesystem.req_kw,
        )
        sync(filesystem.loop, self._receive, reply, offset, buffer)

    async def _receive(self, reply: dict[str, Any], offset: int, buffer: memoryview) -> None:
        body, details, filler = reply["Body"], reply["ResponseMetadata"], Filler(buffer)
        try:
            # Not every S3-compatible server honours IfMatch.
            if len({etag.strip('"') for etag in (reply.get("ETag"), self._version.get("etag")) if etag}) > 1:
                raise self.changed()
            self.check_reply(details["HTTPStatusCode"], details["HTTPHeaders"], offset, len(buffer))
            while chunk := await body.read(_CHUNK):
                filler.add(chunk)
            filler.finish()
        finally:
            body.close()

    def check_unchanged(self) -> None:
        if not self._version.get("etag"):
            super().check_unchanged()


def _version(info: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in info.items() if key.lower() in (*_VERSION_KEYS, "size")}
