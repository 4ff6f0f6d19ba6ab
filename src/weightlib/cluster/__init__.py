"""Cooperative loading: the ranks of a process group read each byte once, and exchange the pieces."""

from typing import Any

from weightlib import ranks
from weightlib.cluster.team import Team
from weightlib.options import LoadConfig
from weightlib.ranks import options_from_mesh

__all__ = ["Team", "options_from_env", "options_from_mesh"]


def options_from_env(**options: Any) -> dict[str, Any]:
    return ranks.options_from_env(options, LoadConfig(**{k: v for k, v in options.items() if k.endswith("_size")}))
