"""Recognizes what failed downloads leave in place of a file, and files that are too costly to parse."""

from collections.abc import Iterator
from contextlib import contextmanager

from weightlib.errors import CheckpointError, WeightlibError

_FETCH_AGAIN = "Download it again"


@contextmanager
def within_memory(name: str, error: type[WeightlibError] = CheckpointError) -> Iterator[None]:
    """A file within the limits may still be too much for a process under a memory cap."""
    try:
        yield
    except MemoryError:
        raise error(
            f"{name} takes more memory to parse than this process may use. Check the file, or raise the cap"
        ) from None


def describe_impostor(start: bytes) -> str | None:
    """What a file that begins with `start` really is, with the remedy, to follow its name in a message."""
    text = start[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return f"is empty (0 bytes). {_FETCH_AGAIN}"
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository"
    if text.startswith(b"/annex/objects/"):
        return "is a git-annex pointer, not the file itself. Run `git annex get` in its repository"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<!--", b"<?xml", b"<error")):
        kind = "XML" if text.startswith((b"<?xml", b"<error")) else "HTML"
        return f"is an {kind} page, such as a login or error page. {_FETCH_AGAIN} from the raw file's URL"
    if len(start) >= 8 and not any(start[:256]):
        return f"begins with zeros, as an unfinished download does. {_FETCH_AGAIN}"
    return None
