"""FP8 weights with one scale for the tensor, for each channel, or for each block; and FP4 experts among them."""

from collections.abc import Mapping
from functools import cached_property
from math import prod
from typing import Any, Literal

from pydantic import ConfigDict, FiniteFloat

from weightlib.quant import Component, Grid, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.codes import FP8
from weightlib.quant.common import Size, Unused, is_packed, scalars
from weightlib.quant.modelopt import ModelOptSettings, modelopt_format
from weightlib.quant.mxfp4 import row_major_mxfp4
from weightlib.quant.scaled import ANY_SCALE, FP4_PAIRS, MX_GRID, matrix, scale_name, scaled_format

_INPUT_SCALES = ("activation_scale", "input_scale", "qscale_act")


class Fp8Settings(Settings):
    model_config = ConfigDict(extra="allow")

    quant_method: str = "fp8"
    #: ModelOpt's, where it has made the experts NVFP4.
    quant_algo: Any = None
    weight_block_size: tuple[Size, Size] | None = None
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    scale_fmt: Literal["float", "ue8m0"] | None = None
    #: FBGEMM's limit on the activations that set a dynamic scale.
    activation_scale_ub: FiniteFloat | None = None
    #: GPTQModel writes these, and its `weight_scale_inv` divides where everyone else's multiplies.
    weight_scale_semantics: Unused = None
    weight_scale_method: Unused = None

    @cached_property
    def for_modelopt(self) -> ModelOptSettings:
        stated = self.model_dump(exclude_unset=True)
        return ModelOptSettings.parse(stated, f"the {self.quant_method.lower()} quantization_config")


class Fp8(QuantWeight):
    methods = ("fp8", "fbgemm_fp8", "mxfp8")
    schema = Fp8Settings

    def format(self, stored: StoredModule) -> QuantFormat | None:
        # A `scale` alone is no sign, since norms and routers have one too.
        if not is_packed(stored, "weight_scale", "weight_scale_inv", "qscale_weight"):
            return None
        weight = stored.header()
        if weight and weight.dtype in FP4_PAIRS:
            if self.settings.quant_algo and (stored.has("weight_scale_2") or stored.has("input_scale")):
                return modelopt_format(stored, self.settings.for_modelopt)
            return row_major_mxfp4(scale_name(stored, "scale"))
        is_mx = self.settings.quant_method.lower() == "mxfp8"
        block = self.settings.weight_block_size or (MX_GRID if is_mx else None)
        activations = self.settings.activation_scheme
        scale = scale_name(stored, "weight_scale_inv" if block else "weight_scale")
        params = {
            "strategy": "block" if block else "tensor" if _is_scalar(stored, scale) else "channel",
            "weight_block_size": block and list(block[::-1] if stored.info.transposed else block),
            "activation_scheme": activations,
            "scale_fmt": self.settings.scale_fmt or ("ue8m0" if is_mx else "float"),
            "scale_name": scale,
            **self.settings.model_dump(include={"activation_scale_ub"}, exclude_none=True),
        }
        input_scale = next(filter(stored.has, _INPUT_SCALES), "input_scale")
        return _format(params, scalars(stored, [input_scale] if activations == "static" else [], [input_scale]))

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        return _format(params, [])


def _format(params: Mapping[str, Any], inputs: list[Component]) -> QuantFormat:
    block = params["weight_block_size"]
    grid = Grid(*block) if block else Grid(1) if params["strategy"] == "channel" else Grid()
    scale = Component(params["scale_name"], grid.geometry, ANY_SCALE)
    return scaled_format("fp8", params, grid, matrix(FP8), scale, inputs=inputs)


def _is_scalar(stored: StoredModule, name: str) -> bool:
    header = stored.header(name)
    stacked = stored.is_stack and stored.experts is None
    return header is None or prod(header.shape[stacked:]) == 1
