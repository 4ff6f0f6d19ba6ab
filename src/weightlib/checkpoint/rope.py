"""A config's rotary settings, from any of their spellings into that of transformers 5."""

from collections.abc import Callable, Mapping
from typing import Any

#: Where older configs keep what now goes inside `rope_parameters`.
_OUTER_KEYS = {
    "rope_theta": ("rope_theta", "rotary_emb_base", "rotary_base", "global_rope_theta", "attn_config.rope_theta"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct", "rope_pct"),
}
_SLIDING_THETA = ("rope_local_base_freq", "local_rope_theta", "swa_rope_theta")
_RENAMED_TYPES = {"su": "longrope", "mrope": "default"}
_STRETCHING_TYPES = ("llama3", "yarn", "longrope")

#: Gives the value of the first of some spellings that has one.
Lookup = Callable[[tuple[str, ...]], Any]


def rope_parameters(find: Lookup, head_dim: int | None) -> dict[str, Any] | None:
    stated = [value for key in ("rope_parameters", "rope_scaling") if isinstance(value := find((key,)), Mapping)]
    inner = {key: value for section in stated for key, value in section.items()}
    if by_layer_type := {kind: value for kind, value in inner.items() if isinstance(value, Mapping)}:
        return {kind: _completed(value, find, head_dim) for kind, value in by_layer_type.items()}
    if not inner and find((*_OUTER_KEYS["rope_theta"], *_OUTER_KEYS["partial_rotary_factor"], "rotary_dim")) is None:
        return None
    usual = _completed(inner, find, head_dim)
    if (sliding_theta := find(_SLIDING_THETA)) is None:
        return usual
    return {"full_attention": usual, "sliding_attention": _completed({"rope_theta": sliding_theta}, find, head_dim)}


def _completed(inner: Mapping[str, Any], find: Lookup, head_dim: int | None) -> dict[str, Any]:
    found = {key: find(spellings) for key, spellings in _OUTER_KEYS.items()}
    if found["partial_rotary_factor"] is None and head_dim and isinstance(rotated := find(("rotary_dim",)), int):
        found["partial_rotary_factor"] = rotated / head_dim
    found |= {key: value for key, value in inner.items() if value is not None}
    # Meta's params.json only says that it scales.
    old_name = found.pop("type", "llama3" if find(("use_scaled_rope",)) else "default")
    kind = str(found.get("rope_type", old_name))
    found["rope_type"] = _RENAMED_TYPES.get(kind, kind)
    if found["rope_type"] in _STRETCHING_TYPES:
        # Phi-3 states it beside the rest, and transformers lets that one count.
        key = "original_max_position_embeddings"
        found[key] = find((key,)) or found.get(key)
    return {key: value for key, value in found.items() if value is not None}
