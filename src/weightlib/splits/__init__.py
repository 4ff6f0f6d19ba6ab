"""Split strategies: pure functions of sizes and rank that return indices. Nothing here imports torch."""

from weightlib.splits.dims import Dim, Even, Experts, Heads, Mesh, Vocab
from weightlib.splits.fused import Fused, Reordered
from weightlib.splits.placement import Part
from weightlib.splits.selection import Run, Selection

__all__ = [
    "Dim",
    "Even",
    "Experts",
    "Fused",
    "Heads",
    "Mesh",
    "Part",
    "Reordered",
    "Run",
    "Selection",
    "Vocab",
]
