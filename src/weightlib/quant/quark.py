"""AMD Quark: FP8 and int8 per tensor, channel or block, MXFP4 and NVFP4."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, BeforeValidator, StrictBool, model_validator

from weightlib import QuantError
from weightlib.quant import FLOATS, Component, Grid, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.codes import FP8
from weightlib.quant.common import Size, Unused, is_packed, refuse_padding, scalars
from weightlib.quant.scaled import ANY_SCALE, FP4_PAIRS, fp4_matrix, matrix, scale_name, scaled_format

_ORIGIN = "the quark quantization_config"
_GLOBAL = "global_quant_config"
_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, Mapping) else value or [])


class WeightSpec(Settings):
    dtype: Literal["fp8_e4m3", "fp8_e5m2", "int8", "fp4"]
    qscheme: Literal["per_tensor", "per_channel", "per_group", "per_block"]
    ch_axis: int | None = None
    group_size: Size | None = None
    block_size: tuple[Size, Size] | None = None
    scale_format: Literal["e8m0", "float32"] | None = None
    is_scale_quant: StrictBool | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.qscheme == "per_channel" and self.ch_axis not in (None, 0, -2):
            raise ValueError("per_channel scales must follow the rows, with ch_axis 0")
        if self.qscheme == "per_group" and (not self.group_size or self.ch_axis not in (None, 1, -1)):
            raise ValueError("per_group needs a group_size, and groups within rows, with ch_axis -1")
        if self.qscheme == "per_block" and not self.block_size:
            raise ValueError("per_block needs a block_size")
        is_grouped = self.qscheme == "per_group"
        if (self.dtype == "fp4" and not is_grouped) or (self.dtype == "int8" and is_grouped):
            raise ValueError(f"{self.dtype} is not implemented {self.qscheme}")
        return self


class InputSpec(Settings):
    dtype: str
    qscheme: str | None = None
    group_size: int | None = None
    is_dynamic: StrictBool | None = None


class LayerSpec(Settings):
    #: A second spec quantizes the scales of the first.
    weight: Annotated[list[WeightSpec], _AS_LIST]
    input_tensors: Annotated[tuple[InputSpec, ...], _AS_LIST] = ()
    bias: Unused = None

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        stages = [(spec.dtype, spec.qscheme, bool(spec.is_scale_quant)) for spec in self.weight]
        if len(stages) != 1 and stages != [("fp4", "per_group", False), ("fp8_e4m3", "per_tensor", True)]:
            raise ValueError("the weight must have one spec, or the two of NVFP4")
        return self


class Export(Settings):
    weight_format: Literal["real_quantized"] = "real_quantized"
    weight_merge_groups: Unused = None


def _folded_into_weights(algorithms: list[dict[str, Any]]) -> None:
    if any(entry.get(key) for entry in algorithms for key in ("online_r1_rotation", "r3", "r4")):
        raise ValueError("rotations of the activations are not implemented")


class QuarkSettings(Settings):
    #: `LayerSpec`s. One is checked only if a stored tensor uses it.
    global_quant_config: dict[str, Any] | None = None
    layer_type_quant_config: dict[str, dict[str, Any]] | None = None
    layer_quant_config: dict[str, dict[str, Any]] | None = None
    export: Export | None = None
    algo_config: Annotated[list[dict[str, Any]], _AS_LIST, AfterValidator(_folded_into_weights)] | None = None

    def for_module(self, module: str) -> LayerSpec:
        """The module's name, or else the first pattern for it, beats its class, which beats the global spec."""
        layers = self.layer_quant_config or {}
        names = (module, "".join(module.partition(".experts")[:2]))
        listed = (name for name in names if name in layers)
        matching = (pattern for pattern in self._patterns if any(fnmatchcase(name, pattern) for name in names))
        key = next(listed, None) or next(matching, None) or _GLOBAL
        if key not in self._specs:
            general = (self.layer_type_quant_config or {}).get("Linear") or self.global_quant_config
            self._specs[key] = LayerSpec.parse(layers.get(key, general or {}), f"{_ORIGIN}, under {key}")
        return self._specs[key]

    @cached_property
    def _patterns(self) -> list[str]:
        return [key for key in self.layer_quant_config or () if set(key) & set("*?[")]

    @cached_property
    def _specs(self) -> dict[str, LayerSpec]:
        return {}


class Quark(QuantWeight):
    methods = ("quark",)
    schema = QuarkSettings

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if stored.has("input_rotation"):
            raise QuantError(f"{stored.label()} has an input_rotation: export the model without online rotations")
        if not is_packed(stored, "weight_scale", "weight_scale_inv"):
            return None
        layer: LayerSpec = stored.by_name(self.settings.for_module)
        spec, inputs = layer.weight[0], layer.input_tensors
        block = spec.block_size if spec.qscheme == "per_block" else None
        params = {
            "dtype": spec.dtype,
            "qscheme": spec.qscheme,
            "group_size": spec.group_size if spec.qscheme == "per_group" else None,
            "block_size": block and list(block[::-1] if stored.info.transposed else block),
            "scale_format": "e4m3" if len(layer.weight) == 2 else spec.scale_format or "float32",
            "scale_name": scale_name(stored),
            "zero_point": spec.dtype == "int8",
            "input_tensors": dict(inputs[0]) if inputs else None,
        }
        if params["zero_point"] and spec.qscheme != "per_channel":
            refuse_padding(stored)
        stages = zip(("input_scale", "input_scale_2"), inputs, strict=False)
        static = [name for name, stage in stages if stage.is_dynamic is False]
        return _format(params, scalars(stored, static, ["input_scale", "input_zero_point"]))

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        return _format(params, [])


def _format(params: Mapping[str, Any], inputs: list[Component]) -> QuantFormat:
    dtype, block = params["dtype"], params["block_size"]
    grid = Grid(*block) if block else Grid() if params["qscheme"] == "per_tensor" else Grid(1, params["group_size"])
    scales = {"e4m3": [torch.float8_e4m3fn], "e8m0": ANY_SCALE, "float32": FLOATS}[params["scale_format"]]
    return scaled_format(
        "quark",
        params,
        grid,
        fp4_matrix(FP4_PAIRS) if dtype == "fp4" else matrix([torch.int8] if dtype == "int8" else FP8),
        Component(params["scale_name"], grid.geometry, scales),
        global_scale="weight_scale_2" if params["scale_format"] == "e4m3" else None,
        zero_point="weight_zero_point" if params["zero_point"] else None,
        inputs=inputs,
        keeps_axis_order=dtype != "fp4",
    )
