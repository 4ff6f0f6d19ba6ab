"""A model's config.json, with the sizes that loading needs under one name each."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from weightlib.checkpoint.damage import within_memory
from weightlib.checkpoint.jsonfile import read_json_file
from weightlib.checkpoint.limits import MAX_SIZES
from weightlib.checkpoint.rope import rope_parameters
from weightlib.errors import ConfigError

#: Where multimodal models keep the config of their language model.
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")

#: Each size's spellings, in order of precedence. A dot leads into a nested object.
_SIZES = {
    "hidden_size": ("hidden_size", "n_embd", "n_embed", "d_model", "model_dim", "dim"),
    "num_hidden_layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": (
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "n_kv_heads",
        "attn_config.kv_n_heads",
    ),
    "head_dim": ("head_dim", "attention_head_dim", "kv_channels", "d_kv"),
    "intermediate_size": (
        "intermediate_size",
        "n_inner",
        "ffn_dim",
        "ffn_hidden_size",
        "d_ff",
        "ffn_config.ffn_hidden_size",
    ),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "max_position_embeddings": (
        "max_position_embeddings",
        "n_positions",
        "max_seq_len",
        "max_sequence_length",
        "seq_length",
        "n_ctx",
    ),
    "num_experts": (
        "num_experts",
        "num_local_experts",
        "n_routed_experts",
        "moe_num_experts",
        "ffn_config.moe_num_experts",
    ),
}
_SPELLINGS = {
    **_SIZES,
    "dtype": ("dtype", "torch_dtype"),
    "tie_word_embeddings": ("tie_word_embeddings", "tie_embeddings", "tied_embeddings"),
    "quantization_config": ("quantization_config", "compression_config"),
}
_DTYPE_ABBREVIATIONS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class HasToDict(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


class ModelConfig(BaseModel):
    """What a config says about a model. A field is `None` when the config does not say.

    Private: `with_defaults`.
    """

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, protected_namespaces=())

    model_type: str | None = None
    #: The type of the language model inside a multimodal one, or else `model_type`.
    text_model_type: str | None = None
    architectures: tuple[str, ...] | None = None
    hidden_size: int | None = None
    num_hidden_layers: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    intermediate_size: int | None = None
    vocab_size: int | None = None
    max_position_embeddings: int | None = None
    num_experts: int | None = None
    tie_word_embeddings: bool | None = None
    dtype: torch.dtype | None = None
    quantization_config: dict[str, Any] | None = None
    #: The config as it was given.
    raw: dict[str, Any] = Field(default_factory=dict, repr=False)

    _defaults: dict[str, Any] = PrivateAttr(default_factory=dict)
    _name: str = PrivateAttr(default="the config")

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any], *, name: str = "the config") -> Self:
        """Read a config in any of its spellings. `name` stands for it in errors."""
        if odd := [key for key in raw if not isinstance(key, str)]:
            raise ConfigError(f"{name} has the key {odd[0]!r:.80}, which is not a string. Correct it")
        with within_memory(name, ConfigError):
            return cls._normalize(copy.deepcopy(dict(raw)), {}, name)

    @property
    def rope_parameters(self) -> dict[str, Any] | None:
        """The rotary settings as transformers 5 spells them, by layer type where those differ."""
        sections = [*_sections(self.raw), self._defaults]
        return rope_parameters(lambda spellings: _find(sections, spellings)[1], self.head_dim)

    def get(self, key: str, default: Any = None) -> Any:
        """The value of `key` in the text config, else at the top level. Null counts as absent."""
        value = _find([*_sections(self.raw), self._defaults], (key,))[1]
        if value is None and key in _SPELLINGS and not self.raw:
            value = getattr(self, key)
        return default if value is None else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """This config, with a family's `defaults` for the keys that it states in no spelling."""
        raw = self.raw or self.model_dump(exclude={"raw"}, exclude_none=True)
        return self._normalize(raw, {**defaults, **self._defaults}, self._name)

    @classmethod
    def _normalize(cls, raw: dict[str, Any], defaults: dict[str, Any], name: str) -> Self:
        sections = [*_sections(raw), defaults]
        found = {field: _find(sections, spellings) for field, spellings in _SPELLINGS.items()}
        sizes = {field: _size(field, *found[field], name) for field in _SIZES}
        hidden, heads = sizes["hidden_size"], sizes["num_attention_heads"]
        # A value that is stated but is not one size, such as a list per layer, gets no default.
        if found["num_key_value_heads"][1] is None:
            sizes["num_key_value_heads"] = heads
        if found["head_dim"][1] is None and hidden and heads:
            sizes["head_dim"] = hidden // heads or None
        config = cls(
            model_type=_text(raw.get("model_type")),
            text_model_type=_text(_find(sections, ("model_type",))[1]),
            architectures=_architectures(raw.get("architectures")),
            tie_word_embeddings=_flag(*found["tie_word_embeddings"], name),
            dtype=_dtype(found["dtype"][1]),
            quantization_config=_quantization(*found["quantization_config"], name),
            raw=raw,
            **sizes,
        )
        config._defaults, config._name = defaults, name
        return config


ConfigSource = ModelConfig | Mapping[str, Any] | HasToDict | str | os.PathLike[str]


def to_model_config(config: ConfigSource) -> ModelConfig:
    """The `config=` argument in any of its forms."""
    if isinstance(config, ModelConfig):
        return config
    if isinstance(config, str | os.PathLike):
        path = os.path.expanduser(config)
        path = os.path.join(path, "config.json") if os.path.isdir(path) else path
        read = from_meta_params if os.path.basename(path) == "params.json" else ModelConfig.from_dict
        return read(read_json_file(path, ConfigError), name=path)
    if isinstance(config, Mapping):
        return ModelConfig.from_dict(config)
    if hasattr(config, "to_dict"):
        return ModelConfig.from_dict(config.to_dict())
    raise ConfigError(
        f"config= cannot be a {type(config).__name__}. Pass a path, a mapping or an object with to_dict()"
    )


def from_meta_params(params: Mapping[str, Any], *, name: str) -> ModelConfig:
    """Read the params.json of Meta's and Mistral's own releases."""
    if "dim" not in params or "n_heads" not in params:
        return ModelConfig.from_dict({}, name=name).model_copy(update={"raw": dict(params)})
    width = params.get("hidden_dim")
    dim = _size("hidden_size", "dim", params["dim"], name)
    if width is None and dim:
        multiple = _size("intermediate_size", "multiple_of", params.get("multiple_of", 256), name)
        factor = params.get("ffn_dim_multiplier") or 1
        if not multiple or not isinstance(factor, int | float) or not 0 < factor < 1000:
            raise ConfigError(f"{name}: multiple_of and ffn_dim_multiplier must be positive. Correct them")
        width = -(-int(factor * (8 * dim // 3)) // multiple) * multiple
    return ModelConfig.from_dict({**params, "model_type": "meta_llama", "intermediate_size": width}, name=name)


def text_section(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's own part of a config, which may be all of it."""
    return _sections(raw)[0]


def stated_value(raw: Mapping[str, Any], spellings: Sequence[str]) -> Any:
    """The first of these keys that has a value. A dot leads into a nested object."""
    return _find(_sections(raw), tuple(spellings))[1]


def _sections(raw: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [*(raw[key] for key in _TEXT_SECTIONS if isinstance(raw.get(key), Mapping)), raw]


def _find(sections: list[Mapping[str, Any]], spellings: tuple[str, ...]) -> tuple[str, Any]:
    """The first spelling that has a value, and that value."""
    for section in sections:
        for spelling in spellings:
            value: Any = section
            for key in spelling.split("."):
                value = _member(value, key)
            if value is not None:
                return spelling, value
    return spellings[0], None


def _member(value: object, key: str) -> object:
    """An object's member, or by its number a list's entry."""
    if isinstance(value, Mapping):
        return value.get(key, value.get(int(key))) if key.isdecimal() else value.get(key)
    return value[int(key)] if isinstance(value, list | tuple) and key.isdecimal() and int(key) < len(value) else None


def _size(field: str, key: str, value: object, name: str) -> int | None:
    """Other kinds of model use these keys for lists, names and -1, which must not stop a load as stored."""
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 100:
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or value < (0 if field in ("num_hidden_layers", "num_experts") else 1):
        return None
    if value > MAX_SIZES.get(field, value):
        raise ConfigError(f"{name}: {key} is {value}, over the limit of {MAX_SIZES[field]:,}. Correct it")
    return value


def _text(value: object) -> str | None:
    return value.strip() or None if isinstance(value, str) else None


def _architectures(value: object) -> tuple[str, ...] | None:
    names = value if isinstance(value, list | tuple) else [value]
    return tuple(name for name in names if isinstance(name, str)) or None


def _flag(key: str, value: object, name: str) -> bool | None:
    if value is None:
        return None
    flag = {"true": True, "1": True, "false": False, "0": False}.get(str(value).strip().lower())
    if flag is None:
        raise ConfigError(f"{name}: {key} is {value!r}. Set it to true or false")
    return flag


def _dtype(value: object) -> torch.dtype | None:
    if isinstance(value, str):
        word = value.strip().lower().removeprefix("torch.")
        value = vars(torch).get(_DTYPE_ABBREVIATIONS.get(word, word))
    return value if isinstance(value, torch.dtype) else None


def _quantization(key: str, value: object, name: str) -> dict[str, Any] | None:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if value is None:
        return None
    if not isinstance(value, Mapping) or not all(isinstance(field, str) for field in value):
        raise ConfigError(f"{name}: {key} must be an object, not {type(value).__name__}. Correct it")
    return dict(value) or None
