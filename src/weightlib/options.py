"""The options of a load. Importing this does not import torch, so the command line can list them at once."""

import re
from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    WrapValidator,
    model_validator,
)

from weightlib.errors import ConfigError, did_you_mean
from weightlib.output_layout import BUILT_IN_LAYOUTS, find_layout
from weightlib.ranks import options_from_env, options_from_mesh
from weightlib.splits import Mesh, Part

#: The value of `family` that loads every tensor as stored.
NO_FAMILY = "none"
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_RANKED = ("tp", "pp", "ep", "dp", "ffn_tp", "moe_tp", "hidden_tp")
#: vLLM and SGLang pad a vocabulary to a multiple of this.
_FUSED_VOCAB_MULTIPLE = 64


def _to_dtype(value: object) -> object:
    import torch

    if value is None:
        return None
    name = str(value).lower().removeprefix("torch.")
    dtype = getattr(torch, _DTYPE_NAMES.get(name, name), None)
    if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise ValueError(f"{value} is not bfloat16, float16, float32 or float64; for narrower types use quantize")
    return dtype


def _to_device(value: Any) -> object:
    import torch

    try:
        return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{value!r} is not a torch device, such as 'cpu' or 'cuda:0'") from error


def _to_family(value: object) -> object:
    if not isinstance(value, str | type | None):
        raise ValueError(f"expected a model type, a Family subclass or {NO_FAMILY!r}, not a {type(value).__name__}")
    return NO_FAMILY if isinstance(value, str) and value.lower() == NO_FAMILY else value


def _to_patterns(value: object) -> object:
    patterns = [] if value is None else [value] if isinstance(value, str | re.Pattern) else value
    if not isinstance(patterns, Sequence | Set):
        raise ValueError(f"expected a list of regular expressions, not a {type(value).__name__}")
    texts = tuple(pattern.pattern if isinstance(pattern, re.Pattern) else pattern for pattern in patterns)
    for text in texts:
        try:
            re.compile(text)
        except (re.error, TypeError) as error:
            raise ValueError(f"{text!r} does not belong in a list of regular expressions: {error}") from None
    return texts


def _known_layout(name: str) -> str:
    if name not in BUILT_IN_LAYOUTS:
        find_layout(name)
    return name


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value}")
    return value


if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    _DType = torch.dtype | None
    _Device = torch.device
else:
    _AS_TEXT = PlainSerializer(lambda v: v if v is None else str(v).removeprefix("torch."), when_used="json")
    _DType = Annotated[Any, BeforeValidator(_to_dtype), _AS_TEXT]
    _Device = Annotated[Any, BeforeValidator(_to_device), _AS_TEXT]

_Size = Annotated[int, Field(ge=1, le=1 << 20), BeforeValidator(_not_a_bool)]
_Rank = Annotated[int, Field(ge=0), BeforeValidator(_not_a_bool)]
#: pydantic would make a plain string of huggingface_hub's ResolvedRevision, which carries its commit.
_AS_GIVEN = WrapValidator(lambda value, check: value if isinstance(value, str) else check(value))
_Family = Annotated[
    Any, BeforeValidator(_to_family), PlainSerializer(lambda v: getattr(v, "__name__", v), when_used="json")
]
_Patterns = Annotated[tuple[str, ...], BeforeValidator(_to_patterns)]
_Placement = tuple[tuple[int, ...], ...]


class LoadConfig(BaseModel):
    """Which share of a model to load, and in what form. Invalid options raise `ConfigError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    tp_size: _Size = Field(1, description="Ranks in tensor parallelism")
    tp_rank: _Rank = Field(0, description="This tensor-parallel rank")
    pp_size: _Size = Field(1, description="Pipeline stages")
    pp_rank: _Rank = Field(0, description="This pipeline stage")
    pp_boundaries: tuple[int, ...] | None = Field(
        None, description="The first layer of each stage but the first; default: even stages"
    )
    ep_size: _Size = Field(1, description="Ranks that the experts are placed on")
    ep_rank: _Rank = Field(0, description="This expert-parallel rank")
    expert_placement: _Placement | dict[int, _Placement] | None = Field(
        None, description="The expert ids of every EP rank, for all layers or by layer; default: even blocks"
    )
    dp_size: _Size = Field(1, description="Data-parallel replicas, which hold the same weights")
    dp_rank: _Rank = Field(0, description="This replica")
    ffn_tp_size: _Size | None = Field(None, description="Ranks that shard a dense FFN; default: tp_size")
    ffn_tp_rank: _Rank | None = Field(None, description="Default: tp_rank modulo ffn_tp_size")
    moe_tp_size: _Size | None = Field(
        None, description="Ranks that shard each expert; default: tp_size, or 1 when ep_size > 1"
    )
    moe_tp_rank: _Rank | None = Field(None, description="Default: tp_rank modulo moe_tp_size")
    hidden_tp_size: _Size = Field(1, description="Ranks that shard the hidden dimension, in 2D tensor parallelism")
    hidden_tp_rank: _Rank = Field(0, description="This rank along the hidden dimension")
    split_vocab: bool = Field(True, description="Shard the embedding and the head; otherwise they stay whole")
    bias_on_rank0: bool = Field(False, description="Give zeros for a row-parallel bias on all ranks but the first")
    vision: bool = Field(True, description="Load a multimodal model's vision tower, whole, on the first stage")
    draft: bool = Field(False, description="Also load the speculative (MTP) layers, on the last stage")
    layout: Annotated[str, AfterValidator(_known_layout)] = Field(
        "checkpoint", description="checkpoint: stored names and axis order; fused: one vocabulary; or a plugin's"
    )
    dtype: _DType = Field(None, description="Cast ordinary float weights; default: keep what is stored")
    device: _Device = Field("cpu", validate_default=True, description="Any torch device")
    lora: Any = Field(None, description="An adapter to merge, or several with weights")
    dequantize: bool = Field(False, description="Return ordinary weights for quantized modules")
    quantize: str | None = Field(None, description="Quantize the linears to this scheme while loading")
    pad: bool = Field(False, description="Pad an FFN width that does not divide into whole quantization groups")
    revision: Annotated[str | None, _AS_GIVEN] = Field(None, description="The Hub branch, tag or commit")
    family: _Family = Field(
        None, description="Use this model type's family, whatever the config says; 'none' loads every tensor as stored"
    )
    ignore: _Patterns = Field((), description="Regular expressions for the stored tensors to leave out")

    reader: Literal["auto", "pread", "direct", "mapped"] = Field(
        "auto", description="How local files are read; default: chosen for each read"
    )
    compute: Literal["auto", "device", "cpu"] = Field(
        "auto", description="Where casts, merges and (de)quantization run; default: on a GPU, but not on MPS"
    )
    mmap: bool = Field(False, description="Map a pre-sharded folder's files, so that a host's processes share one copy")
    progress: bool = Field(True, description="Show a progress bar when standard error is a terminal")

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise ConfigError(*(problem for found in error.errors() for problem in _describe(found))) from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        problems = [
            f"{kind}_rank={part.rank} is outside {kind}_size={part.size}: ranks run from 0 to {part.size - 1}"
            for kind, part in self._parts().items()
            if part.rank >= part.size
        ]
        if self.dequantize and self.quantize:
            problems.append("dequantize and quantize exclude each other; quantize alone also requantizes")
        if problems:
            raise ConfigError(*problems)
        return self

    @classmethod
    def from_env(cls, **options: Any) -> Self:
        """This process's ranks from torchrun's variables and the sizes given. The local rank picks the GPU."""
        sizes = cls(**{name: value for name, value in options.items() if name.endswith("_size")})
        return cls(**options_from_env(options, sizes))

    @classmethod
    def from_device_mesh(cls, mesh: "DeviceMesh", **options: Any) -> Self:
        """This process's sizes, ranks and device from a mesh whose dimensions are named "tp", "pp" and so on."""
        return cls(**options_from_mesh(mesh) | options)

    def replace(self, **options: Any) -> Self:
        """A validated copy with some options changed."""
        return type(self)(**{**{name: getattr(self, name) for name in self.model_fields_set}, **options})

    def _parts(self) -> dict[str, Part]:
        default_size = {"ffn_tp": self.tp_size, "moe_tp": self.tp_size if self.ep_size == 1 else 1}
        parts = {}
        for kind in _RANKED:
            size = getattr(self, f"{kind}_size") or default_size[kind]
            rank = getattr(self, f"{kind}_rank")
            parts[kind] = Part(self.tp_rank % size if rank is None else rank, size)
        return parts


def resolve_options(config: LoadConfig | None, options: Mapping[str, Any]) -> LoadConfig:
    """`config`, or the defaults, with `options` laid over it."""
    if config is None:
        return LoadConfig(**options)
    if not isinstance(config, LoadConfig):
        raise ConfigError(
            f"expected a LoadConfig, not a {type(config).__name__}; "
            "a model's config goes to open_checkpoint(source, config=...)"
        )
    # Also when nothing changes: pydantic's model_copy skips validation.
    return config.replace(**options)


def mesh_of(config: LoadConfig) -> Mesh:
    parts = config._parts()
    parts["vocab_tp"] = parts["tp"] if config.split_vocab else Part()
    return Mesh(parts, pad=config.pad, vocab_multiple=1 if config.layout == "checkpoint" else _FUSED_VOCAB_MULTIPLE)


def whole_model_options(config: LoadConfig) -> LoadConfig:
    """Only the options that decide which weights a model has."""
    return LoadConfig(family=config.family, ignore=config.ignore, draft=config.draft, vision=config.vision)


def shards_anything(config: LoadConfig) -> bool:
    return bool(_sharding_sizes(config)) or config.expert_placement is not None


def value_changing_options(config: LoadConfig) -> list[str]:
    """The options that are set and make the result differ from the stored tensors."""
    others = ("expert_placement", "layout", "dtype", "dequantize", "quantize", "pad", "vision", "mmap")
    changed = [name for name in others if getattr(config, name) != LoadConfig.model_fields[name].default]
    return _sharding_sizes(config) + changed + (["lora"] if config.lora is not None else [])


def _sharding_sizes(config: LoadConfig) -> list[str]:
    return [f"{kind}_size" for kind, part in config._parts().items() if kind != "dp" and part.size > 1]


def _describe(error: Mapping[str, Any]) -> tuple[str, ...]:
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return cause.problems
    name = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        return (f"unknown option {name!r}{did_you_mean(name, LoadConfig.model_fields)}",)
    if name == "expert_placement":
        return ("expert_placement: expected a list of expert ids for each EP rank, or such lists by layer number",)
    return (f"{name}: {cause}",) if cause else (f"{name}={error['input']!r}: {error['msg']}",)
