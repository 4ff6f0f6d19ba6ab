"""Finds families, formats, adapters and sources. Importing a module registers what it defines."""

import importlib
import pkgutil
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from weightlib.errors import DeclarationError

GROUP = "weightlib.plugins"
# Listed here rather than in the package's metadata, so that an uninstalled source tree works too.
_BUILT_IN = [EntryPoint(name, f"weightlib.{name}", GROUP) for name in ("models", "quant", "lora")]


@cache
def load_plugins() -> None:
    """Import the built-in plugins and every installed one, once."""
    for entry in (*_BUILT_IN, *entry_points(group=GROUP)):
        try:
            entry.load()
        except Exception as error:
            raise DeclarationError(
                f"the plugin {entry.name!r} ({entry.value}) failed to import: {error!r}. Fix or uninstall it"
            ) from error


def import_submodules(package: str) -> None:
    """Import every module in `package`, so that adding a file there touches no other file."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
