"""Quantizes while loading, to the bits that compressed-tensors gives when it rounds to the nearest value."""

import re
from collections.abc import Sequence
from functools import cache
from math import gcd
from typing import Any

import torch

from weightlib import QuantError
from weightlib.quant import IN, OUT, Grid, QuantFormat, Quantizer, StoredModule
from weightlib.quant.grid import paired
from weightlib.quant.scheme import Scheme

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


@cache
def _scheme(name: str) -> Scheme:
    return Scheme.parse(_settings(name) or {}, "quantize")


def _format(scheme: Scheme) -> QuantFormat:
    return scheme.layout(in_int32=scheme.num_bits == 4)


class RoundToNearest(Quantizer):
    schemes = tuple(_SCHEMES)
    any_device = True

    @classmethod
    def claims(cls, scheme: str) -> bool:
        return _settings(scheme) is not None

    def format(self, scheme: str, stored: StoredModule, shape: tuple[int, ...]) -> QuantFormat:
        group_size = _scheme(scheme).group_size
        if group_size and shape[IN] % group_size:
            raise QuantError(
                f"{stored.label()} has {shape[IN]} columns, which do not divide into groups of "
                f"{group_size}: pass quantize='int4_group{gcd(shape[IN], 128)}'"
            )
        return _format(_scheme(scheme))

    @classmethod
    def encode(cls, scheme: str, values: torch.Tensor) -> dict[str, torch.Tensor]:
        codes, scales = _quantize(_scheme(scheme), values)
        return {"weight_packed" if codes.dtype == torch.int32 else "weight": codes, "weight_scale": scales}

    @classmethod
    def config(cls, scheme: str, plain: Sequence[str]) -> dict[str, Any]:
        """The config under which transformers and vLLM read it."""
        weights = _scheme(scheme)
        name = _format(weights).params["format"]
        group = {"targets": ["Linear"], "format": name, "weights": weights.model_dump(mode="json", exclude_none=True)}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": name,
            "config_groups": {"group_0": group},
            "ignore": list(plain),
        }


def _quantize(scheme: Scheme, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The arithmetic is in the weight's own dtype, as in compressed-tensors."""
    grid, is_float = scheme.grid, scheme.type == "float"
    low, high = (-448, 448) if is_float else (-(1 << scheme.num_bits - 1), (1 << scheme.num_bits - 1) - 1)
    peaks = _peaks(values, grid)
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
    return _pack_int4(codes) if scheme.num_bits == 4 else codes, scales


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
