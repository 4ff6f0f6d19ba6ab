"""auto-round's own exports, whose integer weights are packed as GPTQ's or AWQ's."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool

from weightlib import QuantError
from weightlib.quant import Patterns, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.awq import Awq
from weightlib.quant.common import GroupSize, Unused
from weightlib.quant.gptq import gptq_format

_EXTRA = "the auto-round quantization_config, under extra_config"
_RELABEL = {"gptq": "packing_format to 'auto_round'", "gptq_v2": "packing_format to 'auto_round:auto_gptq'"}


class AutoRoundSettings(Settings):
    packing_format: Literal["auto_round", "auto_round:gptqmodel", "auto_round:auto_gptq", "auto_round:auto_awq"]
    bits: Literal[2, 3, 4, 8]
    group_size: GroupSize
    sym: StrictBool
    data_type: Literal["int"] = "int"
    act_bits: Annotated[int, Field(ge=16)] | None = None
    model_free: StrictBool | None = None
    rotation_config: Unused = None
    spinquant_config: Unused = None
    dynamic: Unused = None
    #: Other settings for a module, by its name or else by the first pattern that is found in it.
    extra_config: dict[str, dict[str, Any]] | None = None

    def for_module(self, module: str) -> Self:
        extra, (keys, patterns) = self.extra_config or {}, self._keys
        key = module
        if key not in extra:
            if (number := patterns.first(module)) is None:
                return self
            key = keys[number]
        return self.parse({**dict(self), **extra[key], "extra_config": None}, f"{_EXTRA}.{key}")

    @cached_property
    def _keys(self) -> tuple[list[str], Patterns]:
        keys = list(self.extra_config or {})
        return keys, Patterns(keys, _EXTRA, "search")


class AutoRound(QuantWeight):
    methods = ("auto-round",)
    packed_names = ("qweight",)
    schema = AutoRoundSettings

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if not (stored.has("qweight") or stored.has("qzeros")):
            return None
        own: AutoRoundSettings = stored.by_name(self.settings.for_module)
        if own.model_free and own.sym != self.settings.sym:
            # Such a module's zero points are packed by its own `sym`, but `packing_format` follows the model's.
            raise QuantError(
                f"{stored.label()} has sym={own.sym}, unlike the rest of a model_free export, so packing_format may "
                "not describe its zero points: export it again with one sym, or without model_free"
            )
        params = {"bits": own.bits, "group_size": own.group_size}
        if own.packing_format != "auto_round:auto_awq":
            version = "gptq" if own.packing_format == "auto_round:auto_gptq" else "gptq_v2"
            own_params = {"sym": own.sym, "desc_act": False, "checkpoint_format": version}
            return gptq_format(params | own_params, stored.has("g_idx"), _RELABEL)
        if own.bits != 4:
            raise QuantError(f"{stored.label()} has {own.bits} bits in AWQ's layout, which holds 4: export it again")
        return Awq.restore("awq", params | {"zero_point": not own.sym})
