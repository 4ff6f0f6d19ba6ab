"""Calls a declaration's split function, which takes a tensor and a `LoadConfig`, or keywords as in rtp-llm."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from weightlib.checkpoint import ModelConfig
from weightlib.errors import ConfigError, DeclarationError
from weightlib.options import LoadConfig, mesh_of

SplitFunction: TypeAlias = Callable[..., torch.Tensor]

#: Each keyword's kind of parallelism, for its size and for its rank.
_MESH = {"tp": ("tp", "tp_rank"), "ep": ("ep", "ep_rank"), "dp": ("dp", "dp_rank")}
_MESH["ffn_tp"] = ("ffn_tp_size", "ffn_tp_rank")
#: Each keyword's field of `ModelConfig`.
_SIZES = {
    "hidden_size": "hidden_size",
    "head_num": "num_attention_heads",
    "head_num_kv": "num_key_value_heads",
    "size_per_head": "head_dim",
}
KEYWORDS = ("t", *(keyword for pair in _MESH.values() for keyword in pair), *_SIZES, "bits")
_UNQUANTIZED_BITS = 16


class KeywordSplit(NamedTuple):
    """A function that is called with those of `KEYWORDS` that it takes."""

    function: SplitFunction
    taken: tuple[str, ...]
    required: tuple[str, ...]

    @classmethod
    def of(cls, function: SplitFunction) -> "KeywordSplit | None":
        """`None` if it cannot be called so."""
        parameters = _parameters(function)
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        # What a partial has fixed stays, such as the heads of a tower.
        fixed = function.keywords if isinstance(function, partial) else {}
        taken = tuple(k for k in KEYWORDS if k not in fixed and (takes_all or any(p.name == k for p in named)))
        required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if "t" not in taken or not all(p in named and p.name in taken for p in required):
            return None
        return cls(function, taken, tuple(p.name for p in required))

    def call(self, tensor: torch.Tensor, options: LoadConfig, config: ModelConfig | None, subject: str) -> object:
        values = {"t": tensor, **_values(options, config)}
        named = {p.name for p in _parameters(self.function)}
        unknown = [keyword for keyword in self.taken if values[keyword] is None]
        lacking = ConfigError(
            f"{subject} needs {', '.join(k for k in unknown if k in self.required) or ' or '.join(unknown)}, which "
            "the model's config does not state. Give the sizes with open_checkpoint(source, config=...)"
        )
        if set(unknown) & set(self.required):
            raise lacking
        try:
            return self.function(**{k: values[k] for k in self.taken if not (k in unknown and k in named)})
        except TypeError as error:
            if "NoneType" in str(error) and unknown:
                raise lacking from error
            raise


def by_keyword(function: SplitFunction, subject: str) -> KeywordSplit:
    if found := KeywordSplit.of(function):
        return found
    raise DeclarationError(
        f"{subject} is called by keyword, so it must take t, and may require no other arguments than "
        f"{', '.join(KEYWORDS[1:])}. Fix any others with functools.partial; a function of the tensor and the "
        "LoadConfig goes to AtomicWeight"
    )


def in_either_style(function: SplitFunction, subject: str) -> KeywordSplit | SplitFunction:
    return KeywordSplit.of(function) or (function if takes_two_arguments(function) else by_keyword(function, subject))


def takes_two_arguments(function: SplitFunction) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # A built-in function does not say.
        pass
    return True


def _parameters(function: SplitFunction) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _values(options: LoadConfig, config: ModelConfig | None) -> dict[str, int | None]:
    parts = mesh_of(options).parts
    values: dict[str, int | None] = {keyword: getattr(config, field, None) for keyword, field in _SIZES.items()}
    for kind, (size, rank) in _MESH.items():
        values[size], values[rank] = parts[kind].size, parts[kind].rank
    return values | {"bits": _bits((config and config.quantization_config) or {})}


def _bits(quantization: Mapping[str, Any]) -> int | None:
    """The width of the checkpoint's weights, if its config states one for all."""
    if not quantization:
        return _UNQUANTIZED_BITS
    groups = quantization.get("config_groups")
    schemes = [g.get("weights") for g in groups.values() if isinstance(g, Mapping)] if isinstance(groups, dict) else []
    stated = [quantization.get("bits"), quantization.get("w_bit")]
    stated += [scheme.get("num_bits") for scheme in schemes if isinstance(scheme, Mapping)]
    stated += [bits for bits in (4, 8) if quantization.get(f"load_in_{bits}bit")]
    stated += [bits for bits in (4, 8) if str(quantization.get("quant_method")).endswith(f"fp{bits}")]
    widths = {bits for bits in stated if type(bits) is int}
    return widths.pop() if len(widths) == 1 else None
