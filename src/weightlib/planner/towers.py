"""Refuses `vision=False` where no family says which tensors are the towers'."""

import re
from collections.abc import Iterable

from weightlib.checkpoint import Checkpoint
from weightlib.errors import ConfigError
from weightlib.models.task_heads import OTHER_MODALITY
from weightlib.options import LoadConfig
from weightlib.weights.names import any_of

_LAYER_NUMBER = re.compile(r"\.\d+\.")


def check_no_towers(checkpoint: Checkpoint, options: LoadConfig, undeclared: Iterable[str]) -> None:
    """Names and configs can show that there is a tower among the `undeclared` tensors, but not where it ends."""
    if options.vision:
        return
    is_ignored = any_of(options.ignore)
    names = [name for name in undeclared if not is_ignored(name)]
    found = {name[: match.end()] for name in names if (match := OTHER_MODALITY.search(name))}
    sections = checkpoint.config.raw if checkpoint.config else {}
    if not found and any(key.endswith("_config") and OTHER_MODALITY.search(key) for key in sections):
        stacks = {name[: match.start()] for name in names if (match := _LAYER_NUMBER.search(name))}
        found = stacks if len(stacks) > 1 else found
    if found:
        raise ConfigError(
            f"vision=False cannot be honoured: no family says which tensors of {checkpoint.name} are its towers', "
            f"and it has names that begin with {', '.join(sorted(found)[:6])}. List the towers and their projectors in "
            "ignore=, in place of vision=False"
        )
