"""gpt-oss MXFP4: blocks of 32 four-bit floats, each block with a power of two."""

from collections.abc import Mapping
from typing import Any

import torch

from weightlib.lazy.tensor import Shape
from weightlib.quant import IN, OUT, Along, Component, Grid, QuantFormat, QuantWeight, StoredModule
from weightlib.quant.codes import EXPONENTS, widen_fp4, widen_scales
from weightlib.quant.common import Parts

_GRID = Grid(1, 32)


def _decode(parts: Parts, shape: Shape) -> torch.Tensor:
    return _GRID.scale(widen_fp4(parts["blocks"], shape[IN]), widen_scales(parts["scales"]))


class Mxfp4(QuantWeight):
    methods = ("mxfp4",)
    packed_names = ("blocks",)

    def format(self, stored: StoredModule) -> QuantFormat | None:
        is_packed = stored.has("blocks") or stored.has("scales")
        return self.restore("mxfp4", {"bits": 4, "group_size": 32}) if is_packed else None

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        # Blocks are [out, in] although the same experts, as floats, are stored [in, out].
        components = [
            Component("blocks", (Along(OUT), Along(IN, 32), 16), [torch.uint8]),
            Component("scales", _GRID.geometry, EXPONENTS),
        ]
        return QuantFormat(name, params, components, _decode, any_device=True)
