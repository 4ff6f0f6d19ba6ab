"""Loads an engine's model, and later updates it so that a refused checkpoint leaves it serving."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import nn

from weightlib.checkpoint import Checkpoint
from weightlib.errors import CheckpointError
from weightlib.integrations.engine_run import EngineRun, Pairs, TraceReport, device_of, rehearsal, writing
from weightlib.integrations.gaps import Gap, check_gaps, is_complete
from weightlib.integrations.iterator import checked_outputs, stream
from weightlib.integrations.plugin.engine import Engine
from weightlib.integrations.plugin.snapshot import ModelSnapshot, tensors_of
from weightlib.lazy.tensor import Shape
from weightlib.loading.destination import Destination
from weightlib.loading.group import LoadGroup, lone_executor
from weightlib.loading.live_module import updating_module
from weightlib.planner.rank_plan import RankPlan
from weightlib.runtime.host import sharing_host

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


#: The shape and dtype of each tensor that the engine is offered.
_Offered: TypeAlias = dict[str, tuple[Shape, torch.dtype]]


class Served(NamedTuple):
    """What a model was last filled from."""

    #: The engine's own record of the source, and the loader's extra config.
    source: Any
    extra: Any
    checkpoint: Checkpoint
    offered: _Offered
    #: The names that this rank had no use for.
    unread: frozenset[str]


served: WeakKeyDictionary[nn.Module, Served] = WeakKeyDictionary()


def load_model(engine: Engine, model: nn.Module) -> TraceReport:
    """Fill a model that the engine has just built."""
    # A speculative model may be on only some of the ranks.
    name = "tp" if engine.settings.group and engine.is_draft() else engine.settings.group
    ranks = LoadGroup(engine.process_group(name) if name else None, device_of(model.parameters()))
    with sharing_host(engine.local_ranks()), ranks.together():
        plans = engine.plans(model)
        with (
            updating_module(model) as live,
            writing(live.destination, plans, ranks, trace=engine.settings.trace) as run,
        ):
            _check_gaps(engine, model, _call(engine, model, run, plans), plans)
    return _recorded(engine, model, plans, run.report())


def real_tensors(plans: Sequence[RankPlan]) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole tensors, for the parts of an engine that pick through them."""
    executor = lone_executor(plans[0].config)
    return stream(chain(*[checked_outputs(plan, executor) for plan in plans]), executor, torch.device("cpu"))


class CheckedUpdate:
    """New weights for a live model. Making one checks all that can be checked, and changes nothing."""

    def __init__(self, engine: Engine, model: nn.Module, *, collective: bool = True) -> None:
        """If it is `collective`, every rank that updates must make one, and all raise if any does."""
        self._engine, self._model = engine, model
        self._groups, is_whole = engine.updating_groups() if collective else ([], True)
        with _together(self._groups):
            self._plans = engine.plans(model)
            before, offered = served.get(model), _offered(self._plans)
            # Tensors like those that filled the model last time fill it again.
            if before is None or before.offered != offered:
                self._rehearse()
                if before is not None:
                    self._check_sizes(before, offered)
                    if not is_whole:
                        self._check_other_ranks(before.checkpoint)
            for plan in self._plans:
                executor = lone_executor(plan.config)
                executor.prepare(plan.checkpoint.files)
                executor.tensors(plan.data_checks, torch.device("cpu"))
        self._destination = Destination(dict(chain(model.named_parameters(), model.named_buffers())))

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return real_tensors(self._plans)

    def write(self, *, in_temporaries: bool = False, finish: Callable[[], None] | None = None) -> TraceReport:
        """The engine must have made the model ready for its loader. `finish` runs while the source is still open."""
        engine, model = self._engine, self._model
        # Only the TP ranks are sure to update at the same time.
        group = engine.process_group("tp") if engine.settings.group else None
        ranks = LoadGroup(group, device_of(self._destination.tensors.values()), self._plans[0].checkpoint)
        with (
            sharing_host(engine.local_ranks()),
            _together(self._groups),
            self._destination.updating(),
            ranks.transfer(),
        ):
            with writing(
                self._destination, self._plans, ranks, trace=engine.settings.trace, in_temporaries=in_temporaries
            ) as run:
                _call(engine, model, run, self._plans)
            if finish is not None:
                finish()
        return _recorded(engine, model, self._plans, run.report())

    def _rehearse(self) -> None:
        """Run the engine's loader to see what it would fill, with every write to the model left out."""
        engine, model = self._engine, self._model
        snapshot, live = ModelSnapshot(model), tensors_of(model)
        try:
            with rehearsal(live, self._plans, trace=engine.settings.trace) as run:
                run.prepare(model, partial(engine.undo_post_processing, model))
                _check_gaps(engine, model, _call(engine, model, run, self._plans), self._plans)
        finally:
            snapshot.restore()

    def _check_sizes(self, before: Served, offered: _Offered) -> None:
        """Engines take their part of a tensor that is too large, and pad one that is too small."""
        for name in sorted((offered.keys() & before.offered.keys()) - before.unread):
            new, old = offered[name][0], before.offered[name][0]
            if prod(new) != prod(old):
                raise CheckpointError(
                    f"{name} is {list(new)} in {self._plans[0].checkpoint.name}, but was {list(old)} in the model "
                    "that is served. Restart the server to change a model's sizes"
                )

    def _check_other_ranks(self, before: Checkpoint) -> None:
        """Ranks that cannot be asked would refuse a checkpoint without their tensors, so this one must too."""
        new = self._plans[0].checkpoint
        lost = before.keys() - new.keys()
        if lost and not self._engine.settings.allow_unfilled and is_complete(before) and not is_complete(new):
            raise CheckpointError(f"{new.name} lacks {min(lost)}. Check that the files are complete")


def _call(engine: Engine, model: nn.Module, run: EngineRun, plans: Sequence[RankPlan]) -> list[Gap]:
    has_written = False

    def then_write(pairs: Pairs) -> Pairs:
        """After the last tensor a loader may hand its parameters to native code, which no mode sees."""
        nonlocal has_written
        yield from pairs
        has_written = True
        run.write_waiting()

    gaps = run.call(model, lambda pairs: engine.load_weights(model, then_write(pairs), run, plans[0]))
    if not has_written:  # The loader stopped early, and the group's other ranks are waiting for this one.
        run.write_waiting()
    return gaps


def _check_gaps(engine: Engine, model: nn.Module, gaps: Iterable[Gap], plans: Sequence[RankPlan]) -> None:
    check_gaps(engine.unintended(model, gaps), plans[0].checkpoint, engine.settings.allow_unfilled)


def _offered(plans: Sequence[RankPlan]) -> _Offered:
    return {name: (output.shape, output.dtype) for plan in plans for name, output in plan.outputs.items()}


def _recorded(engine: Engine, model: nn.Module, plans: Sequence[RankPlan], report: TraceReport) -> TraceReport:
    source, unread = engine.primary_source(model), frozenset(report.unread)
    served[model] = Served(source, engine.extra, replace(plans[0].checkpoint, feed=None), _offered(plans), unread)
    return report


@contextmanager
def _together(groups: Sequence["ProcessGroup"]) -> Iterator[None]:
    """An error spreads through the first group, then from its ranks through the next."""
    with ExitStack() as stack:
        for group in reversed(groups):
            if group.size() > 1:
                stack.enter_context(LoadGroup(group).together())
        yield
