"""Load each rank's share of a model's weights: right or refused."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from weightlib.collector import collector_paused

__version__ = "0.2.0"

# Where torch is not imported yet, the rest waits for its first use, so that `weightlib --help` is quick.
if TYPE_CHECKING or "torch" in sys.modules:
    with collector_paused():
        from weightlib._api import *  # noqa: F403
        from weightlib.registry import load_built_ins as _load_built_ins

        # Now rather than in the first load, and last, since they import the public names as any plugin does.
        _load_built_ins()

if TYPE_CHECKING:
    from weightlib.sync.connecting import connect as connect
    from weightlib.sync.receiver import Receiver as Receiver
    from weightlib.sync.sender import Sender as Sender

#: Each with its module. Most programs never sync, so these always wait for their first use.
_SYNC = {"connect": "connecting", "Receiver": "receiver", "Sender": "sender"}


def __getattr__(name: str) -> Any:
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"weightlib.{name}"):
        return importlib.import_module(f"weightlib.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module("weightlib._api")
        if name == "__all__":
            return sorted([*api.__all__, *_SYNC])
        if name in _SYNC:
            return getattr(importlib.import_module(f"weightlib.sync.{_SYNC[name]}"), name)
        if name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'weightlib' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__getattr__("__all__"))
