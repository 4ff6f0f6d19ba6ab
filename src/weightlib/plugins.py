"""Finds families, formats, adapters and sources. Importing a module registers what it defines."""

import importlib
import pkgutil
from functools import cache
from importlib.metadata import EntryPoint, distributions, entry_points

from weightlib.errors import DeclarationError

GROUP = "weightlib.plugins"
_BUILT_IN_PACKAGES = ("weightlib.models", "weightlib.quant", "weightlib.lora")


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


def _load(entry: EntryPoint) -> None:
    try:
        entry.load()
    except Exception as error:
        raise DeclarationError(
            f"the plugin {entry.name!r} ({entry.value}) failed to import: {error!r}. Fix or uninstall it"
        ) from error
