"""The one registry of every kind of plugin. Defining a subclass registers it."""

import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import EntryPoint, distributions, entry_points
from typing import Any, NoReturn, TypeVar

from weightlib.errors import DeclarationError, WeightlibError

GROUP = "weightlib.plugins"
_BUILT_IN_PACKAGES = ("weightlib.models", "weightlib.quant", "weightlib.adapter_kinds")
#: The rest of its package needs an extra, and is imported when a file calls for it.
_BUILT_IN_MODULES = ("weightlib.gguf.gguf_container",)

Class = TypeVar("Class", bound=type)

#: By module and qualified name, so that running a class statement again replaces the older class.
_classes: dict[tuple[str, str], type] = {}
#: The answers of `registered`, until the next class is defined.
_below: dict[type, tuple[Any, ...]] = {}


class Registered:
    """Keeps every subclass for the life of the process, wherever it was defined."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _classes[cls.__module__, cls.__qualname__] = cls
        _below.clear()


def registered(root: Class) -> tuple[Class, ...]:
    """Every class below `root`, those of installed plugins included."""
    load_plugins()
    found = _below.get(root)
    if found is None:
        found = _below[root] = tuple(c for c in list(_classes.values()) if c is not root and issubclass(c, root))
    return found


def most_specific(matches: Sequence[Class], subject: str) -> Class:
    """The match that is a subclass of all the others."""
    if len(matches) == 1:
        return matches[0]
    finalists = [m for m in matches if not any(other is not m and issubclass(other, m) for other in matches)]
    if len(finalists) > 1:
        names = " and ".join(f"{found.__module__}.{found.__qualname__}" for found in finalists)
        raise DeclarationError(f"{names} both claim {subject}: narrow one, or make it a subclass of the other")
    return finalists[0]


def claimants(classes: Iterable[Class], question: str, *arguments: object) -> list[Class]:
    """Those of `classes` whose method of this name says yes. Every load asks them all, so a fault names its class."""
    found = []
    for kind in classes:
        try:
            if getattr(kind, question)(*arguments):
                found.append(kind)
        except Exception as error:
            blame(kind, question, error)
    return found


def blame(kind: type, question: str, error: Exception) -> NoReturn:
    """Raise what a class's method raised, under the class's name: the load that asked may have no use for it."""
    if isinstance(error, WeightlibError) and not _is_own(kind):
        origin = f"the plugin {kind.__module__}.{kind.__qualname__}"
        raise type(error)(*(f"{problem} (from {question} in {origin})" for problem in error.problems)) from error
    with blaming(kind, f"in {question}"):
        raise error


def _is_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "weightlib"


@contextmanager
def blaming(kind: type, doing: str, error: type[WeightlibError] = DeclarationError) -> Iterator[None]:
    """Name the plugin whose code raises in the block."""
    try:
        yield
    except (WeightlibError, MemoryError, RecursionError):
        raise
    except Exception as cause:
        if _is_own(kind):
            raise
        raise error(
            f"the plugin {kind.__module__}.{kind.__qualname__} failed {doing}: {cause!r:.300}. Fix or uninstall it"
        ) from cause


@cache
def load_plugins() -> None:
    """Import the built-in plugins and every installed one, once."""
    load_built_ins()
    # Parsing every package's entry points takes longer than seeing that none has ours.
    if any(GROUP in (package.read_text("entry_points.txt") or "") for package in distributions()):
        for entry in entry_points(group=GROUP):
            _load(entry)


@cache
def load_built_ins() -> None:
    """They are found by listing folders, so that adding a family or a format touches no other file."""
    for package in _BUILT_IN_PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            _load(EntryPoint(module.name, f"{package}.{module.name}", GROUP))
    for name in _BUILT_IN_MODULES:
        _load(EntryPoint(name, name, GROUP))


def _load(entry: EntryPoint) -> None:
    try:
        entry.load()
    except Exception as error:
        raise DeclarationError(
            f"the plugin {entry.name!r} ({entry.value}) failed to import: {error!r}. Fix or uninstall it"
        ) from error
