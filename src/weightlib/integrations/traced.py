"""Fills a module through its own `load_weights`, reading only what that keeps."""

import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import nn
from typing_extensions import Unpack

from weightlib.checkpoint import Checkpoint, Source
from weightlib.checkpoint.patterns import matches
from weightlib.collector import collector_paused
from weightlib.errors import CheckpointError, ConfigError, DeclarationError, WeightlibError
from weightlib.integrations.engine_plan import plan_for_engine
from weightlib.integrations.iterator import stream
from weightlib.integrations.tracing.layout import is_dense
from weightlib.integrations.tracing.placeholder import Placeholder, lacks_memory
from weightlib.integrations.tracing.tracer import Tracer
from weightlib.integrations.tracing.writes import Writes
from weightlib.keywords import LoadOptions
from weightlib.loading.group import lone_executor
from weightlib.loading.live_module import LiveModule, updating_module
from weightlib.options import LoadConfig, resolve_options
from weightlib.planner.outputs import Output
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.resolving import plan_of

LoadWeights: TypeAlias = Callable[[Iterable[tuple[str, torch.Tensor]]], object]

#: What engines raise for a name or a shape that they do not expect.
_REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, ValueError)


@dataclass(frozen=True)
class TraceReport:
    """What became of each tensor that the engine was offered."""

    #: Only the parts that the engine copied were read, straight into place.
    traced: tuple[str, ...]
    #: Read as real tensors, each with the operator that needed its values.
    fallbacks: Mapping[str, str]
    #: Never read: another rank's, or of no use to the engine.
    unread: tuple[str, ...]
    bytes_read: int
    seconds: float

    def __str__(self) -> str:
        text = f"read {self.bytes_read:,} bytes in {self.seconds:.2f} s: {len(self.traced)} tensors traced"
        text += f", {len(self.unread)} not needed, {len(self.fallbacks)} read as real tensors"
        kinds = Counter((re.sub(r"\.\d+\.", ".*.", name), why) for name, why in self.fallbacks.items())
        return text + "".join(f"\n  {count} x {name} ({why})" for (name, why), count in kinds.items())


class Gap(NamedTuple):
    """A parameter that the engine did not write all of."""

    name: str
    #: The fraction that it did write.
    written: float
    #: Whether an engine may leave it so even with a complete checkpoint, as it does padding.
    may_be_spare: bool


def load_traced(
    module: nn.Module,
    source: Source,
    config: LoadConfig | None = None,
    *,
    load_weights: LoadWeights | None = None,
    allow_unfilled: str | Collection[str] = (),
    trace: bool = True,
    **options: Unpack[LoadOptions],
) -> TraceReport:
    """Fill an engine's module through `load_weights(pairs)`, by default the module's own method.

    A parameter left unfilled is an error, unless a regular expression in `allow_unfilled` is found in its
    name. `trace=False` hands the engine real tensors. Other options are those of `load`.
    """
    config = resolve_options(config, options)
    if config.device.type != "cpu":
        raise ConfigError("device does not apply here, since the module's parameters have theirs. Leave it out")
    load_weights = load_weights or getattr(module, "load_weights", None)
    if load_weights is None:
        raise ConfigError(f"{type(module).__name__} has no load_weights method. Pass load_weights=, or use load_into")
    plan = plan_for_engine(source, config)
    # As in `load_into`, what is ignored need not be filled.
    allowed = [*([allow_unfilled] if isinstance(allow_unfilled, str) else allow_unfilled), *config.ignore]
    with updating_module(module) as live:
        report, gaps = run_engine(live, load_weights, [plan], trace)
        check_gaps(gaps, plan.checkpoint, allowed)
    return report


def run_engine(
    live: LiveModule, load_weights: LoadWeights, plans: Sequence[RankPlan], trace: bool
) -> tuple[TraceReport, list[Gap]]:
    """Hand the engine the plans' outputs, as one stream."""
    started = time.perf_counter()
    module, config = live.module, plans[0].config
    executor = lone_executor(config)
    live.destination.check([check for plan in plans for check in plan.data_checks], (), executor)
    tracer = Tracer(Writes([*module.parameters(), *module.buffers()], executor), executor)
    outputs = (output for plan in plans for output in plan.each_output(executor))
    pairs = _placeholders(outputs, tracer) if trace else stream(outputs, executor, config.device)
    offered: list[str] = []

    def handed() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in pairs:
            offered.append(name)
            yield name, tensor

    try:
        with collector_paused(), torch.no_grad(), tracer.watching():
            loaded = load_weights(handed())
    except (WeightlibError, torch.OutOfMemoryError):
        raise
    except _REFUSALS as error:
        raise CheckpointError(
            f"{type(module).__name__} refused the checkpoint at {offered[-1] if offered else 'its start'}: "
            f"{type(error).__name__}: {error}. Check that the files belong to this model and config"
            + ("; if they do, load with trace=False" if trace else "")
        ) from error
    finally:
        for name, tensor in live.destination.tensors.items():
            if tracer.writes.bytes_written(tensor):
                live.destination.mark(name)
    tracer.finish()
    _replace_kept_placeholders(module, tracer)

    fallbacks = dict(tracer.fallbacks) if trace else dict.fromkeys(offered, "trace=False")
    report = TraceReport(
        tuple(name for name in offered if name in tracer.traced and name not in fallbacks),
        fallbacks,
        tuple(name for name in offered if name not in tracer.traced and name not in fallbacks),
        executor.bytes_read,
        time.perf_counter() - started,
    )
    return report, list(_gaps(module, tracer, loaded if isinstance(loaded, Collection) else None))


def check_gaps(gaps: Sequence[Gap], checkpoint: Checkpoint, allowed: Collection[str]) -> None:
    gaps = [g for g in gaps if not any(matches(p, g.name, where="allow_unfilled", mode="search") for p in allowed)]
    if any(gap.may_be_spare for gap in gaps) and _is_complete(checkpoint):
        gaps = [gap for gap in gaps if not gap.may_be_spare]
    if gaps:
        raise CheckpointError(
            *(
                f"{f'only {written:.0%} of {name} was' if written else f'{name} was not'} filled from "
                f"{checkpoint.name}. Check that the files are complete and belong to this model, "
                "or name the parameter in allow_unfilled"
                for name, written, _ in gaps
            )
        )


def _placeholders(outputs: Iterable[Output], tracer: Tracer) -> Iterator[tuple[str, torch.Tensor]]:
    return ((output.name, tracer.placeholder(output)) for output in outputs)


def _gaps(module: nn.Module, tracer: Tracer, loaded: Collection[object] | None) -> Iterator[Gap]:
    for name, parameter in module.named_parameters():
        written = None if parameter.is_meta else tracer.writes.bytes_written(parameter)
        if written is None:
            # New memory counts as filled. Of a subclass that wraps its memory, only the engine can tell.
            if parameter.is_meta or not (is_dense(parameter) or loaded is None or name in loaded):
                yield Gap(name, 0, False)
        elif written < parameter.nbytes:
            yield Gap(name, written / parameter.nbytes, written > 0)


def _is_complete(checkpoint: Checkpoint) -> bool:
    """Whether a family that weightlib knows finds every tensor there, in the right shape."""
    try:
        return bool(plan_of(checkpoint, LoadConfig()).family_roots)
    except WeightlibError:
        return False


def _replace_kept_placeholders(module: nn.Module, tracer: Tracer) -> None:
    """An engine may keep a loaded tensor instead of copying it."""
    for path, part in module.named_modules(prefix=type(module).__name__):
        for holder in (vars(part), part._parameters, part._buffers):
            for key, kept in list(holder.items()):
                if isinstance(kept, Placeholder):
                    real = tracer.real(kept, "kept")
                    holder[key] = nn.Parameter(real, kept.requires_grad) if holder is part._parameters else real
                elif isinstance(kept, torch.Tensor) and lacks_memory(kept):
                    raise DeclarationError(
                        f"another thread of the engine set {path}.{key}.data to a loaded tensor, which cannot "
                        "be traced. Load with trace=False"
                    )
