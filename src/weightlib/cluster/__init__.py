"""Cooperative loading: the ranks of a process group read each byte once, and exchange the pieces."""

from weightlib.cluster.cooperative_group import CooperativeGroup

__all__ = ["CooperativeGroup"]
