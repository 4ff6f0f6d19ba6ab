"""NVIDIA ModelOpt: FP8 per tensor, channel or block, MXFP8 and NVFP4, or one of them for each layer."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator

from weightlib import Checkpoint, QuantError
from weightlib.quant import FLOATS, IN, OUT, Component, Grid, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.codes import EXPONENTS
from weightlib.quant.common import Size, Unused, is_packed, scalars
from weightlib.quant.scaled import MX_GRID, fp4_matrix, matrix, scale_name, scaled_format

_ORIGIN = "the modelopt quantization_config"
_MIXED = "MIXED_PRECISION"
_UPPER_CASE = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
_Algorithm = Literal[
    "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "MXFP8", "NVFP4", "W4A16_NVFP4"
]
_FP8_GRIDS = {
    "FP8": Grid(),
    "FP8_PER_CHANNEL_PER_TOKEN": Grid(1),
    "FP8_PB_WO": Grid(128, 128),
    "FP8_BLOCK_SCALES": Grid(128, 128),
    "MXFP8": MX_GRID,
}


class LayerSettings(Settings):
    quant_algo: Annotated[_Algorithm, _UPPER_CASE]
    group_size: Size | None = None
    pre_quant_scale: Unused = None


class ModelOptSettings(Settings):
    quant_algo: Annotated[Literal[_Algorithm, "MIXED_PRECISION"] | None, _UPPER_CASE] = None
    group_size: Size | None = None
    #: `LayerSettings` by module. One is checked only if a stored tensor uses it.
    quantized_layers: dict[str, dict[str, Any]] | None = None
    pre_quant_scale: Unused = None

    def for_module(self, module: str) -> tuple[str | None, int | None]:
        """The algorithm and its group size. A module may be listed under its parent, as a layer's experts are."""
        if self.quant_algo != _MIXED:
            return self.quant_algo, self.group_size
        layers = self.quantized_layers or {}
        while module and module not in layers:
            module = module.rpartition(".")[0]
        if not module:
            return None, None
        own = LayerSettings.parse(layers[module], f"{_ORIGIN}, under quantized_layers.{module}")
        return own.quant_algo, own.group_size


class ModelOpt(QuantWeight):
    methods = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed")
    schema = ModelOptSettings

    @classmethod
    def complete_config(cls, stated: Mapping[str, Any] | None, checkpoint: Checkpoint) -> Mapping[str, Any] | None:
        if stated and str(stated.get("quant_method", "modelopt")).lower() not in cls.methods:
            return stated
        own = _flat(stated or {})
        is_stated = "quant_algo" in own or "quantization" in own
        if is_stated and (own.get("quant_algo") != _MIXED or own.get("quantized_layers")):
            return own
        beside = checkpoint.read_json("hf_quant_config.json")
        return _flat(beside) if beside else own if is_stated else stated

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if not is_packed(stored, "weight_scale", "weight_scale_inv"):
            return None
        return modelopt_format(stored, self.settings)

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        return _format(params, [])


def modelopt_format(stored: StoredModule, settings: ModelOptSettings) -> QuantFormat:
    algorithm, group = stored.by_name(settings.for_module)
    if algorithm is None:
        raise QuantError(
            f"{stored.label()} is quantized, but the config gives it no quant_algo: "
            "add one for the whole model, or for this module under quantized_layers"
        )
    if stored.has("pre_quant_scale"):
        raise QuantError(f"{stored.label()} has a pre_quant_scale: export the model as plain FP8 or NVFP4")
    params = {
        "quant_algo": algorithm,
        "group_size": (group or 16) if algorithm.endswith("NVFP4") else 32 if algorithm == "MXFP8" else None,
    }
    if (scale := scale_name(stored)) != "weight_scale":
        params["scale_name"] = scale
    header = stored.header(scale)
    return _format(params, scalars(stored, [], ["input_scale"]), spaced=header is not None and len(header.shape) >= 4)


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    nested = config.get("quantization")
    return {"quant_method": "modelopt", **config, **(nested if isinstance(nested, Mapping) else {})}


def _format(params: Mapping[str, Any], inputs: list[Component], spaced: bool = False) -> QuantFormat:
    """If `spaced`, the scales are [row blocks, 1, column blocks, 1], as ModelOpt exports those of FP8 blocks."""
    algorithm, name = params["quant_algo"], params.get("scale_name", "weight_scale")
    if algorithm.endswith("NVFP4"):
        grid = Grid(1, params["group_size"])
        scale = Component(name, grid.geometry, [torch.float8_e4m3fn])
        return scaled_format(
            "modelopt", params, grid, fp4_matrix(), scale, global_scale="weight_scale_2", inputs=inputs
        )
    grid = _FP8_GRIDS[algorithm]
    cells = (grid.geometry[OUT], 1, grid.geometry[IN], 1) if spaced and grid == Grid(128, 128) else grid.geometry
    scale = Component(name, cells, EXPONENTS if algorithm == "MXFP8" else FLOATS)
    return scaled_format("modelopt", params, grid, matrix([torch.float8_e4m3fn]), scale, inputs=inputs)
