"""Object storage and any other fsspec URL, read by range with no local copy."""

import os
from collections.abc import Callable, Collection, Iterable
from typing import Any, Self, TypeVar

from fsspec.asyn import sync

from weightlib.checkpoint.places.backend import Backend, connect
from weightlib.checkpoint.places.folder import Denied, Folder
from weightlib.checkpoint.places.ranges import Filler, RangedFile, range_header
from weightlib.checkpoint.places.retry import BadResponse, describe, redact, status_of, with_retries
from weightlib.errors import CheckpointError, WeightlibError
from weightlib.lazy.storage import Storage

#: What the back ends call the things that change when an object is replaced.
_VERSION_KEYS = (
    *("etag", "generation", "versionid", "version_id", "md5hash", "crc32c", "blob_id"),
    *("mtime", "lastmodified", "last_modified", "modify", "created", "ino"),
)
_CHUNK = 1 << 20

T = TypeVar("T")


def ask(request: Callable[[], T], name: str, url: str) -> T | None:
    """The answer to a question about `name`, with retries, or `None` if there is no such object."""
    error: type[CheckpointError]
    try:
        return with_retries(request)
    except WeightlibError:
        raise
    except Exception as cause:
        status = status_of(cause)
        lacks_identity = any(word in type(cause).__name__ for word in ("Credentials", "Authentication"))
        if status in (401, 403) or isinstance(cause, PermissionError) or lacks_identity:
            error, fault = Denied, f"access was denied ({describe(cause, url)}). Check the credentials and their rights"
        elif status in (404, 410) or isinstance(cause, FileNotFoundError):
            return None
        elif status == 429:
            error, fault = CheckpointError, "the server is limiting requests (HTTP 429). Wait, and try again"
        else:
            error, fault = CheckpointError, f"{describe(cause, url)}. Check the URL, the network and the server"
    # Outside the handler, since the back end's own error may quote credentials.
    raise error(f"cannot open {name}: {fault}")


class FsspecFolder(Folder):
    def __init__(self, backend: Backend, root: str, url: str, name: str) -> None:
        self.backend, self.url, self.name = backend, url, name
        self._root = root.rstrip("/")
        self._listing: Collection[str] | None = None

    @classmethod
    def locate(cls, source: str, revision: str | None) -> tuple[Self, str | None]:
        backend, path = connect(source, revision)
        folder = cls(backend, path, source, redact(source).rstrip("/"))
        info = folder.info(path, folder.name) if path else {"type": "directory"}
        if info is None:
            raise CheckpointError(f"{folder.name} does not exist. Check the URL")
        if info["type"] == "directory":
            return folder, None
        parent, _, filename = path.rpartition("/")
        return cls(backend, parent, source, folder.name.replace(f"/{filename}", "", 1)), filename

    def info(self, path: str, name: str) -> dict[str, Any] | None:
        """What the back end says of `path` now. It would otherwise answer from its listings, for ever."""

        def request() -> dict[str, Any]:
            with self.backend.turn:
                self.backend.filesystem.invalidate_cache(path)
                self.backend.filesystem.invalidate_cache(path.rpartition("/")[0])
                return dict(self.backend.filesystem.info(path))

        return ask(request, name, self.url)

    def filenames(self) -> Collection[str]:
        def request() -> Iterable[dict[str, Any]]:
            self.backend.filesystem.invalidate_cache(self._root)
            return list(self.backend.filesystem.ls(self._root, detail=True))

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
        return (S3File if self.backend.is_s3 else FsspecFile)(self, path, name, info)

    def _path_of(self, filename: str) -> str:
        return f"{self._root}/{filename}" if self._root else filename


class FsspecFile(RangedFile):
    """An object of any back end. Its version is compared again after the last read."""

    def __init__(self, folder: FsspecFolder, path: str, name: str, info: dict[str, Any]) -> None:
        self._folder, self._path, self._url = folder, path, folder.url
        self.name, self.size = name, info["size"]
        self._version = _version(info)
        self.version = next((str(self._version[key]) for key in _VERSION_KEYS if self._version.get(key)), None)

    def fetch(self, offset: int, filler: Filler) -> None:
        with self._folder.backend.turn:
            data = self._folder.backend.filesystem.cat_file(self._path, start=offset, end=offset + filler.count)
        if len(data) == filler.count:
            filler.add(data)
            return
        self.check_unchanged()
        if len(data) == self.size:
            self.check_reply(200, {}, offset, filler.count)
        raise BadResponse(f"the server sent {len(data):,} bytes instead of {filler.count:,}")

    def check_unchanged(self) -> None:
        info = self._folder.info(self._path, self.name)
        if info is None or _version(info) != self._version:
            raise self.changed()


class S3File(FsspecFile):
    """Each request names the object's ETag, and each reply's range is checked. `cat_file` does neither."""

    def fetch(self, offset: int, filler: Filler) -> None:
        filesystem, etag = self._folder.backend.filesystem, self._version.get("etag")
        bucket, key, version = filesystem.split_path(self._path)
        pins = {name: value for name, value in (("IfMatch", etag), ("VersionId", version)) if value}
        reply = filesystem.call_s3(
            "get_object",
            Bucket=bucket,
            Key=key,
            Range=range_header(offset, filler.count),
            **pins,
            **filesystem.req_kw,
        )
        sync(filesystem.loop, self._receive, reply, offset, filler)

    async def _receive(self, reply: dict[str, Any], offset: int, filler: Filler) -> None:
        body, details = reply["Body"], reply["ResponseMetadata"]
        try:
            # Not every S3-compatible server honours IfMatch.
            if len({etag.strip('"') for etag in (reply.get("ETag"), self._version.get("etag")) if etag}) > 1:
                raise self.changed()
            self.check_reply(details["HTTPStatusCode"], details["HTTPHeaders"], offset, filler.count)
            while chunk := await body.read(_CHUNK):
                filler.add(chunk)
        finally:
            body.close()

    def check_unchanged(self) -> None:
        if not self._version.get("etag"):
            super().check_unchanged()


def _version(info: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in info.items() if key.lower() in (*_VERSION_KEYS, "size")}
