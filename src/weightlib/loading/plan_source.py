"""From a source to its plan."""

from dataclasses import replace

from weightlib.checkpoint import Checkpoint, ModelConfig, Presharded, Source, open_checkpoint
from weightlib.options import LoadConfig
from weightlib.planner.model import PlannedModel, plan_model, unwrapped


def plan_source(
    source: Source, options: LoadConfig, fallback: ModelConfig | None = None
) -> tuple[Checkpoint, PlannedModel]:
    """`fallback` is the config for a source that has none of its own."""
    try:
        checkpoint = open_checkpoint(source, revision=options.revision)
    except Presharded as found:
        # Imported here, since its schemas would slow every other program's start.
        from weightlib.planner.presharded import plan_presharded

        return plan_presharded(found.folder, options)
    if checkpoint.config is None and fallback is not None:
        checkpoint = replace(checkpoint, config=fallback)
    checkpoint = unwrapped(checkpoint)
    return checkpoint, plan_model(checkpoint, options)
