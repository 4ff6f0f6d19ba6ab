"""Where each of a transformers model's tensors lies in the stored ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from weightlib.conversions.tables import ConversionTables
from weightlib.errors import CheckpointError
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Lazy, Patch, Shape, in_memory
from weightlib.splits import Run


class Extent(NamedTuple):
    """Along one axis of a model's tensor: the indices from `start` on are `run` of the stored tensor's `axis`."""

    start: int
    run: Run
    #: `None` where stored tensors are stacked along it.
    axis: int | None


class StoredBlock(NamedTuple):
    """A block of a model's tensor that comes from one stored tensor."""

    stored: str
    extents: tuple[Extent, ...]


class Origins:
    """The tables, followed backwards. Their own reversal is not used, since it loses names."""

    def __init__(self, model: Any, stored_shapes: Mapping[str, Shape]) -> None:
        self.model, self.stored_shapes = model, stored_shapes
        #: Of the model's tensors.
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        tables = ConversionTables(model, self.shapes, stored_shapes)
        converted = {name for conversion in tables.conversions for name in conversion.sources}
        #: The stored name of each tensor that is loaded as it is.
        self.unchanged = {
            place: name
            for name, renamed in tables.renamed.items()
            if name not in converted and (place := tables.place(renamed))
        }
        self._values: dict[str, Lazy] = {}
        self._failures: dict[str, CheckpointError] = {}
        for conversion in tables.conversions:
            try:
                self._values |= conversion.apply({name: self._stand_in(name) for name in conversion.sources})
            except CheckpointError as error:
                self._failures[conversion.target] = error  # It matters only if that tensor is asked for.

    def __contains__(self, name: str) -> bool:
        return name in self.unchanged or name in self._values or name in self._failures

    def blocks(self, name: str) -> list[StoredBlock]:
        """They make up all of the tensor, and do not overlap."""
        if name in self._failures:
            raise self._failures[name]
        value = self._values[name] if name in self._values else self._stand_in(self.unchanged[name])
        if value.shape != self.shapes[name]:
            raise CheckpointError(
                f"transformers' {name} has shape {list(self.shapes[name])}, but the stored tensors make one of "
                f"{list(value.shape)}: check that the files are complete and belong to this config"
            )
        return [self._block(name, patch) for patch in value.patches]

    def _block(self, name: str, patch: Patch) -> StoredBlock:
        source, runs, axes, corner = patch
        if not isinstance(source, StoredTensor) or source.shape != self.stored_shapes[source.name]:
            raise CheckpointError(
                f"transformers reshapes stored tensors into {name}, which cannot be followed back: "
                "merge the adapter with PEFT"
            )
        rank = len(source.shape)
        extents = (Extent(at, runs[n], n if n < rank else None) for n, at in zip(axes, corner, strict=True))
        return StoredBlock(source.name, tuple(extents))

    def _stand_in(self, name: str) -> Lazy:
        return Lazy.stored(in_memory(torch.empty(self.stored_shapes[name], device="meta"), name))
