"""Loads a rank's share of several adapters for a whole model, unmerged."""

from collections.abc import Mapping, Sequence
from typing import Any

from weightlib.checkpoint import Source, open_checkpoint
from weightlib.errors import ConfigError, Problems
from weightlib.lora.option import Adapter
from weightlib.options import LoadConfig, resolve_options
from weightlib.planner.model import share_of, walk_model
from weightlib.planner.unmerged import LoraShare, UnmergedPlan, open_unmerged
from weightlib.runtime.executor import Executor


def load_lora(
    source: Source,
    adapters: Mapping[str, Source | Adapter] | Sequence[str],
    config: LoadConfig | None = None,
    **options: Any,
) -> dict[str, LoraShare]:
    """Each adapter's factors, cut and named as `load` with the same options cuts and names the weights.

    `adapters` maps names to sources, or lists names that the checkpoint has registered. Of the model in `source`,
    only headers are read.
    """
    config = resolve_options(config, options)
    checkpoint = open_checkpoint(source, revision=config.revision)
    if isinstance(adapters, list | tuple) and all(isinstance(name, str) for name in adapters):
        adapters = {name: name for name in adapters}
    if not isinstance(adapters, Mapping) or not adapters:
        raise ConfigError("load_lora needs its adapters by name. Pass {'name': source}, or a list of registered names")
    plans, problems = {}, Problems()
    for name, named in adapters.items():
        with problems.collect():
            # One walk each, since an adapter may bring its own vocabulary.
            adapter = open_unmerged(checkpoint, named)
            planner, _, layers, _ = walk_model(checkpoint, config, [adapter])
            plans[name] = UnmergedPlan(adapter, planner), share_of(planner, layers).vocab
    problems.raise_any()
    executor = Executor(config.reader, config.progress)
    return {name: plan.run(executor, vocab) for name, (plan, vocab) in plans.items()}
