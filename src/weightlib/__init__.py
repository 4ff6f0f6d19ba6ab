"""Load each rank's share of a model's weights: right or refused."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightlib._api import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # The rest is imported on first use, so that `weightlib --help` does not wait for torch.
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"weightlib.{name}"):
        return importlib.import_module(f"weightlib.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module("weightlib._api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'weightlib' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__getattr__("__all__"))
