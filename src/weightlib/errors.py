"""The errors that input can cause, and a way to report many of them at once."""

import difflib
import errno
import inspect
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_LISTED_PROBLEMS = 40
#: A config may claim millions of tensors, so the search for problems stops here.
MOST_PROBLEMS = 2000
_HINT_CANDIDATES = 2000
NO_THREAD = "cannot start a thread. Raise the limit on processes (`ulimit -u`, pids.max) or on memory"
#: What torch's allocators, C++, oneDNN and the dynamic loader say, in errors of no class of their own.
_OUT_OF_MEMORY = (
    *("can't allocate", "out of memory", "bad_alloc"),
    *("could not create a primitive", "failed to map segment"),
)


class WeightlibError(Exception):
    """The root of every error that input can cause. `problems` has one message per fault."""

    problems: tuple[str, ...]

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return printable(self.problems[0])
        count = len(self.problems)
        lines = [f"At least {count} problems:" if count >= MOST_PROBLEMS else f"{count} problems:"]
        lines += [f"  - {printable(problem)}" for problem in self.problems[:_LISTED_PROBLEMS]]
        if count > _LISTED_PROBLEMS:
            lines.append(f"  ... and {count - _LISTED_PROBLEMS} more (see the error's .problems)")
        return "\n".join(lines)


class ConfigError(WeightlibError, ValueError):
    """An option, or a value in a model's config, is invalid."""


class CheckpointError(WeightlibError):
    """A checkpoint's files or tensors are missing, damaged, ambiguous or not what its config says."""


class DeclarationError(WeightlibError):
    """A family, weight or variant is unknown, declared wrongly or claimed twice."""


class SplitError(WeightlibError):
    """The model cannot be sharded as asked."""


class QuantError(WeightlibError):
    """Quantized data is unknown or incomplete, or cannot be fused exactly."""


class AdapterError(WeightlibError):
    """An adapter does not fit the model, or asks for arithmetic that is not implemented."""


class DeviceError(WeightlibError):
    """The target device is unavailable, or the process is out of memory or threads."""


class ReadError(WeightlibError):
    """Reading failed, or the data turned out to be unusable."""


class WriteError(WeightlibError):
    """Writing or uploading failed."""


class StaleWeightsError(ReadError):
    """Writing into live tensors failed midway. Those in `stale` must not be used until a load into them succeeds."""

    stale: tuple[str, ...]

    def __init__(self, *problems: str, stale: Iterable[str] = ()) -> None:
        super().__init__(*problems)
        self.stale = tuple(stale)

    def __str__(self) -> str:
        return f"{super().__str__()}\n{stale_note(self.stale)}" if self.stale else super().__str__()


class UnknownNameError(WeightlibError, KeyError):
    """A plan or a result has no tensor or module of this name."""


class Problems:
    """Collects errors, so that the user sees them all in one run."""

    def __init__(self) -> None:
        self._kinds: dict[str, type[WeightlibError]] = {}

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def add(self, error: WeightlibError) -> None:
        for problem in error.problems:
            self._kinds.setdefault(problem, type(error))
        if len(self._kinds) >= MOST_PROBLEMS:
            self.raise_any()

    def collect(self) -> "Problems":
        """Record a `WeightlibError` raised in the `with` block, and carry on after it."""
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, WeightlibError):
            self.add(error)
            return True
        return False

    def raise_any(self) -> None:
        """Raise everything recorded as one error, of the first problem's class."""
        if self._kinds:
            raise next(iter(self._kinds.values()))(*self._kinds)


@contextmanager
def at_resource_limits() -> Iterator[None]:
    """Name the limit that the process has reached, whichever library was first to notice. Also a decorator."""
    try:
        yield
    except RecursionError as error:
        raise DeviceError("Python's recursion limit was reached. Raise it with sys.setrecursionlimit") from error
    except (MemoryError, OSError, RuntimeError, ImportError) as error:
        code, text = getattr(error, "errno", None), str(error).partition("\n")[0]
        if isinstance(error, MemoryError) or code == errno.ENOMEM or any(words in text for words in _OUT_OF_MEMORY):
            raise DeviceError(
                f"out of memory ({text[:200] or type(error).__name__}). "
                "Raise the limit on memory, or use more ranks or a smaller dtype"
            ) from error
        if code in (errno.EMFILE, errno.ENFILE):
            raise ReadError("too many files are open. Raise the limit (`ulimit -n`)") from error
        if text == "can't start new thread":
            raise DeviceError(NO_THREAD) from error
        raise


@contextmanager
def running(function: str, weight: str) -> Iterator[None]:
    """Around a call of a user's own function. Its exception keeps its type, and gets a note that names the weight."""
    try:
        yield
    except Exception as error:
        error.add_note(printable(f"Raised by the {function} of {weight}"))
        raise


def stale_note(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED_PROBLEMS} more" if len(names) > _LISTED_PROBLEMS else ""
    listed = printable(", ".join(names[:_LISTED_PROBLEMS]))
    return f"These tensors are now stale, until a load into them succeeds: {listed}{more}"


def public_kind(error: WeightlibError) -> str:
    """The name of the error's nearest class in this module."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == __name__)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn(message: str) -> None:
    """Issue a `UserWarning`, escaped as errors are, from the line that called the library."""
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("weightlib", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), stacklevel=level)  # noqa: TID251


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A hint to append to a message, or nothing when no candidate is close."""
    near = [c for c in candidates if abs(len(c) - len(word)) <= max(4, len(word) // 2) and len(c) < 512]
    matches = difflib.get_close_matches(word, near[:_HINT_CANDIDATES], n=1, cutoff=0.75)
    return f" (did you mean {matches[0]!r}?)" if matches else ""
