"""Decides whether a load can do without the tensors that an index lists and no shard holds."""

import re

from weightlib.checkpoint import Checkpoint, ModelConfig
from weightlib.options import LoadConfig
from weightlib.weights.family import find_family
from weightlib.weights.names import any_of


def check_index(checkpoint: Checkpoint, config: ModelConfig | None, options: LoadConfig) -> None:
    """Before any declaration is bound, since a bias or a scale that is optional would not be missed."""
    if not checkpoint.absent:
        return
    patterns = list(options.ignore)
    if config is not None and (kind := find_family(config, options.family)):
        family = kind(config)
        patterns += family.ignored()
        patterns += [f"^{re.escape(tower)}" for tower in family.towers if not options.vision]
        # safetensors stores one of two tied weights, and some savers list both.
        infos = (info for w in family.outputs() for leaf in w.get_components() for info in leaf.declaration.weights)
        patterns += [f"^{re.escape(name)}$" for info in infos if info.ties for name in info.spellings]
    checkpoint.check_index(any_of(patterns))
