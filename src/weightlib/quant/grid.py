"""Which weights share a scale."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from weightlib.lazy.geometry import IN, OUT, Along, Geometry


class Grid(NamedTuple):
    """One scale for each block of `rows` x `columns` weights. `None` is the whole axis; last blocks may be partial."""

    rows: int | None = None
    columns: int | None = None

    @property
    def geometry(self) -> Geometry:
        """That of scales stored in [out, in] order."""
        if self.rows is None and self.columns is None:
            return ()
        return (Along(OUT, self.rows) if self.rows else 1, Along(IN, self.columns) if self.columns else 1)

    def scale(self, values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        """`(values - zeros) * scales`, in place in the float32 `values`."""
        if zeros is not None:
            for blocks, offsets in paired(self, values, zeros.float()):
                blocks.sub_(offsets)
        for blocks, factors in paired(self, values, scales.float()):
            blocks.mul_(factors)
        return values


def paired(grid: Grid, values: torch.Tensor, cells: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views that cover `values`, each with the `cells` that broadcast over it."""
    if grid.rows and grid.rows > 1:
        cells = cells.repeat_interleave(min(grid.rows, len(values)), 0)[: len(values)]
    if grid.columns is None:
        yield values, cells
        return
    whole, rest = divmod(values.shape[IN], grid.columns)
    if whole:
        yield values[:, : whole * grid.columns].unflatten(1, (whole, -1)), cells[:, :whole, None]
    if rest:
        yield values[:, -rest:], cells[:, whole:]
