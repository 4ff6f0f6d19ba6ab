"""Finds families, formats, adapters and sources. Importing a module registers what it defines."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from weightlib.errors import DeclarationError

GROUP = "weightlib.plugins"
_BUILT_IN_PACKAGES = ("weightlib.models", "weightlib.quant", "weightlib.lora")


@cache
def load_plugins() -> None:
    """Import the built-in plugins and every installed one, once."""
    for entry in (*_built_in(), *entry_points(group=GROUP)):
        try:
            entry.load()
        except Exception as error:
            raise DeclarationError(
                f"the plugin {entry.name!r} ({entry.value}) failed to import: {error!r}. Fix or uninstall it"
            ) from error


def _built_in() -> Iterator[EntryPoint]:
    """Found by listing folders, so that adding a family or a format touches no other file."""
    for package in _BUILT_IN_PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            yield EntryPoint(module.name, f"{package}.{module.name}", GROUP)
