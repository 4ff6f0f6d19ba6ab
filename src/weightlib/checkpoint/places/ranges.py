"""Reads a remote file by ranged requests, and checks that each reply is the range that was asked for."""

import re
import threading
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing

from weightlib.checkpoint.places.retry import BadResponse, describe, is_transient, status_of, with_retries
from weightlib.errors import ReadError, WeightlibError
from weightlib.lazy.storage import Handle, Storage

#: How long a reply may stall, in seconds.
TIMEOUT = 30.0
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")


class RangeIgnored(ReadError):
    """The server sent the whole file in reply to a ranged request."""


class RangedFile(Storage):
    """A file that is read by `fetch`, with retries."""

    remote = True
    #: May hold credentials. Only used to keep them out of messages.
    _url = ""

    @abstractmethod
    def fetch(self, offset: int, filler: "Filler") -> None:
        """Make one request. Raise `ReadError` if the contents have changed."""

    def open(self) -> Handle:
        return _RangeHandle(self)

    def explain(self, cause: Exception) -> WeightlibError:
        """The error to raise when `fetch` has failed for good."""
        status = status_of(cause)
        if status in (404, 410, 412, 416) or isinstance(cause, FileNotFoundError):
            return self.changed()
        if status in (401, 403) or isinstance(cause, PermissionError):
            remedy = "Check that the credentials allow reading it and have not expired"
        elif status == 429:
            remedy = "The server is limiting requests: wait, or start fewer ranks at once"
        else:
            remedy = "Check the network and the server, and load again"
        tried = " after several attempts" if is_transient(cause) else ""
        return ReadError(f"reading {self.name} failed{tried}: {describe(cause, self._url)}. {remedy}")

    def changed(self) -> ReadError:
        return ReadError(
            f"{self.name} has changed since its header was read: it was replaced or removed. "
            "Load again when nothing is writing to it"
        )

    def check_reply(self, status: int, headers: Mapping[str, str], offset: int, count: int) -> None:
        """Check the status and the (lower-case or case-blind) headers of a reply, before its body is read."""
        if status not in (200, 206):
            raise BadResponse(f"HTTP {status}", status if status >= 400 else None, headers)
        if status == 200 and "content-range" not in headers:
            if (offset, count) != (0, self.size):
                raise RangeIgnored(
                    f"the server of {self.name} ignores Range requests, so a part of it cannot be read. "
                    "Copy the checkpoint to a local folder, or serve it with range support"
                )
            return
        match = _CONTENT_RANGE.fullmatch(headers.get("content-range", "").strip())
        if match and match[3] not in ("*", str(self.size)):
            raise self.changed()
        if not match or (int(match[1]), int(match[2])) != (offset, offset + count - 1):
            raise BadResponse(f"the server sent another range than {range_header(offset, count)}")


def range_header(offset: int, count: int) -> str:
    return f"bytes={offset}-{offset + count - 1}"


class Filler:
    """Copies the chunks of a reply into a buffer that they must fill exactly."""

    def __init__(self, buffer: memoryview) -> None:
        self.count = len(buffer)
        self._buffer: memoryview | None = buffer
        self._filled = 0
        self._lock = threading.Lock()

    def add(self, chunk: bytes) -> None:
        end = self._filled + len(chunk)
        if end > self.count:
            raise BadResponse(f"the server sent more than the {self.count:,} bytes that were asked for")
        with self._lock:
            if self._buffer is None:
                raise ReadError("the read was interrupted")
            self._buffer[self._filled : end] = chunk
        self._filled = end

    def restart(self) -> None:
        self._filled = 0

    def finish(self) -> None:
        if self._filled != self.count:
            raise BadResponse(f"the server sent {self._filled:,} of {self.count:,} bytes")

    def close(self) -> None:
        """A request outlives Ctrl-C, and its reply must not land in memory that has since been freed."""
        with self._lock:
            self._buffer = None


class _RangeHandle(Handle):
    def __init__(self, file: RangedFile) -> None:
        self._file = file

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not buffer.nbytes:
            return

        def attempt() -> None:
            filler.restart()
            self._file.fetch(offset, filler)
            filler.finish()

        try:
            with closing(Filler(buffer.cast("B"))) as filler:
                with_retries(attempt)
            return
        except WeightlibError:
            raise
        except Exception as cause:
            error = self._file.explain(cause)
        raise error  # Outside the handler, since the back end's own error may quote credentials.
