"""NVIDIA ModelOpt: FP8 per tensor or per channel, and NVFP4."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from weightlib.checkpoint import Checkpoint
from weightlib.errors import QuantError
from weightlib.lazy.tensor import Shape
from weightlib.quant import IN, OUT, Along, Component, Grid, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.codes import widen, widen_fp4
from weightlib.quant.common import Parts, Size, Unused, by_name, is_packed, scalars

_Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]


class LayerSettings(Settings):
    quant_algo: _Algorithm
    group_size: Size | None = None


class ModelOptSettings(Settings):
    quant_algo: Literal[_Algorithm, "MIXED_PRECISION"] | None = None
    group_size: Size | None = None
    quantized_layers: dict[str, LayerSettings] | None = None
    pre_quant_scale: Unused = None

    def for_module(self, module: str) -> tuple[str | None, int | None]:
        """The algorithm and its group size. A layer's experts may be listed as one."""
        if self.quant_algo != "MIXED_PRECISION":
            return self.quant_algo, self.group_size
        layers = self.quantized_layers or {}
        own = layers.get(module) or layers.get("".join(module.partition(".experts")[:2]))
        return (own.quant_algo, own.group_size) if own else (None, None)


class ModelOpt(QuantWeight):
    methods = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed")
    schema = ModelOptSettings

    @classmethod
    def complete_config(cls, stated: Mapping[str, Any] | None, checkpoint: Checkpoint) -> Mapping[str, Any] | None:
        if stated and stated.get("quant_method", "modelopt") not in cls.methods:
            return stated
        is_whole = stated and ("quant_algo" in stated or "quantization" in stated)
        found = stated if is_whole else checkpoint.read_json("hf_quant_config.json")
        if not found:
            return stated
        nested = found.get("quantization")
        return {"quant_method": "modelopt", **found, **(nested if isinstance(nested, Mapping) else {})}

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if not is_packed(stored, "weight_scale"):
            return None
        algorithm, group = by_name(stored, self.settings.for_module)
        if algorithm is None or stored.has("pre_quant_scale"):
            fault = "has a pre_quant_scale" if algorithm else "is quantized, but the config gives it no quant_algo"
            raise QuantError(f"{stored.label()} {fault}: export the model as plain FP8 or NVFP4")
        params = {"quant_algo": algorithm, "group_size": (group or 16) if algorithm.endswith("NVFP4") else None}
        return _format(params, scalars(stored, [], ["input_scale"]))

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        return _format(params, [])


def _format(params: Mapping[str, Any], inputs: list[Component]) -> QuantFormat:
    is_fp4 = params["quant_algo"].endswith("NVFP4")
    grid = Grid() if params["quant_algo"] == "FP8" else Grid(1, params["group_size"])

    def decode(parts: Parts, shape: Shape) -> torch.Tensor:
        scales = widen(parts["weight_scale"])
        if is_fp4:
            return grid.scale(widen_fp4(parts["weight"], shape[IN]), scales.mul_(parts["weight_scale_2"]))
        return grid.scale(widen(parts["weight"]), scales)

    if is_fp4:
        components = [
            Component("weight", (Along(OUT), Along(IN, 2)), [torch.uint8]),
            Component("weight_scale", grid.geometry, [torch.float8_e4m3fn]),
            Component("weight_scale_2", ()),
        ]
    else:
        components = [
            Component("weight", (Along(OUT), Along(IN)), [torch.float8_e4m3fn]),
            Component("weight_scale", grid.geometry),
        ]
    return QuantFormat("modelopt", params, components + inputs, decode, keeps_axis_order=True, any_device=True)
