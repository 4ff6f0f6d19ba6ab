"""The leaves of the hierarchy: weights that are read as ordinary values."""

from collections.abc import Sequence
from typing import Any

import torch

from weightlib.errors import DeclarationError, QuantError
from weightlib.lazy.tensor import Lazy
from weightlib.weights.contents import Plain, is_ordinary_float
from weightlib.weights.declaration import CkptWeightInfo, Combine, Declaration
from weightlib.weights.mlx import mlx_refusal
from weightlib.weights.module import Leaf
from weightlib.weights.overrides import offers_split_function
from weightlib.weights.split_functions import KeywordSplit, SplitFunction, by_keyword, in_either_style
from weightlib.weights.stored import StoredModule

_SCALES = ("weight_scale", "weight_scale_inv", "scales")


class AtomicWeight(Declaration, Leaf):
    """One output, made from stored tensors whose rows are joined in order.

    Private: `read`, `pieces`, `applied_later`, `stored_as`, `has_callables`, `has_lora_functions`, `splitter`,
    `keeps`, `output_dtype`, `axes`, `stored_axes`.
    """

    @property
    def declaration(self) -> "AtomicWeight":
        return self

    @property
    def splitter(self) -> KeywordSplit | SplitFunction | None:
        if not offers_split_function(self):
            return super().splitter
        function = self._get_split_func()
        if function is not None and self.split is not None:
            raise DeclarationError(f"{self.name} has both a split and a _get_split_func: keep one")
        return function and in_either_style(function, f"what _get_split_func returns for {self.name}")

    def _get_split_func(self) -> SplitFunction | None:
        """A subclass may return a split function of either style here, in place of `split_func`."""
        return self.split_func

    def read(self, stored: StoredModule) -> Plain:
        values = stored.require("weight")
        self._refuse_packed(stored, values.dtype)
        return Plain(stored.oriented(values), values.dtype)

    def pieces(self, stored: StoredModule) -> list[Lazy]:
        pieces = stored.pieces()
        self._refuse_packed(stored, pieces[0].dtype)
        return pieces

    def _refuse_packed(self, stored: StoredModule, dtype: torch.dtype) -> None:
        if not is_ordinary_float(dtype) and dtype != self.data_type and self._would_misread(stored, dtype):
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
        is_table = self.keep_dtype and dtype in (torch.bool, torch.int32, torch.int64)
        return (bool(self.split) and not is_table) or dtype.is_floating_point or looks_packed


class MMAtomicWeight(AtomicWeight):
    """An `AtomicWeight` whose `split_func` is called by keyword, as in rtp-llm, with those of these that it takes:

    `t`, `tp`, `tp_rank`, `ep`, `ep_rank`, `dp`, `dp_rank`, `ffn_tp_size`, `ffn_tp_rank`, `hidden_size`, `head_num`,
    `head_num_kv`, `size_per_head` and `bits`.
    """

    def __init__(
        self,
        name: str,
        weights: Sequence[CkptWeightInfo],
        process_fun: Combine | None = None,
        data_type: torch.dtype | None = None,
        split_func: SplitFunction | None = None,
        **more: Any,
    ) -> None:
        super().__init__(name, weights, process_fun, data_type, split_func=split_func, **more)

    def _as_splitter(self, function: SplitFunction) -> KeywordSplit:
        return by_keyword(function, f"the split_func of {self.name}")


class AsStored(AtomicWeight):
    """A tensor that no family declares, passed through under its own name."""

    def _would_misread(self, stored: StoredModule, dtype: torch.dtype) -> bool:
        options = stored.options
        changes_values = options.dtype or options.dequantize or options.quantize or options.lora is not None
        return bool(changes_values) and super()._would_misread(stored, dtype)
