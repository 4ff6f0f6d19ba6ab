"""The work around loading. Each function is also a `weightlib` subcommand."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightlib.tools.inspection import Inspection, TensorRow, inspect
    from weightlib.tools.publishing import Published, publish
    from weightlib.tools.sharding import Sharded, shard
    from weightlib.tools.synthesis import Synthesized, synth
    from weightlib.tools.verification import Verified, verify

__all__ = [
    "Inspection",
    "Published",
    "Sharded",
    "Synthesized",
    "TensorRow",
    "Verified",
    "inspect",
    "publish",
    "shard",
    "synth",
    "verify",
]

_MODULES = {
    **dict.fromkeys(("inspect", "Inspection", "TensorRow"), "inspection"),
    **dict.fromkeys(("publish", "Published"), "publishing"),
    **dict.fromkeys(("shard", "Sharded"), "sharding"),
    **dict.fromkeys(("synth", "Synthesized"), "synthesis"),
    **dict.fromkeys(("verify", "Verified"), "verification"),
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line can read its settings without torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
