"""Refuses an update by name whose own config gives its tensors another meaning than the loaded model's does."""

from collections.abc import Collection
from dataclasses import replace

from weightlib.checkpoint import Checkpoint
from weightlib.errors import CheckpointError
from weightlib.loading.rebuild import AFRESH
from weightlib.options import NO_FAMILY, LoadConfig, whole_model_options
from weightlib.planner.model import bind_model
from weightlib.planner.planner import with_quantization
from weightlib.weights.contents import Packed
from weightlib.weights.quant import QuantConfig


def check_same_meaning(incoming: Checkpoint, base: Checkpoint, given: Collection[str], options: LoadConfig) -> None:
    """No shape shows how attention is divided, or what a zero point counts from. `given` has the base's names."""
    if options.family == NO_FAMILY or base.config is None:
        return
    own = incoming.config
    heads = {own and own.num_attention_heads, base.config.num_attention_heads} - {None}
    if own and own.model_type == base.config.model_type and len(heads) > 1:
        raise CheckpointError(f"the config of {incoming.name} divides attention into other heads. {AFRESH}")
    settings = base.config.quantization_config
    quant = QuantConfig.from_checkpoint(incoming) if settings else None
    if quant is None or dict(quant) == settings:
        return
    # Most settings only record how the weights were made, so it is the formats that are compared.
    old = _formats(base, given, options)
    new = _formats(replace(base, config=with_quantization(base.config, quant)), given, options)
    if module := next((module for module in old if old[module] != new.get(module)), None):
        raise CheckpointError(
            f"{module} is loaded from {old[module]}, but the config of {incoming.name} says "
            f"{new.get(module, 'otherwise')}. {AFRESH}"
        )


def _formats(checkpoint: Checkpoint, given: Collection[str], options: LoadConfig) -> dict[str, str]:
    return {
        stored.label(): f"{content.format.name} {dict(content.format.params)}"
        for bound in bind_model(checkpoint, whole_model_options(options)).bound
        for stored, content, *_ in bound.modules
        if isinstance(content, Packed)
        if any(name in given for component in content.tensors for name in stored.own_names(component))
    }
