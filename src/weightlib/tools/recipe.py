"""The config of a synthesized model: read, changed, and spelt so that transformers builds the same model."""

import difflib
import os
from collections.abc import Iterable, Mapping
from itertools import cycle, islice
from typing import Any

from weightlib.checkpoint import ConfigSource, ModelConfig, open_folder
from weightlib.checkpoint.config import text_section, to_model_config
from weightlib.errors import ConfigError
from weightlib.tools.declared import family_of
from weightlib.tools.settings import merged, read_settings
from weightlib.weights.family import find_family


def recipe(like: ConfigSource | None, changes: Mapping[str, Any], text_only: bool) -> dict[str, Any]:
    raw = _changed(_language_model(_read_config(like), text_only), changes)
    family = family_of(to_model_config(raw))
    if family.is_wrapped:
        raise ConfigError(f"the config of {raw.get('model_type')} names a tower: pass its language model's alone")
    # To transformers, "gemma3" is the multimodal model.
    if (text_type := f"{raw.get('model_type')}_text") in family.model_types and like is None:
        raw["model_type"] = text_type
    return raw


def with_heads_stated(raw: dict[str, Any], config: ModelConfig, names: Iterable[str]) -> dict[str, Any]:
    """Where a config is silent on these, transformers has a different default for each model type."""
    if not any(".k_proj." in name for name in names):
        return raw
    return raw | {key: getattr(config, key) for key in ("num_key_value_heads", "head_dim") if raw.get(key) is None}


def is_config_file(like: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.expanduser(like)) or str(like).endswith((".yaml", ".yml"))


def _read_config(like: ConfigSource | None) -> dict[str, Any]:
    if like is None:
        raw: dict[str, Any] | None = {"model_type": "llama"}
    elif not isinstance(like, str | os.PathLike):
        config = to_model_config(like)
        raw = config.raw or config.model_dump(exclude={"raw", "dtype", "text_model_type"}, exclude_none=True)
    elif is_config_file(like):
        raw = read_settings(like)
    else:
        folder, filename = open_folder(like, None)
        raw = folder.read_json(filename or "config.json")
        if raw is None:
            raise ConfigError(f"{folder.name} has no config.json: pass a model's config or folder")
    return raw or {}


def _language_model(raw: dict[str, Any], text_only: bool) -> dict[str, Any]:
    text = text_section(raw)
    if text is raw:
        return raw
    if not text_only:
        raise ConfigError(
            f"{raw.get('model_type')} is multimodal, and no family declares a tower's shapes: "
            "pass text_only (--text-only) to write its language model alone"
        )
    shared: dict[str, Any] = {key: raw[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if key in raw}
    defaults = family_of(to_model_config(raw)).nested_defaults
    own = {key: value for key, value in text.items() if value is not None or key not in shared}
    return {"model_type": raw.get("model_type"), **defaults, **shared, **own}


def _changed(raw: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    family = find_family(ModelConfig(model_type=str(changes.get("model_type", raw.get("model_type")))))
    own = family.size_keys if family else {}
    changed = merged(raw, {_spelling(raw, key if key in raw else own.get(key, key)): changes[key] for key in changes})
    before, after = (ModelConfig.from_dict(config).num_hidden_layers for config in (raw, changed))
    if before and after:
        # transformers refuses a list that has no entry for each layer.
        for key, value in raw.items():
            if key.endswith("layer_types") and key not in changes and isinstance(value, list) and len(value) == before:
                changed[key] = list(islice(cycle(value), after))
    return changed


def _spelling(raw: Mapping[str, Any], key: str) -> str:
    """The key under which the config already states a size, so that it does not come to state two."""
    if key in raw:
        return key
    if key not in ModelConfig.model_fields and not _size_named(key):
        if near := difflib.get_close_matches(key, ModelConfig.model_fields, n=1, cutoff=0.9):
            raise ConfigError(f"unknown model key {key!r} (did you mean {near[0]!r}?)")
        return key
    size = _size_named(key)
    return next((own for own in raw if size and _size_named(own) == size), key)


def _size_named(key: str) -> str | None:
    """The field of `ModelConfig` that a key is a spelling of."""
    if key in ("quantization_config", "compression_config"):
        return None
    config = ModelConfig.from_dict({key: 1})
    return next((name for name, value in config if type(value) is int), None)
