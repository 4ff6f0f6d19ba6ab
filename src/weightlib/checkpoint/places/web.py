"""Files on a web server, through fsspec's HTTP session and settings.

fsspec's own reads check neither the status nor the version of a reply, so the requests are made here.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

from fsspec.asyn import sync

from weightlib.checkpoint.discovery import INDEX_SUFFIX, SHARDS, weights_suffixes
from weightlib.checkpoint.places.backend import Backend, connect
from weightlib.checkpoint.places.folder import Denied, Folder
from weightlib.checkpoint.places.ranges import TIMEOUT, Filler, RangedFile, range_header
from weightlib.checkpoint.places.remote import ask
from weightlib.checkpoint.places.retry import BadResponse, redact
from weightlib.errors import CheckpointError
from weightlib.lazy.storage import Storage

#: A web server need not list its files, so these are asked for by name, with and without an index.
_USUAL_FILES = ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin")


class _Version(NamedTuple):
    size: int
    etag: str | None
    modified: str | None


class WebFolder(Folder):
    """A URL's query, such as a signature, is sent for every file in its folder."""

    def __init__(self, backend: Backend, url: str) -> None:
        self._backend, self._url = backend, url
        self._parts = urlsplit(url)
        self.name = redact(url).rstrip("/")
        self._versions: dict[str, _Version | None] = {}

    @classmethod
    def locate(cls, source: str, revision: str | None) -> tuple[Self, str | None]:
        backend, _ = connect(source, revision)
        try:
            parts = urlsplit(source)._replace(fragment="")
        except ValueError:
            raise CheckpointError(f"{redact(source)} is not a valid URL. Correct it") from None
        parent, _, last = parts.path.rpartition("/")
        if last.endswith((*weights_suffixes(), ".json")):
            return cls(backend, parts._replace(path=parent).geturl()), unquote(last)
        return cls(backend, parts.geturl()), None

    def filenames(self) -> Collection[str]:
        try:
            found = {name for file in _USUAL_FILES for name in (file, file + INDEX_SUFFIX) if self.has(name)}
        except Denied as error:
            # The hidden file may be the model, and a visible one a stale copy.
            raise Denied(
                f"{error}. If this server denies files that are absent, pass the URL of the weights file or index"
            ) from None
        if not found and self.has(SHARDS):
            return {SHARDS}
        if not found:
            raise CheckpointError(
                f"{self.name} has none of {', '.join(_USUAL_FILES)} or their indexes. "
                "Check the URL, or pass that of the weights file or index"
            )
        return found

    def has(self, filename: str) -> bool:
        if filename not in self._versions:
            self._versions[filename] = ask(lambda: self._probe(filename), self.path(filename), self._url)
        return self._versions[filename] is not None

    def file(self, filename: str) -> Storage:
        name = self.path(filename)
        version = self._versions.get(filename) or ask(lambda: self._probe(filename), name, self._url)
        if version is None:
            raise CheckpointError(f"{name} is missing (HTTP 404). Check the URL, or upload it again")
        return WebFile(self._backend, self._url_of(filename), name, version)

    def _url_of(self, filename: str) -> str:
        return self._parts._replace(path=f"{self._parts.path.rstrip('/')}/{quote(filename)}").geturl()

    def _probe(self, filename: str) -> _Version:
        async def request() -> _Version:
            # Not HEAD, which a URL that was signed for GET refuses.
            async with await _get(self._backend.filesystem, self._url_of(filename), 0, 1) as reply:
                if reply.status == 416:
                    return _version(reply.headers, 0)
                if reply.status not in (200, 206):
                    raise BadResponse(f"HTTP {reply.status}", reply.status, reply.headers)
                size = reply.headers.get("Content-Range" if reply.status == 206 else "Content-Length", "")
                if not size.rpartition("/")[2].isdecimal():
                    raise CheckpointError(
                        f"the server does not tell the size of {self.path(filename)}, so it cannot be read "
                        "by range. Copy the checkpoint to a local folder"
                    )
                return _version(reply.headers, int(size.rpartition("/")[2]))

        version: _Version = sync(self._backend.filesystem.loop, request)
        return version


class WebFile(RangedFile):
    def __init__(self, backend: Backend, url: str, name: str, version: _Version) -> None:
        self._backend, self._url, self._version = backend, url, version
        self.name, self.size, self.version = name, version.size, version.etag or version.modified

    def fetch(self, offset: int, filler: Filler) -> None:
        sync(self._backend.filesystem.loop, self._fetch, offset, filler)

    async def _fetch(self, offset: int, filler: Filler) -> None:
        async with await _get(self._backend.filesystem, self._url, offset, filler.count) as reply:
            self.check_reply(reply.status, reply.headers, offset, filler.count)
            if _version(reply.headers, self.size) != self._version:
                raise self.changed()
            async for chunk in reply.content.iter_any():
                filler.add(chunk)


def _version(headers: Mapping[str, str], size: int) -> _Version:
    """Mirrors of one file agree on its ETag but not on its date, so the date is the second choice."""
    etag = headers.get("ETag")
    return _Version(size, etag and etag.removeprefix("W/"), None if etag else headers.get("Last-Modified"))


async def _get(filesystem: Any, url: str, offset: int, count: int) -> Any:
    import aiohttp  # The filesystem exists, so it is installed.

    options = {"timeout": aiohttp.ClientTimeout(sock_connect=TIMEOUT, sock_read=TIMEOUT), **filesystem.kwargs}
    headers = {
        **options.pop("headers", {}),
        "Range": range_header(offset, count),
        "Accept-Encoding": "identity",
    }
    session = await filesystem.set_session()
    return await session.get(filesystem.encode_url(url), headers=headers, **options)
