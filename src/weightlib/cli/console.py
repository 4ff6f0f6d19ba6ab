"""Standard output and error, which may be full, closed or in a narrow encoding."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import TextIO

from weightlib.errors import WriteError


def show(lines: Iterable[str]) -> None:
    """Write to standard output. A reader that has gone, as after `| head`, is no failure."""
    try:
        _write(sys.stdout, "".join(f"{line}\n" for line in lines))
    except BrokenPipeError:
        pass
    except OSError as error:
        raise WriteError(f"cannot write to standard output: {error.strerror}. Send it somewhere else") from None


def tell(message: str | None = None) -> None:
    """Write to standard error, or only flush it, if that is possible. The exit code speaks in any case."""
    with contextlib.suppress(OSError):
        _write(sys.stderr, f"weightlib: {message}\n" if message else "")


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        # One write, so that the reports of several ranks do not interleave.
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Python would otherwise fail again when it flushes on exit, and change the exit code.
        with open(os.devnull, "wb") as nowhere, contextlib.suppress(OSError):
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
