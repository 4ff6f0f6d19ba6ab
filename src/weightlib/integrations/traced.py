"""Fills a module through its own `load_weights`, reading only what that keeps."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from torch import nn
from typing_extensions import Unpack

from weightlib.checkpoint import Source
from weightlib.errors import ConfigError
from weightlib.integrations.engine_plan import plan_for_engine
from weightlib.integrations.engine_run import LoadWeights, TraceReport, device_of, writing
from weightlib.integrations.gaps import check_gaps
from weightlib.keywords import LoadOptions
from weightlib.loading.group import LoadGroup
from weightlib.loading.live_module import updating_module
from weightlib.options import LoadConfig, resolve_options

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def load_traced(
    module: nn.Module,
    source: Source,
    config: LoadConfig | None = None,
    *,
    load_weights: LoadWeights | None = None,
    allow_unfilled: str | Collection[str] = (),
    trace: bool = True,
    group: "ProcessGroup | None" = None,
    **options: Unpack[LoadOptions],
) -> TraceReport:
    """Fill an engine's module through `load_weights(pairs)`, by default the module's own method.

    A parameter left unfilled is an error, unless a regular expression in `allow_unfilled` is found in its
    name. `trace=False` hands the engine real tensors. With a `group`, all of its ranks must call this, and they
    share the reading. Other options are those of `load`.
    """
    ranks = LoadGroup(group, device_of(module.parameters()), source)
    with ranks.transfer(), ranks.together():
        config = resolve_options(config, options)
        if config.device.type != "cpu":
            raise ConfigError("device does not apply here, since the module's parameters have theirs. Leave it out")
        if group is not None and not trace:
            raise ConfigError("only a traced load can share its reading. Leave out group, or trace=False")
        load_weights = load_weights or getattr(module, "load_weights", None)
        if load_weights is None:
            raise ConfigError(
                f"{type(module).__name__} has no load_weights method. Pass load_weights=, or use load_into"
            )
        plan = plan_for_engine(source, config)
        # As in `load_into`, what is ignored need not be filled.
        allowed = [*([allow_unfilled] if isinstance(allow_unfilled, str) else allow_unfilled), *config.ignore]
        with (
            updating_module(module) as live,
            ranks.transfer(),
            writing(live.destination, [plan], ranks, trace=trace) as run,
        ):
            check_gaps(run.call(module, load_weights), plan.checkpoint, allowed)
    return run.report()
