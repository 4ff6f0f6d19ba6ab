"""The work around loading. Each function is also a `weightlib` subcommand."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightlib.tools.inspection import inspect
    from weightlib.tools.publishing import publish
    from weightlib.tools.sharding import shard
    from weightlib.tools.synthesis import synth
    from weightlib.tools.verification import verify

__all__ = ["inspect", "publish", "shard", "synth", "verify"]

_MODULES = {
    "inspect": "inspection",
    "publish": "publishing",
    "shard": "sharding",
    "synth": "synthesis",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line can read its settings without torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
