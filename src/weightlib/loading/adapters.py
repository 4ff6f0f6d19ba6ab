"""Loads a rank's share of several adapters for a whole model, unmerged."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

from typing_extensions import Unpack

from weightlib.checkpoint import Source
from weightlib.errors import ConfigError, Problems, at_resource_limits
from weightlib.keywords import LoadOptions
from weightlib.loading.group import lone_executor
from weightlib.loading.lora_share import LoraShare, read_factors, read_replacements
from weightlib.loading.lora_slots import LoraBuffers, fill_slots
from weightlib.lora.option import Adapter
from weightlib.options import NO_FAMILY, LoadConfig, resolve_options
from weightlib.planner.model import bind_model
from weightlib.planner.resolving import plan_of, resolve_whole
from weightlib.planner.unmerged import UnmergedPlan, open_unmerged


@at_resource_limits()
def load_lora(
    source: Source,
    adapters: Mapping[str, Source | Adapter] | Sequence[str],
    config: LoadConfig | None = None,
    *,
    into: LoraBuffers | None = None,
    slots: Mapping[str, int] | None = None,
    **options: Unpack[LoadOptions],
) -> dict[str, LoraShare]:
    """Each adapter's factors, sharded and named as `load` with the same options shards and names the weights.

    `adapters` maps names to sources, or lists names that the checkpoint has registered. Of the model in `source`,
    only headers are read, and the tensors that an adapter replaces.

    `into` has a server's stacked buffers, as {module: (A, B)} or {module: {segment: (A, B)}}, and `slots` gives
    each adapter's index on their first axis. That slot of every buffer is written, with the scale folded into B.
    """
    config = resolve_options(config, options)
    checkpoint = resolve_whole(source, config)
    if isinstance(adapters, list | tuple) and all(isinstance(name, str) for name in adapters):
        adapters = {name: name for name in adapters}
    if not isinstance(adapters, Mapping) or not adapters:
        raise ConfigError("load_lora needs its adapters by name. Pass {'name': source}, or a list of registered names")
    if config.family == NO_FAMILY:
        raise ConfigError("family='none' loads tensors as stored, so it cannot match an adapter: leave it out")
    plans, problems = {}, Problems()
    for name, named in adapters.items():
        with problems.collect():
            # One walk each, since an adapter may bring its own vocabulary.
            adapter = open_unmerged(checkpoint, named)
            plans[name] = UnmergedPlan(adapter, bind_model(checkpoint, config, [adapter]))
    problems.raise_any()
    executor = lone_executor(config, config.progress)
    base = cache(partial(plan_of, checkpoint, config))
    replaced = {name: read_replacements(plan, base, executor) for name, plan in plans.items()}
    if into is None and slots is None:
        factors = {name: read_factors(plan, executor) for name, plan in plans.items()}
    else:
        factors = fill_slots(plans, into, slots, executor)
    return {name: LoraShare(factors[name], replaced[name], plan.replaced.share.vocab) for name, plan in plans.items()}
