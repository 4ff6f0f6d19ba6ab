"""The leaves of the hierarchy: weights that are read as ordinary values."""

import torch

from weightlib.errors import QuantError
from weightlib.lazy.tensor import Lazy
from weightlib.weights.contents import Plain, is_ordinary_float
from weightlib.weights.declaration import Declaration
from weightlib.weights.mlx import mlx_refusal
from weightlib.weights.module import Leaf
from weightlib.weights.stored import StoredModule

_SCALES = ("weight_scale", "weight_scale_inv", "scales")


class AtomicWeight(Declaration, Leaf):
    """One output, made from stored tensors whose rows are joined in order.

    Private: `read`, `pieces`, `stored_as`, `has_callables`, `axes`, `stored_axes`.
    """

    @property
    def declaration(self) -> "AtomicWeight":
        return self

    def read(self, stored: StoredModule) -> Plain:
        values = stored.require("weight")
        self._refuse_packed(stored, values.dtype)
        return Plain(stored.oriented(values), values.dtype)

    def pieces(self, stored: StoredModule) -> list[Lazy]:
        pieces = stored.pieces()
        self._refuse_packed(stored, pieces[0].dtype)
        return pieces

    def _refuse_packed(self, stored: StoredModule, dtype: torch.dtype) -> None:
        if not is_ordinary_float(dtype) and self._would_misread(stored, dtype):
            if dtype == torch.uint32 and stored.has("scales"):
                raise mlx_refusal(stored.names.checkpoint.name)
            raise QuantError(
                f"{stored.label()} is stored as {dtype}, which no known quantization format claims here, "
                "and a bare cast would give wrong weights. Add the model's quantization_config to its config.json, "
                "or pass a QuantConfig to WeightModule.create; family='none' loads the tensors as stored"
            )

    def _would_misread(self, stored: StoredModule, dtype: torch.dtype) -> bool:
        """Integer buffers pass; what looks like a quantized weight does not."""
        last = stored.template.rpartition(".")[2]
        looks_packed = "weight" in last or last.endswith(("_blocks", "_qdata")) or any(map(stored.has, _SCALES))
        return bool(self.split) or dtype.is_floating_point or looks_packed


class AsStored(AtomicWeight):
    """A tensor that no family declares, passed through under its own name."""

    def _would_misread(self, stored: StoredModule, dtype: torch.dtype) -> bool:
        options = stored.options
        changes_values = options.dtype or options.dequantize or options.quantize or options.lora is not None
        return bool(changes_values) and super()._would_misread(stored, dtype)
