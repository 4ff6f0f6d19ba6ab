"""Reading a local file through its descriptor."""

import os
import threading

from weightlib.errors import ReadError
from weightlib.lazy.storage import Handle

# Linux reads at most 2 GiB less a page in one call, and macOS refuses more than 2 GiB.
_MAX_READ_BYTES = 1 << 30


class LocalHandle(Handle):
    """Positional reads from the descriptor `fd`, which it owns."""

    def __init__(self, fd: int, path: str) -> None:
        self.fd = fd
        self.path = path
        self._position_lock = threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not buffer.nbytes:
            return
        buffer = buffer.cast("B")
        done = 0
        while done < len(buffer):
            try:
                count = self._read_some(offset + done, buffer[done : done + _MAX_READ_BYTES])
            except InterruptedError:
                continue
            except OSError as cause:
                raise ReadError(
                    f"reading {self.path} failed at byte {offset + done:,}: {cause.strerror}. "
                    "Check the disk or mount, and load again"
                ) from cause
            if not count:
                raise ReadError(
                    f"{self.path} ends before byte {offset + done:,}: it was truncated during the load. "
                    "Load again when nothing is writing to it"
                )
            done += count

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fd, [buffer], offset)
        with self._position_lock, open(self.fd, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
