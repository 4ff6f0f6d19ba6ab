"""Cooperative loading: the ranks of a process group read each byte once, and exchange the pieces."""

from weightlib.cluster.ranks import options_from_env, options_from_mesh
from weightlib.cluster.team import Team

__all__ = ["Team", "options_from_env", "options_from_mesh"]
