"""New values at the same addresses."""

import functools
import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from weightlib.checkpoint import Checkpoint, ModelConfig, Source, StoredTensor, open_checkpoint
from weightlib.errors import CheckpointError, ConfigError, at_resource_limits
from weightlib.keywords import ReloadOptions
from weightlib.lazy.feed import Feed
from weightlib.lazy.storage import Pieces
from weightlib.loading.base import Base, pinned_adapters
from weightlib.loading.group import LoadGroup
from weightlib.loading.incoming_config import check_same_meaning
from weightlib.loading.incoming_names import Spellings
from weightlib.loading.incoming_stream import IncomingStream, Stream
from weightlib.loading.resident import Resident
from weightlib.loading.staging import StagedUpdate, StagingArea
from weightlib.loading.update import Update
from weightlib.loading.write_plan import WritePlan
from weightlib.lora.option import open_adapters
from weightlib.options import NO_FAMILY, LoadConfig, shards_anything
from weightlib.planner.absent import check_index
from weightlib.planner.model import bind_model
from weightlib.planner.planner import Planner, with_quantization
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.resolving import plan_of, resolve
from weightlib.weights.contents import is_ordinary_float
from weightlib.weights.quant import QuantConfig


class ReceiverPlan(WritePlan):
    """Serves every transfer for which the senders hold the same tensors in the same way."""

    def __init__(self, resident: Resident, plan: RankPlan, source: Checkpoint) -> None:
        super().__init__(resident, replace(plan, checkpoint=replace(plan.checkpoint, feed=None)))
        self._tensors, self._config = source.tensors, source.config

    def is_for(self, source: Checkpoint) -> bool:
        # Values that were read while planning may have changed since.
        has_values = self.plan.read_early or self.plan.input_scales.groups
        return source.tensors is self._tensors and source.config is self._config and not has_values


def reload(
    resident: Resident, source: Source | Stream | None, partial: bool, changes: Mapping[str, Any], group: LoadGroup
) -> int:
    """Bring the resident tensors to `source`, under the changed options. Returns the bytes read."""
    stream = _as_stream(source)
    with stream.drained_on_failure() if stream else nullcontext(), resident.destination.updating():
        bytes_read, remember = _update(resident, stream or source, partial, changes, group, None)
        remember()
    return bytes_read


def stage(
    resident: Resident,
    source: Source | Stream | None,
    partial: bool,
    changes: Mapping[str, Any],
    group: LoadGroup,
    on_commit: Callable[[int, float], None],
) -> StagedUpdate:
    """`reload`, into copies. `on_commit` will be called with the bytes read, and the seconds that both steps took."""
    started, stream = time.perf_counter(), _as_stream(source)
    with (
        stream.drained_on_failure() if stream else nullcontext(),
        resident.destination.unchanging(),
        at_resource_limits(),
    ):
        area = StagingArea(resident.destination)
        try:
            bytes_read, remember = _update(resident, stream or source, partial, changes, group, area)
            seconds, copies = time.perf_counter() - started, area.copies
        finally:
            area.let_go()

        def finish(pause: float) -> None:
            remember()
            on_commit(bytes_read, seconds + pause)

        return StagedUpdate(resident, copies, finish)


def _as_stream(source: object) -> IncomingStream | None:
    return None if source is None or isinstance(source, str | os.PathLike | Mapping | Feed) else IncomingStream(source)


def _update(
    resident: Resident,
    source: Any,
    partial: bool,
    changes: Mapping[str, Any],
    group: LoadGroup,
    area: StagingArea | None,
) -> tuple[int, Callable[[], None]]:
    """Write the tensors, or their copies. Returns the bytes read, and what to call once the values are live."""
    with group.transfer():
        with group.together():
            options = _changed_options(resident, changes)
            source = source.checkpoint if isinstance(source, Feed) else source
            update = _prepare(resident, source, partial, options, changes)
            if area is not None:
                update.divert(area)
        executor = group.executor(update.write_plan.plan, update.source)
        with group.together():
            if isinstance(source, IncomingStream):
                update.stream(source, partial)
            else:
                update.write_remaining(executor)
    remember = functools.partial(
        _remember,
        resident,
        update.write_plan,
        update.base,
        update.replaced,
        update.input_scales,
        options,
        keeps_adapters="lora" not in changes,
    )
    return executor.bytes_read + update.lone_executor.bytes_read, remember


def _prepare(
    resident: Resident,
    source: Source | IncomingStream | None,
    partial: bool,
    options: LoadConfig,
    changed: Collection[str],
) -> Update:
    """Open and match all that can be before a stream is drawn from."""
    if "lora" not in changed and resident.adapters:
        options = options.replace(lora=resident.adapters)  # The one that was loaded, whatever is at its path now.
    whole = None if isinstance(source, IncomingStream) else source
    if whole is None or partial or _needs_rounding(resident.base, whole, options):
        return _update_by_name(resident, source, partial, options, changed)
    received = whole if isinstance(whole, Checkpoint) and whole.feed is not None else None
    last = resident.cached_plan
    if received is not None and not changed and isinstance(last, ReceiverPlan) and last.is_for(received):
        return Update(resident, last, range(len(last.writes)), resident.base)
    resolved = resolve(whole, options, resident.model_config)
    if isinstance(resolved, Checkpoint) and not {*changed} - {"revision"} and _is_like_base(resolved, resident):
        write_plan = _plan_on_base(resident, options, is_changed=False, by_name=False)
        update = Update(resident, write_plan, range(len(write_plan.writes)), resident.base)
        update.replace_all(resolved, whole)
        return update
    plan = plan_of(resolved, options)
    try:
        write_plan = WritePlan(resident, plan) if received is None else ReceiverPlan(resident, plan, received)
    except CheckpointError:
        # Outputs in this layout take their names from the source, and a trainer stacks what the files held apart.
        keeps_config = not plan.checkpoint.files or _describe_one_model(plan.model_config, resident.model_config)
        if options.layout == "checkpoint" and resident.base is not None and keeps_config:
            with suppress(CheckpointError):
                return _update_by_name(resident, whole, partial, options, changed)
        raise
    base = Base(plan, whole) if plan.rank_files is None else None
    return Update(resident, write_plan, range(len(write_plan.writes)), base)


def _is_like_base(checkpoint: Checkpoint, resident: Resident) -> bool:
    """Whether planning it would give the base's plan again, but for where the tensors are."""
    base = resident.base
    if base is None or not base.has_reusable_plan or checkpoint.feed is not None or checkpoint.pieces:
        return False
    if resident.options.family == NO_FAMILY or _shapes_and_dtypes(checkpoint) != _shapes_and_dtypes(base.headers):
        return False
    new, old = with_quantization(checkpoint.config, QuantConfig.from_checkpoint(checkpoint)), base.headers.config
    return (new and dict(new)) == (old and dict(old))  # Not the models themselves, which know their files' names.


def _shapes_and_dtypes(checkpoint: Checkpoint) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.tensors.items()}


def _describe_one_model(*configs: ModelConfig | None) -> bool:
    """However they are spelt."""
    first, second = (c and (c.model_dump(exclude={"raw", "dtype"}), c.rope_parameters) for c in configs)
    return first == second


def _update_by_name(
    resident: Resident,
    source: Source | IncomingStream | None,
    partial: bool,
    options: LoadConfig,
    changed: Collection[str],
) -> Update:
    """An update that is planned on the base's headers."""
    write_plan = _plan_on_base(resident, options, bool({*changed} - {"revision"}), by_name=source is not None)
    update = Update(resident, write_plan, write_plan.outdated(resident, "lora" in changed), resident.base)
    if source is not None and not isinstance(source, IncomingStream):
        incoming = open_checkpoint(source, revision=options.revision)
        check_index(incoming, resident.model_config, options)
        update.receive(incoming, source)
        check_same_meaning(incoming, write_plan.plan.checkpoint, update.replaced.keys(), options)
        if not partial:
            update.require_all()
    return update


def _changed_options(resident: Resident, changes: Mapping[str, Any]) -> LoadConfig:
    changeable = ReloadOptions.__optional_keys__
    if fixed := sorted(changes.keys() - changeable):
        raise ConfigError(f"reload cannot change {', '.join(fixed)}, only {', '.join(sorted(changeable))}")
    if resident.post_process is not None:
        resident.post_process.check()
    # Defaults are spelt out, or a pre-sharded source would put its own options in their place.
    held = {name: value for name, value in resident.options if name != "lora"}
    # A mapped tensor's pages become the process's own as they are written.
    options = resident.options.replace(**{**held, "revision": None, "mmap": False, **changes})
    if options.layout == "checkpoint" and options.expert_placement != resident.options.expert_placement:
        raise ConfigError("a new expert_placement needs layout='fused', whose names stay when experts move")
    return options


def _plan_on_base(resident: Resident, options: LoadConfig, is_changed: bool, by_name: bool) -> WritePlan:
    """A plan on the base's headers, which serves any stream or partial update."""
    base, cached = resident.base, resident.cached_plan
    if base is None:
        raise ConfigError("these weights came from a pre-sharded folder, so reload needs a complete source")
    if isinstance(cached, WritePlan) and cached.base and not is_changed and (cached.spellings or not by_name):
        return cached
    if isinstance(cached, RankPlan) and not is_changed and not by_name:
        return WritePlan(resident, cached, base)
    options = options.replace(revision=None)
    planner = None if options.family == NO_FAMILY else bind_model(base.headers, options, open_adapters(options.lora))
    if planner and by_name and (head := _copy_of_embedding(resident, base, planner)):
        # Updating either name then updates both.
        base.forget(head)
        resident.cached_plan = None
        planner = bind_model(base.headers, options, open_adapters(options.lora))
    plan = planner.plan() if planner else plan_of(base.headers, options)
    return WritePlan(resident, plan, base, Spellings(base.headers, planner) if by_name else None)


def _copy_of_embedding(resident: Resident, base: Base, planner: Planner) -> str | None:
    """The name of a tied head that is stored too, and equal."""
    modules = (bound.first.stored for bound in planner.bound)
    tied = [stored.label() for stored in modules if stored.info.ties and not stored.borrowed_from and stored.header()]
    if len(tied) != 2 or not planner.applies_ties:
        return None
    # Where this rank holds all of both, the load has already compared them.
    was_compared = resident.shared and not resident.adapters and not shards_anything(resident.options)
    return tied[1] if was_compared or base.are_equal(*tied) else None


def _remember(
    resident: Resident,
    write_plan: WritePlan,
    base: Base | None,
    replaced: Mapping[str, StoredTensor],
    input_scales: Mapping[str, list[float] | None],
    options: LoadConfig,
    keeps_adapters: bool,
) -> None:
    resident.updates += 1
    plan = write_plan.plan
    if base is not resident.base:
        # The outputs' records would keep the first source alive, if it was in memory.
        resident.outputs.update({name: output.without_source() for name, output in resident.outputs.items()})
    if base is not None:
        base.replaced.update(replaced)
    if write_plan.base is None:
        resident.input_scales = plan.input_scales
        resident.describe_as(write_plan.outputs)
    else:
        resident.input_scales.values.update(input_scales)
        resident.describe_as(resident.input_scales.restated(resident.outputs, input_scales))
    resident.base, resident.model_config = base, plan.model_config
    resident.share, resident.adapted = plan.share, write_plan.adapted
    resident.cached_plan = write_plan if write_plan.base or isinstance(write_plan, ReceiverPlan) else None
    resident.options = options.replace(mmap=resident.options.mmap)
    if not keeps_adapters:
        resident.adapters = pinned_adapters(plan.adapters)


def _needs_rounding(base: Base | None, source: Source, options: LoadConfig) -> bool:
    """Quantizing works in the stored dtype, so a trainer's wider floats must go through the base's plan."""
    if not (options.quantize and isinstance(source, Mapping)) or base is None:
        return False
    if isinstance(source, Checkpoint) and source.feed is not None:
        dtypes = {tensor.dtype for tensor in source.tensors.values()}
        if source.quantized_to or dtypes <= {tensor.dtype for tensor in base.headers.tensors.values()}:
            return False
    return all(is_ordinary_float(t.dtype) and not isinstance(t.storage, Pieces) for t in base.headers.values())
