"""compressed-tensors: finds each module's config group. The layouts are in `scheme`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, StrictBool

from weightlib import QuantError
from weightlib.quant import FLOATS, Patterns, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.common import is_packed, refuse_padding, scalars
from weightlib.quant.scheme import Scheme

_ORIGIN = "the compressed-tensors quantization_config"
_Format = Literal[
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
]


def _untransformed(config: dict[str, Any] | None) -> None:
    if config and any(config.values()):
        raise ValueError("transforms change the arithmetic in a way that is not implemented")


class Activations(Settings):
    num_bits: int = 8
    type: str = "int"
    symmetric: StrictBool = True
    strategy: str | None = None
    group_size: int | None = None
    dynamic: StrictBool | Literal["local"] = False

    @property
    def stored(self) -> list[str]:
        if self.dynamic:
            return ["input_global_scale"] if self.dynamic == "local" else []
        return ["input_scale"] if self.symmetric else ["input_scale", "input_zero_point"]


class GroupSchemes(Settings):
    weights: Scheme
    input_activations: Activations | None = None
    format: _Format | None = None


class Group(Settings):
    targets: tuple[str, ...]
    weights: Any = None
    input_activations: Any = None
    format: Any = None

    @cached_property
    def schemes(self) -> GroupSchemes:
        """Checked only once a stored tensor belongs to the group."""
        return GroupSchemes.parse(dict(self), f"{_ORIGIN}, in the group for {', '.join(self.targets[:1])}")


class CompressedSettings(Settings):
    config_groups: dict[str, Group] | None = None
    format: _Format | None = None
    transform_config: Annotated[dict[str, Any] | None, AfterValidator(_untransformed)] = None

    def group_of(self, module: str) -> Group | None:
        """As in compressed-tensors: an exact name beats a pattern, which beats a class name."""
        groups, targets, patterns = self._targets
        if module in groups:
            return groups[module]
        class_name = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        number = patterns.first(module)
        return groups.get(class_name if number is None else targets[number])

    @cached_property
    def _targets(self) -> tuple[dict[str, Group], list[str], Patterns]:
        groups = {target: group for group in (self.config_groups or {}).values() for target in group.targets}
        patterns = sorted(target for target in groups if target.startswith("re:"))
        return groups, patterns, Patterns((pattern[3:] for pattern in patterns), _ORIGIN, "match")


class CompressedTensors(QuantWeight):
    methods = ("compressed-tensors", "compressed_tensors")
    packed_names = ("weight_packed", "bitmask")
    schema = CompressedSettings

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if stored.has("bitmask"):
            raise QuantError(
                f"{stored.label('bitmask')} shows sparse storage, which is not implemented: "
                "save the model with disable_sparse_compression=True"
            )
        if not is_packed(stored, "weight_packed", "weight_scale"):
            return None
        weight = stored.header()
        if weight and weight.dtype in FLOATS:
            raise QuantError(
                f"{stored.label()} is stored as {weight.dtype} beside a weight_scale, so it was not compressed, "
                "or has been cast since. Save the model with save_compressed=True"
            )
        groups = [group for group in (self.settings.config_groups or {}).values() if group.weights is not None]
        # Targets name the modules of a running model, which a checkpoint may spell otherwise.
        group: Group | None = groups[0] if len(groups) == 1 else stored.by_name(self.settings.group_of)
        if group is None or group.weights is None:
            raise QuantError(
                f"{stored.label()} is stored quantized, but no config group of {_ORIGIN} targets its weights: "
                "add its module to the right group's targets"
            )
        scheme, inputs = group.schemes.weights, group.schemes.input_activations
        is_unpacked = (group.schemes.format or self.settings.format) in ("int-quantized", "naive-quantized")
        in_int32 = scheme.type == "int" and not weight and (stored.has("weight_packed") or not is_unpacked)
        header = stored.header("weight_zero_point")
        zero_point = header.dtype if header else None if scheme.symmetric else torch.int8
        scattered = stored.has("weight_g_idx") or scheme.actorder in ("group", "dynamic", True)
        if scheme.grid.rows != 1 and (in_int32 or not scheme.symmetric):
            refuse_padding(stored)
        return scheme.layout(
            in_int32=in_int32,
            zero_point=zero_point,
            scattered=scattered and scheme.kind == "group",
            activations=dict(inputs) if inputs else None,
            extras=scalars(stored, inputs.stored if inputs else [], ["input_scale", "input_zero_point"]),
        )

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        scheme = Scheme.parse({**params, "num_bits": params["bits"], "symmetric": True}, name)
        return scheme.layout(
            in_int32=params["format"] == "pack-quantized",
            zero_point=None if params["symmetric"] else torch.int32,
            scattered=bool(scheme.actorder),
            activations=params["input_activations"],
        )
