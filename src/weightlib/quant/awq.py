"""AWQ in its gemm layout: four-bit fields packed along the output, in an interleaved order."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import Annotated, Any, Literal

import torch
from pydantic import AliasChoices, BeforeValidator, Field

from weightlib import Checkpoint, QuantError
from weightlib.lazy import Shape
from weightlib.quant import IN, OUT, Along, Component, Grid, Patterns, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.common import GroupSize, Parts, Unused

#: Where each of a word's eight outputs begins.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_DYNAMIC = "the awq quantization_config, under dynamic"
_Gemm = Annotated[Literal["gemm"] | None, BeforeValidator(lambda v: v.lower() if isinstance(v, str) else v)]


class AwqSettings(Settings):
    bits: Literal[4] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: bool = True
    version: _Gemm = None
    format: _Gemm = None
    checkpoint_format: _Gemm = None
    dynamic: dict[str, Any] | None = None
    rotation: Unused = None

    def require_no_override(self, module: str) -> None:
        keys, patterns = self._overrides
        if (number := patterns.first(module)) is not None:
            raise QuantError(
                f"{_DYNAMIC}.{keys[number]}: only patterns that skip modules are implemented, not other settings for "
                "them. Export the model with the same settings for every module"
            )

    @cached_property
    def _overrides(self) -> tuple[list[str], Patterns]:
        keys = [key for key in self.dynamic or () if not key.startswith("-:")]
        return keys, Patterns((key.removeprefix("+:") for key in keys), _DYNAMIC, "match")


class Awq(QuantWeight):
    methods = ("awq",)
    packed_names = ("qweight",)
    schema = AwqSettings

    @classmethod
    def complete_config(cls, stated: Mapping[str, Any] | None, checkpoint: Checkpoint) -> Mapping[str, Any] | None:
        beside = None if stated else checkpoint.read_json("quant_config.json")
        return {"quant_method": "awq", **beside} if beside and "w_bit" in beside else stated

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if not (stored.has("qweight") or stored.has("qzeros")):
            return None
        if self.settings.dynamic:
            stored.by_name(self.settings.require_no_override)
        return self.restore("awq", self.settings.model_dump(include={"bits", "group_size", "zero_point"}))

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        grid = Grid(1, params["group_size"] if params["group_size"] > 0 else None)

        def decode(parts: Parts, shape: Shape) -> torch.Tensor:
            values, zeros = (_rows(parts[name], shape[OUT]) for name in ("qweight", "qzeros"))
            return grid.scale(values, parts["scales"].T, zeros)

        groups = grid.geometry[IN]
        components = [
            Component("qweight", (Along(IN), Along(OUT, 8)), [torch.int32]),
            Component("qzeros", (groups, Along(OUT, 8)), [torch.int32]),
            Component("scales", (groups, Along(OUT))),
        ]
        return QuantFormat(name, params, components, decode, any_device=True)


@cache  # Copying them to a device waits for it.
def _shifts(device: torch.device) -> torch.Tensor:
    return torch.tensor(_SHIFTS, dtype=torch.int32, device=device)[:, None]


def _rows(words: torch.Tensor, count: int) -> torch.Tensor:
    """The fields of [n, out / 8] words, as float32 [out, n]."""
    fields = words.T.contiguous()[:, None] >> _shifts(words.device)
    return fields.bitwise_and_(15).flatten(0, 1)[:count].float()
