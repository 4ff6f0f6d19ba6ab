"""The entry points for whole models. Each is `resolve`, then a plan, then a destination."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import nn
from typing_extensions import Unpack

from weightlib.checkpoint import Source
from weightlib.errors import ConfigError
from weightlib.keywords import FillOptions, LoadOptions
from weightlib.loading.group import LoadGroup, asked_device
from weightlib.loading.live_module import updating_module
from weightlib.loading.module_fill import FillReport, ModuleFill, plan_for_module
from weightlib.loading.plan import Plan, load_weights
from weightlib.loading.result import Weights
from weightlib.options import LoadConfig, resolve_options
from weightlib.planner.resolving import plan_of, resolve
from weightlib.weights.module import PostProcess

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def plan(source: Source, config: LoadConfig | None = None, **options: Unpack[LoadOptions]) -> Plan:
    """Work out a rank's load from headers alone. Options are `LoadConfig`'s fields, and override `config`."""
    config = resolve_options(config, options)
    return Plan(**vars(plan_of(resolve(source, config), config)))


def load(
    source: Source,
    config: LoadConfig | None = None,
    *,
    group: "ProcessGroup | None" = None,
    post_process: PostProcess | None = None,
    **options: Unpack[LoadOptions],
) -> Weights:
    """Load a rank's share of a model. Options are `LoadConfig`'s fields, and override `config`.

    With a `group`, all of its ranks must call this, and they share the reading.
    `post_process(module, tensors)` runs last, on the device, once for each module.
    """
    started, ranks = time.perf_counter(), LoadGroup(group, asked_device(config, options), source)
    with ranks.transfer():
        with ranks.together():
            planned = plan(source, config, **options)
        return load_weights(planned, ranks, post_process, started)


def load_into(
    module: nn.Module,
    source: Source,
    config: LoadConfig | None = None,
    *,
    group: "ProcessGroup | None" = None,
    rename: Callable[[str], str] | None = None,
    ignore: str | Sequence[str] = (),
    **options: Unpack[FillOptions],
) -> FillReport:
    """Write a rank's share into a module's parameters and buffers, keeping its ties and its dtypes.

    Tensors on the meta device are made on `device`, in `dtype` if given. Allocated ones keep their addresses, but for
    two cases that give a warning: a tie that the values break, and half precision where transformers needs float32.
    `rename` turns an output's name into the module's. `ignore` has regular expressions, searched for in the names
    of tensors to leave out and of parameters to leave unfilled. A failure after the first write raises
    `StaleWeightsError`.
    """
    started, ranks = time.perf_counter(), LoadGroup(group, asked_device(config, options), source)
    with ranks.transfer(), ranks.together():
        if not isinstance(module, nn.Module):
            raise ConfigError(f"load_into takes an nn.Module and then a source, not a {type(module).__name__}")
        config = resolve_options(config, options)
        config = config.replace(ignore=(*config.ignore, *LoadConfig(ignore=ignore).ignore))
        with updating_module(module) as live:
            fill = ModuleFill(live, plan_for_module(module, source, config), rename)
            return fill.run(ranks, started)
