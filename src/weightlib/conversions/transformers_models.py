"""Finds or builds the transformers model whose tables apply, and asks it what it keeps in float32."""

import copy
import json
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from weightlib.checkpoint import ModelConfig
from weightlib.checkpoint.wrappers import clean_name

_MOST_LAYERS = 2000


class NoModel(Exception):
    """Says why transformers cannot tell how it would hold a model."""


def model_in(module: nn.Module) -> Any:
    """The transformers model that `module` is, perhaps inside a trainer's wrappers, or `None`."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return None
    while not isinstance(module, modeling.PreTrainedModel):
        inner = [child for name, child in module.named_children() if not clean_name(f"{name}.")]
        if not inner:
            return None
        module = inner[0]
    fsdp = sys.modules.get("torch.distributed.fsdp")
    models = (part for part in module.modules() if isinstance(part, modeling.PreTrainedModel))
    if fsdp and any(isinstance(model, fsdp.FSDPModule) for model in models):
        # fully_shard swaps in classes of its own, for which transformers has no tables.
        own = next(kind for kind in type(module).__mro__ if not issubclass(kind, fsdp.FSDPModule))
        with torch.device("meta"):
            return own(copy.deepcopy(module.config))
    return module


def empty_model(config: ModelConfig | None) -> Any:
    """The model that transformers builds for `config`, on the meta device. No code from the checkpoint is run."""
    if config is None or not config.model_type:
        raise NoModel("the model's config has no model_type")
    if (config.num_hidden_layers or 0) > _MOST_LAYERS:
        raise NoModel(f"its config has {config.num_hidden_layers} layers")
    try:
        import transformers.conversion_mapping  # noqa: F401
    except ImportError:
        raise NoModel("transformers 5 is not installed: pip install 'transformers>=5'") from None
    settings = {key: value for key, value in config.raw.items() if key != "quantization_config"}
    return _built(config.model_type, json.dumps(settings, default=lambda value: str(value).removeprefix("torch.")))


@lru_cache(maxsize=2)  # A server loads many adapters for one model.
def _built(model_type: str, settings: str) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    if model_type not in transformers.CONFIG_MAPPING:
        raise NoModel(f"transformers {transformers.__version__} does not know the model type {model_type!r}")
    usual = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    )
    try:
        # transformers saves infinity as {"__float__": "Infinity"}.
        raw = json.loads(settings, object_hook=lambda own: float(own["__float__"]) if "__float__" in own else own)
        names = [*(raw.get("architectures") or ()), *(classes.get(model_type) for classes in usual)]
        kinds = (getattr(transformers, name, None) for name in names if isinstance(name, str))
        kind = next(k for k in kinds if isinstance(k, type) and issubclass(k, transformers.PreTrainedModel))
        config = transformers.CONFIG_MAPPING[model_type].from_dict(raw)
        # Others may name kernels to download.
        config._attn_implementation = config._experts_implementation = "eager"
        with torch.device("meta"):
            return kind(config)
    except Exception as error:  # Each model checks its config in its own way.
        raise NoModel(f"transformers cannot build a {model_type} from this config ({error!r:.200})") from error


def kept_in_float32(model: Any, dtype: torch.dtype) -> Callable[[str], object]:
    """Whether `from_pretrained(dtype=dtype)` would hold the tensor of this name in float32."""
    patterns = list(model._get_dtype_plan(dtype)) if hasattr(model, "_get_dtype_plan") else []
    if not patterns:
        return lambda name: False
    from transformers.core_model_loading import build_glob_alternation

    return build_glob_alternation(patterns)[0].search  # type: ignore[no-any-return]
