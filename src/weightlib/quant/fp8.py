"""FP8 weights with one scale for the tensor, for each channel, or for each block."""

from collections.abc import Mapping
from math import prod
from typing import Any, Literal

import torch
from pydantic import FiniteFloat

from weightlib.lazy.tensor import Shape
from weightlib.quant import IN, OUT, Along, Component, Grid, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.codes import EXPONENTS, FP8, widen, widen_scales
from weightlib.quant.common import Parts, Size, Unused, is_packed, scalars
from weightlib.weights.contents import FLOATS


class Fp8Settings(Settings):
    weight_block_size: tuple[Size, Size] | None = None
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    scale_fmt: Literal["float", "ue8m0"] | None = None
    expert_dtype: Literal["fp8"] | None = None
    #: FBGEMM's limit on the activations that set a dynamic scale.
    activation_scale_ub: FiniteFloat | None = None
    #: GPTQModel writes these, and its `weight_scale_inv` divides where everyone else's multiplies.
    weight_scale_semantics: Unused = None
    weight_scale_method: Unused = None


class Fp8(QuantWeight):
    methods = ("fp8", "fbgemm_fp8")
    schema = Fp8Settings

    def format(self, stored: StoredModule) -> QuantFormat | None:
        block, activations = self.settings.weight_block_size, self.settings.activation_scheme
        # Both names hold a factor to multiply by.
        names = ("weight_scale_inv", "weight_scale") if block else ("weight_scale", "weight_scale_inv")
        if not is_packed(stored, *names):
            return None
        scale = next(filter(stored.has, names), names[0])
        params = {
            "strategy": "block" if block else "tensor" if _is_scalar(stored, scale) else "channel",
            "weight_block_size": block and list(block[::-1] if stored.info.transposed else block),
            "activation_scheme": activations,
            "scale_fmt": self.settings.scale_fmt or "float",
            "scale_name": scale,
            **self.settings.model_dump(include={"activation_scale_ub"}, exclude_none=True),
        }
        input_scale = "activation_scale" if stored.has("activation_scale") else "input_scale"
        return _format(params, scalars(stored, [input_scale] if activations == "static" else [], [input_scale]))

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        return _format(params, [])


def _format(params: Mapping[str, Any], inputs: list[Component]) -> QuantFormat:
    scale, block = params["scale_name"], params["weight_block_size"]
    grid = Grid(*block) if block else Grid(1) if params["strategy"] == "channel" else Grid()

    def decode(parts: Parts, shape: Shape) -> torch.Tensor:
        return grid.scale(widen(parts["weight"]), widen_scales(parts[scale]))

    components = [
        Component("weight", (Along(OUT), Along(IN)), FP8),
        Component(scale, grid.geometry, (*FLOATS, *EXPONENTS)),
    ]
    return QuantFormat("fp8", params, components + inputs, decode, keeps_axis_order=True, any_device=True)


def _is_scalar(stored: StoredModule, name: str) -> bool:
    header = stored.header(name)
    stacked = stored.is_stack and stored.experts is None
    return header is None or prod(header.shape[stacked:]) == 1
