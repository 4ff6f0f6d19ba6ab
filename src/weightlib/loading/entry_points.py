"""The entry points for whole models."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from weightlib.checkpoint import ModelConfig, Source
from weightlib.errors import ConfigError
from weightlib.loading.filling import Filling, FillReport
from weightlib.loading.group import Teamwork
from weightlib.loading.matching import Matcher
from weightlib.loading.parameters import slots_of
from weightlib.loading.plan import Plan
from weightlib.loading.plan_source import plan_source
from weightlib.loading.result import LoadStats, Weights
from weightlib.options import LoadConfig, resolve_options
from weightlib.planner.outputs import packed_modules
from weightlib.runtime.executor import Executor
from weightlib.weights.module import PostProcess

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def plan(source: Source, config: LoadConfig | None = None, **options: Any) -> Plan:
    """Work out a rank's load from headers alone. Options are `LoadConfig`'s fields, and override `config`."""
    return Plan(*plan_source(source, resolve_options(config, options)))


def load(
    source: Source,
    config: LoadConfig | None = None,
    *,
    group: "ProcessGroup | None" = None,
    post_process: PostProcess | None = None,
    **options: Any,
) -> Weights:
    """Load a rank's share of a model. Options are `LoadConfig`'s fields, and override `config`.

    With a `group`, all of its ranks must call this, and they share the reading.
    `post_process(module, tensors)` runs last, on the device, once for each module.
    """
    started = time.perf_counter()
    team = Teamwork(group)
    with team.together():
        planned = plan(source, config, **options)
    return planned._run(team, post_process, started)


def load_into(
    module: nn.Module,
    source: Source,
    config: LoadConfig | None = None,
    *,
    group: "ProcessGroup | None" = None,
    rename: Callable[[str], str] | None = None,
    ignore: str | Sequence[str] = (),
    **options: Any,
) -> FillReport:
    """Write a rank's share into a module's parameters and buffers, keeping its ties and its dtypes.

    Allocated tensors keep their addresses. Those on the meta device are made on `device`, in `dtype` if given.
    `rename` turns an output's name into the module's. `ignore` has regular expressions, searched for in the names
    of outputs to leave out and of parameters to leave unfilled.
    """
    started = time.perf_counter()
    team = Teamwork(group)
    with team.together():
        if not isinstance(module, nn.Module):
            raise ConfigError(f"load_into takes an nn.Module and then a source, not a {type(module).__name__}")
        to_dict = getattr(getattr(module, "config", None), "to_dict", None)
        fallback = ModelConfig.from_dict(to_dict()) if to_dict else None
        checkpoint, model = plan_source(source, resolve_options(config, options), fallback)
        blueprint, alone = model.blueprint, Executor(model.blueprint.options.reader)
        heads = {found.num_attention_heads for found in (checkpoint.config, fallback) if found} - {None}
        if len(heads) > 1 and blueprint.options.tp_size == 1:
            raise ConfigError(
                f"the module's config and that of {checkpoint.name} differ in num_attention_heads, "
                "which no shape shows: build the module from the checkpoint's config"
            )
        opaque = (blueprint.resolve(weight, mesh, alone) for weight, mesh in blueprint.opaque)
        outputs = blueprint.outputs | {output.name: output for output in opaque}
        slots = slots_of(module)
        matched, unused = Matcher(module, slots, rename, ignore).match(checkpoint, model, outputs)
        filling = Filling(slots, matched, blueprint.options)
    executor = team.executor(checkpoint, model)
    with team.together():
        executor.fill(blueprint.check_fills())
        executor.fill(filling.fills)
    filling.finish()
    stats = LoadStats(executor.bytes_read + alone.bytes_read, filling.bytes_kept, time.perf_counter() - started)
    return FillReport(stats, model.share, packed_modules(matched.values()), tuple(unused))
