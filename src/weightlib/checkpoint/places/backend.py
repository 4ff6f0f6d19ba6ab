"""An fsspec filesystem that a forked or unpickled process can go on using."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import fsspec

from weightlib.checkpoint.places.retry import describe, redact
from weightlib.errors import CheckpointError, ConfigError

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
#: These read through one connection or file position, so concurrent requests would mix up their bytes.
_SERIAL_PROTOCOLS = {"tar", "zip", "libarchive", "ftp", "sftp", "ssh", "smb"}
#: botocore allows 10, which is fewer than a load has requests in flight.
_S3_CONNECTIONS = 64


class _Connection(NamedTuple):
    filesystem: Any
    turn: AbstractContextManager[Any]


class Backend:
    """Each process connects for itself: an event loop, a socket or a file's position cannot be shared."""

    def __init__(self, filesystem: Any, url: str) -> None:
        protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
        self._is_serial = bool(protocols & _SERIAL_PROTOCOLS) or "::" in url
        self._kind, self._arguments = type(filesystem), filesystem.storage_args
        self._options = dict(filesystem.storage_options)
        #: By process id. A parent's stay here, since closing them in the child would close them for the parent.
        self._connections: dict[int, _Connection] = {}
        self.is_s3 = hasattr(filesystem, "call_s3")
        if self.is_s3:
            self._options["config_kwargs"] = {"max_pool_connections": _S3_CONNECTIONS, **filesystem.config_kwargs}
        else:
            self._adopt(filesystem)

    @property
    def filesystem(self) -> Any:
        return self._connection().filesystem

    @property
    def turn(self) -> AbstractContextManager[Any]:
        """To be held during a request."""
        return self._connection().turn

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connections": {}}

    def _connection(self) -> _Connection:
        return self._connections.get(os.getpid()) or self._adopt(self._kind(*self._arguments, **self._options))

    def _adopt(self, filesystem: Any) -> _Connection:
        turn = threading.Lock() if self._is_serial else nullcontext()
        return self._connections.setdefault(os.getpid(), _Connection(filesystem, turn))


def connect(url: str, revision: str | None) -> tuple[Backend, str]:
    """The back end of `url`, configured in its usual ways, and the path in it."""
    name = redact(url)
    if revision is not None:
        raise ConfigError(f"revision={revision!r} is for Hub ids, and {name} is not one. Leave it out")
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        return Backend(filesystem, url), path
    except ImportError as cause:
        extras = [_EXTRAS[p] for part in url.split("::") if (p := part.partition("://")[0]) in _EXTRAS]
        remedy = f"Run `pip install 'weightlib[{extras[0]}]'`" if extras else "Install it"
        fault = f"needs an fsspec back end that is not installed ({describe(cause, url)}). {remedy}"
    except Exception as cause:
        fault = f"cannot be opened: {describe(cause, url)}. Check the URL and the back end's settings"
    raise CheckpointError(f"{name} {fault}")
