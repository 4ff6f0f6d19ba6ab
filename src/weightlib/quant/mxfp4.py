"""MXFP4: blocks of 32 four-bit floats, each block with a power of two."""

from collections.abc import Mapping
from typing import Any

import torch

from weightlib.lazy import Shape
from weightlib.quant import IN, OUT, Along, Component, QuantFormat, QuantWeight, StoredModule
from weightlib.quant.codes import EXPONENTS, widen_fp4, widen_scales
from weightlib.quant.common import Parts
from weightlib.quant.scaled import ANY_SCALE, FP4_PAIRS, MX_GRID, fp4_matrix, scaled_format

_PARAMS = {"bits": 4, "group_size": 32}


class Mxfp4(QuantWeight):
    """gpt-oss's layout, which gives the blocks an axis of their own."""

    methods = ("mxfp4",)
    packed_names = ("blocks",)

    def format(self, stored: StoredModule) -> QuantFormat | None:
        is_packed = stored.has("blocks") or stored.has("scales")
        return self.restore("mxfp4", dict(_PARAMS)) if is_packed else None

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        if "scale_name" in params:
            return row_major_mxfp4(params["scale_name"])
        # Blocks are [out, in] although the same experts, as floats, are stored [in, out].
        components = [
            Component("blocks", (Along(OUT), Along(IN, 32), 16), [torch.uint8]),
            Component("scales", MX_GRID.geometry, EXPONENTS),
        ]
        return QuantFormat(name, params, components, _decode, any_device=True)


def row_major_mxfp4(scale_name: str) -> QuantFormat:
    """A `weight` of [out, in / 2] bytes, as the experts of an FP8 checkpoint may be."""
    params, scale = _PARAMS | {"scale_name": scale_name}, Component(scale_name, MX_GRID.geometry, ANY_SCALE)
    return scaled_format("mxfp4", params, MX_GRID, fp4_matrix(FP4_PAIRS), scale, keeps_axis_order=False)


def _decode(parts: Parts, shape: Shape) -> torch.Tensor:
    return MX_GRID.scale(widen_fp4(parts["blocks"], shape[IN]), widen_scales(parts["scales"]))
