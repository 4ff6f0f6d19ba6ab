"""Cooperative loading: the ranks of a process group read each byte once, and exchange the pieces."""

from weightlib.cluster.team import Team

__all__ = ["Team"]
