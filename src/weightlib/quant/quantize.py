"""Quantizes while loading, to the bits that compressed-tensors gives when it rounds to the nearest value."""

import re
from collections.abc import Iterable
from functools import partial
from math import gcd
from typing import Any

import torch

from weightlib.errors import QuantError, ReadError
from weightlib.lazy.flags import holds
from weightlib.lazy.geometry import cell_shape, elementwise
from weightlib.lazy.steps import Box, Operand, Result, Step
from weightlib.quant import IN, OUT, Grid, StoredModule
from weightlib.quant.grid import paired
from weightlib.quant.scheme import Scheme
from weightlib.weights.contents import Packed, Plain, is_ordinary_float
from weightlib.weights.module import Leaf
from weightlib.weights.quant import Quantizer, QuantizeTo

_SCHEMES: dict[str, dict[str, Any]] = {
    "fp8_tensor": {"type": "float", "strategy": "tensor"},
    "fp8_channel": {"type": "float", "strategy": "channel"},
    "fp8_block": {"type": "float", "strategy": "block", "block_structure": (128, 128)},
    "int8_channel": {"strategy": "channel"},
    "int4_group": {"num_bits": 4, "strategy": "group", "group_size": 128},
}
_SLAB_ELEMENTS, _DEVICE_SLAB_ELEMENTS = 1 << 20, 16 << 20


def _settings(name: str) -> dict[str, Any] | None:
    sized = re.fullmatch(r"int4_group([1-9][0-9]{0,5})", name)
    return _SCHEMES["int4_group"] | {"group_size": int(sized[1])} if sized else _SCHEMES.get(name)


def quantization_config(scheme: str, ignore: Iterable[str]) -> dict[str, Any]:
    """The config under which transformers and vLLM read a saved result. `ignore` names the plain linears."""
    weights = Scheme.parse(_settings(scheme) or {"strategy": scheme}, "quantize")
    name = weights.layout(in_int32=weights.num_bits == 4).params["format"]
    group = {"targets": ["Linear"], "format": name, "weights": weights.model_dump(mode="json", exclude_none=True)}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": name,
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


class RoundToNearest(Quantizer):
    schemes = tuple(_SCHEMES)

    @classmethod
    def support(cls, quant: Any, info: Leaf) -> bool:
        return isinstance(quant, QuantizeTo) and _settings(quant.scheme) is not None

    def __init__(self, info: Leaf, quant: QuantizeTo) -> None:
        super().__init__(info, quant)
        self.scheme = Scheme.parse(_settings(quant.scheme) or {}, "quantize")
        if self.declaration.has_callables:
            raise QuantError(
                f"{self.name} has a merge_fun, process_fun or split_func, so it cannot be quantized while loading: "
                "declare its `split` instead, or declare it with quantizable=False"
            )

    def read(self, stored: StoredModule) -> Plain | Packed:
        plain, scheme = self.info.read(stored), self.scheme
        is_matrix = len(plain.shape) == 2 + stored.is_stack
        if not (isinstance(plain, Plain) and is_matrix and is_ordinary_float(plain.dtype)):
            return plain
        if scheme.group_size and plain.shape[IN] % scheme.group_size:
            raise QuantError(
                f"{stored.label()} has {plain.shape[IN]} columns, which do not divide into groups of "
                f"{scheme.group_size}: pass quantize='int4_group{gcd(plain.shape[IN], 128)}'"
            )
        layout = scheme.layout(in_int32=scheme.num_bits == 4)
        weight, scale = layout.components[:2]
        step = Step(
            f"quantize {self.quant.scheme}",
            plain.shape[-2:],
            [Operand(plain.values.to(plain.dtype), elementwise(2))],
            [Result(weight.dtypes[0], weight.geometry), Result(plain.dtype, scale.geometry)],
            partial(_quantize, scheme, stored.label()),
            batch=plain.shape[:-2],
            any_device=True,
        )
        tensors = dict(zip((weight.name, scale.name), step.outputs(), strict=True))
        return Packed(layout, plain.shape, tensors, plain.checks, {} if scale.geometry else {scale.name: (1,)})


def _quantize(scheme: Scheme, name: str, _: Box, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The arithmetic is in the weight's own dtype, as in compressed-tensors."""
    grid, is_float = scheme.grid, scheme.type == "float"
    low, high = (-448, 448) if is_float else (-(1 << scheme.num_bits - 1), (1 << scheme.num_bits - 1) - 1)
    peaks = _peaks(values, grid)
    if not holds(peaks.isfinite().all()):
        raise ReadError(f"{name} holds NaN or infinity, so it cannot be quantized: repair the checkpoint")
    # CUDA would multiply by the reciprocal of a Python number, which rounds differently.
    scales = peaks / torch.full_like(peaks, (high - low) / 2)
    scales.masked_fill_(scales == 0, torch.finfo(scales.dtype).eps)

    # One scale for a whole matrix makes it one tile, so the temporaries are bounded here.
    slab_elements = _SLAB_ELEMENTS if values.is_cpu else _DEVICE_SLAB_ELEMENTS
    height = len(values) if grid.rows else max(slab_elements // values.shape[IN], 1)
    codes = torch.empty_like(values, dtype=torch.float8_e4m3fn if is_float else torch.int8)
    for slab, target in zip(values.split(height), codes.split(height), strict=True):
        scaled = slab.clone()
        for blocks, divisors in paired(grid, scaled, scales):
            blocks.div_(divisors)
        scaled.clamp_(low, high)
        target.copy_(scaled if is_float else scaled.round_())
    return _pack_int4(codes) if scheme.num_bits == 4 else codes, scales.view(cell_shape(grid.geometry, values.shape))


def _peaks(values: torch.Tensor, grid: Grid) -> torch.Tensor:
    """The largest magnitude in each block, as a matrix."""
    if grid.rows is None:
        return torch.maximum(values.amax(), -values.amin()).view(1, 1)
    rows, columns = grid.rows, grid.columns or values.shape[IN]
    spare = (0, -values.shape[IN] % columns, 0, -values.shape[OUT] % rows)
    sizes = torch.nn.functional.pad(values, spare).abs_() if any(spare) else values.abs()
    by_row = sizes.view(len(sizes), -1, columns).amax(2)
    return by_row.view(-1, rows, by_row.shape[IN]).amax(1)


def _pack_int4(codes: torch.Tensor) -> torch.Tensor:
    fields = torch.nn.functional.pad(codes.add_(8), (0, -codes.shape[IN] % 8)).view(torch.int16)
    return fields.bitwise_or_(fields >> 4).to(torch.uint8).view(torch.int32)
