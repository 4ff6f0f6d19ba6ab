"""New values at the same addresses."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from weightlib.checkpoint import Checkpoint, Source, open_checkpoint
from weightlib.errors import ConfigError
from weightlib.keywords import ReloadOptions
from weightlib.lazy.storage import Pieces
from weightlib.loading.base import Base, pinned
from weightlib.loading.group import LoadGroup
from weightlib.loading.incoming_names import Spellings
from weightlib.loading.resident import Resident
from weightlib.loading.update import Update
from weightlib.loading.write_plan import WritePlan
from weightlib.lora.option import open_adapters
from weightlib.options import NO_FAMILY, LoadConfig, cuts_anything
from weightlib.planner.absent import check_index
from weightlib.planner.model import bind_model
from weightlib.planner.planner import Planner
from weightlib.planner.resolving import plan_of, resolve
from weightlib.weights.contents import is_ordinary_float

Stream: TypeAlias = Iterable[tuple[str, torch.Tensor]]


def reload(
    resident: Resident, source: Source | Stream | None, partial: bool, changes: Mapping[str, Any], group: LoadGroup
) -> int:
    """Bring the resident tensors to `source`, under the changed options. Returns the bytes read."""
    whole = source if isinstance(source, str | os.PathLike | Mapping) else None
    with resident.destination.updating():
        with group.together():
            options = _changed_options(resident, changes)
            update = _prepare(resident, source, partial, options, changes)
        executor = group.executor(update.write_plan.plan, update.source)
        with group.together():
            if source is not None and whole is None:
                update.stream(_checkpoints(source), partial)
            else:
                update.write_remaining(executor)
        _commit(resident, update, options, keeps_adapters="lora" not in changes)
    return executor.bytes_read + update.alone.bytes_read


def _prepare(
    resident: Resident, source: Source | Stream | None, partial: bool, options: LoadConfig, changed: Collection[str]
) -> Update:
    """Open and match all that can be before a stream is drawn from."""
    if "lora" not in changed and resident.adapters:
        options = options.replace(lora=resident.adapters)  # The one that was loaded, whatever is at its path now.
    whole = source if isinstance(source, str | os.PathLike | Mapping) else None
    if whole is not None and not partial and not _needs_rounding(resident.base, whole, options):
        plan = plan_of(resolve(whole, options, resident.model_config), options)
        write_plan = WritePlan(resident, plan)
        base = Base(plan, whole) if plan.rank_files is None else None
        return Update(resident, write_plan, range(len(write_plan.writes)), base)
    write_plan = _plan_on_base(resident, options, bool({*changed} - {"revision"}), by_name=source is not None)
    update = Update(resident, write_plan, write_plan.outdated(resident, "lora" in changed), resident.base)
    if whole is not None:
        incoming = open_checkpoint(whole, revision=options.revision)
        check_index(incoming, resident.model_config, options)
        update.receive(incoming, whole)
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
    if isinstance(cached, WritePlan) and not is_changed and (cached.spellings or not by_name):
        return cached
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
    if len(tied) != 2:
        return None
    # Where this rank holds all of both, the load has already compared them.
    was_compared = resident.shared and not resident.adapters and not cuts_anything(resident.options)
    return tied[1] if was_compared or base.are_equal(*tied) else None


def _commit(resident: Resident, update: Update, options: LoadConfig, keeps_adapters: bool) -> None:
    write_plan, base = update.write_plan, update.base
    plan = write_plan.plan
    if base is not resident.base:
        # The outputs' records would keep the first source alive, if it was in memory.
        resident.outputs.update({name: output.without_source() for name, output in resident.outputs.items()})
    if base is not None:
        base.replaced.update(update.replaced)
    if write_plan.base is None:
        resident.input_scales = plan.input_scales
        resident.describe_as(write_plan.outputs)
    else:
        resident.input_scales.values.update(update.input_scales)
        resident.describe_as(resident.input_scales.restated(resident.outputs, update.input_scales))
    resident.base, resident.model_config = base, plan.model_config
    resident.share, resident.adapted = plan.share, write_plan.adapted
    resident.cached_plan = write_plan if write_plan.base else None
    resident.options = options.replace(mmap=resident.options.mmap)
    if not keeps_adapters:
        resident.adapters = pinned(plan.adapters)


def _needs_rounding(base: Base | None, source: Source, options: LoadConfig) -> bool:
    """Quantizing works in the stored dtype, so a trainer's wider floats must go through the base's plan."""
    if not (options.quantize and isinstance(source, Mapping)) or base is None:
        return False
    return all(is_ordinary_float(t.dtype) and not isinstance(t.storage, Pieces) for t in base.headers.values())


def _checkpoints(stream: object) -> Iterator[Checkpoint]:
    problem = ConfigError(
        f"reload cannot use a {type(stream).__name__}: pass a path, a Hub id, a mapping, or (name, tensor) pairs"
    )
    if not isinstance(stream, Iterable):
        raise problem
    for pair in stream:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise problem
        yield open_checkpoint({pair[0]: pair[1]})
