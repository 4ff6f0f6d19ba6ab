"""GPTQ: unsigned fields packed along the input, with a zero point and a scale for each group."""

from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, Self

import torch
from pydantic import StrictBool, model_validator

from weightlib import Checkpoint, CheckpointError
from weightlib.lazy import Lazy, Shape, check
from weightlib.quant import (
    IN,
    OUT,
    Along,
    Component,
    Grid,
    Patterns,
    QuantFormat,
    QuantWeight,
    Settings,
    StoredModule,
    unpack,
)
from weightlib.quant.codes import in_words
from weightlib.quant.common import GroupSize, Parts, Unused, group_index, scale_by_index

_DYNAMIC = "the gptq quantization_config, under dynamic"
_VERSION_KEYS = {"checkpoint_format", "format"}
_RELABEL = {
    "gptq": "checkpoint_format (and format, if it is there) to 'gptq_v2'",
    "gptq_v2": "checkpoint_format (and format, if it is there) to 'gptq'",
}


class GptqSettings(Settings):
    bits: Literal[2, 3, 4, 8]
    group_size: GroupSize
    desc_act: StrictBool | None = None
    sym: StrictBool = True
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Unused = None
    rotation: Unused = None
    adapter: Unused = None
    #: Other settings for the modules that a pattern matches. The first match wins.
    dynamic: dict[str, dict[str, Any] | Literal[False] | None] | None = None

    @model_validator(mode="after")
    def _one_version(self) -> Self:
        if self.format and self.checkpoint_format and self.format != self.checkpoint_format:
            raise ValueError(f"format is {self.format}, but checkpoint_format is {self.checkpoint_format}")
        return self

    def for_module(self, module: str) -> Self:
        rules, patterns = self._rules
        if (number := patterns.first(module)) is None:
            return self
        pattern, changes = rules[number]
        return self.parse({**dict(self), **(changes or {}), "dynamic": None}, f"{_DYNAMIC}.{pattern}")

    @cached_property
    def _rules(self) -> tuple[list[tuple[str, Any]], Patterns]:
        rules = self.dynamic or {}
        return list(rules.items()), Patterns(map(_unsigned, rules), _DYNAMIC, "match")


def _unsigned(pattern: str) -> str:
    return pattern.removeprefix("+:").removeprefix("-:")


class Gptq(QuantWeight):
    methods = ("gptq",)
    packed_names = ("qweight",)
    schema = GptqSettings

    @classmethod
    def complete_config(cls, stated: Mapping[str, Any] | None, checkpoint: Checkpoint) -> Mapping[str, Any] | None:
        given = {key: value for key, value in (stated or {}).items() if value is not None}
        method = given.get("quant_method", "gptq")
        dynamic = given.get("dynamic")
        is_whole = _VERSION_KEYS & given.keys() and not dynamic
        if not isinstance(method, str) or method.lower() != "gptq" or is_whole:
            return stated
        beside = checkpoint.read_json("quantize_config.json")
        if not beside or not any(name.endswith("qweight") for name in checkpoint):
            return stated
        if dynamic and dynamic == beside.get("dynamic"):
            given["dynamic"] = beside["dynamic"]  # The order matters, and transformers sorts config.json.
        return {"quant_method": "gptq", **({} if _VERSION_KEYS & given.keys() else beside), **given}

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if not (stored.has("qweight") or stored.has("qzeros")):
            return None
        stored.allow_zeros("bias")  # AutoGPTQ saved one for every linear.
        own: GptqSettings = stored.by_name(self.settings.for_module) if self.settings.dynamic else self.settings
        scattered = bool(own.desc_act) and own.group_size > 0
        params = {"bits": own.bits, "group_size": own.group_size, "sym": own.sym, "desc_act": scattered}
        version = own.checkpoint_format or own.format or "gptq"
        return gptq_format(params | {"checkpoint_format": version}, has_index=stored.has("g_idx"))

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        return gptq_format(params, has_index=False)


def gptq_format(params: Mapping[str, Any], has_index: bool, relabel: Mapping[str, str] = _RELABEL) -> QuantFormat:
    """`relabel` gives, for each version, the setting that would select the other."""
    bits, scattered, less_one = params["bits"], params["desc_act"], params["checkpoint_format"] == "gptq"
    group = params["group_size"] if params["group_size"] > 0 else None

    def decode(parts: Parts, shape: Shape) -> torch.Tensor:
        # Turning the words is several times cheaper than turning the values.
        values = unpack(parts["qweight"].T.contiguous(), bits, shape[IN]).float()
        zeros = _zero_points(parts["qzeros"], bits, shape[OUT], less_one).T
        if scattered:
            return scale_by_index(values, parts["g_idx"], parts["scales"].T, zeros)
        return Grid(1, group).scale(values, parts["scales"].T, zeros)

    groups = Along(IN, group, cut=not scattered) if group else 1
    labelled = partial(_version_check, bits, less_one, relabel[params["checkpoint_format"]]) if params["sym"] else None
    components = [
        Component("qweight", (in_words(IN, bits), Along(OUT)), [torch.int32]),
        Component("qzeros", (groups, in_words(OUT, bits)), [torch.int32], check=labelled),
        Component("scales", (groups, Along(OUT))),
    ]
    if scattered:
        components.append(group_index("g_idx", params["group_size"]))
    elif has_index:
        in_order = partial(_in_order, group)
        components.append(Component("g_idx", (Along(IN),), [torch.int32, torch.int64], derive=in_order))
    return QuantFormat("gptq", params, components, decode, any_device=True)


def _version_check(bits: int, less_one: bool, relabel: str, stored: StoredModule, zeros: Lazy, shape: Shape) -> Lazy:
    """Symmetric zero points are all the middle code, so the first group shows which version stored them."""
    middle = 1 << bits - 1
    problem = (
        f"{stored.label('qzeros')} holds symmetric zero points as GPTQ v{2 if less_one else 1} stores them, but the "
        f"config says v{1 if less_one else 2}, so every weight would be off by one step. "
        f"In the quantization_config, set {relabel}"
    )
    refuse = partial(_refuse_zeros, bits, shape[OUT], middle if less_one else middle - 1, problem)
    return check("check qzeros", [zeros.narrow(len(zeros.shape) - 2, 0, 1)], refuse, shape[:-2])


def _refuse_zeros(bits: int, count: int, other_version: int, problem: str, words: torch.Tensor) -> None:
    # Any other values are taken as they are: many asymmetric checkpoints do not state `sym`.
    if (unpack(words, bits, count) == other_version).all():
        raise CheckpointError(problem)


@lru_cache(maxsize=64)
def _in_order(group: int | None, shape: Shape) -> torch.Tensor:
    return torch.arange(shape[IN], dtype=torch.int32, device="cpu") // (group or shape[IN])


def _zero_points(words: torch.Tensor, bits: int, count: int, less_one: bool) -> torch.Tensor:
    """Version 1 stores each less one. GPTQModel subtracts on whole words, so a zero borrows, except at 3 bits."""
    if less_one and bits == 3:
        return (unpack(words, bits, count) + 1) & 7
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return unpack(words + ones if less_one else words, bits, count)
