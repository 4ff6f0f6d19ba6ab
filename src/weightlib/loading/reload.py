"""New values at the same addresses."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from weightlib.checkpoint import Checkpoint, Source, open_checkpoint
from weightlib.errors import ConfigError
from weightlib.loading.arrivals import without_tied_copies
from weightlib.loading.base import remembered
from weightlib.loading.group import Teamwork
from weightlib.loading.plan_source import plan_source
from weightlib.loading.resident import Resident
from weightlib.loading.update import Update
from weightlib.options import LoadConfig
from weightlib.planner.model import plan_model
from weightlib.weights.contents import is_ordinary_float

Stream: TypeAlias = Iterable[tuple[str, torch.Tensor]]
_CHANGEABLE = {"lora", "expert_placement", "revision"}


def reload(
    resident: Resident, source: Source | Stream | None, partial: bool, changes: Mapping[str, Any], team: Teamwork
) -> int:
    """Bring the resident tensors to `source`, under the changed options. Returns the bytes read."""
    whole = source if isinstance(source, str | os.PathLike | Mapping) else None
    stream = _checkpoints(source) if whole is None and source is not None else None
    with team.together():
        if fixed := sorted(changes.keys() - _CHANGEABLE):
            raise ConfigError(f"reload cannot change {', '.join(fixed)}, only {', '.join(sorted(_CHANGEABLE))}")
        # Defaults are spelt out, or a pre-sharded source would put its own options in their place.
        held = {name: value for name, value in resident.options if name != "lora"}
        options = resident.options.replace(**{**held, "revision": None, **changes})
        if options.layout == "checkpoint" and options.expert_placement != resident.options.expert_placement:
            raise ConfigError("a new expert_placement needs layout='fused', whose names stay when experts move")
        if whole is not None and not partial and not _needs_rounding(resident.base, whole, options):
            given, model = plan_source(whole, options, fallback=resident.model_config)
            update, options = Update(resident, given, model), model.blueprint.options
            update.choose_all(remembered(given, whole))
        else:
            same_adapters = options if "lora" in changes else options.replace(lora=resident.adapters)
            update = _to_base(resident, same_adapters, piecemeal=source is not None)
            update.choose_changed(swaps_adapter="lora" in changes)
            given = update.base
            if whole is not None:
                given = open_checkpoint(whole, revision=options.revision)
                update.receive(update.expect_arrivals().accept(given), remembered(given, whole))
                if not partial:
                    update.require_all()
    executor = team.executor(given, update.model)
    with team.together():
        writes = [] if stream else update.checked(update.remaining(), executor)
    with update.writing(), team.together():
        if stream:
            update.stream(map(update.expect_arrivals().accept, stream))
            if not partial:
                update.require_all()
            writes = update.checked(update.remaining(), update.alone)
        update.write(writes, executor)
    update.commit(options)
    return executor.bytes_read + update.alone.bytes_read


def _to_base(resident: Resident, options: LoadConfig, piecemeal: bool) -> Update:
    base = resident.base
    if base is None:
        raise ConfigError("these weights came from a pre-sharded folder, so reload needs a complete source")
    if piecemeal and base.pieces:
        raise ConfigError(f"{base.name} holds its tensors in pieces, so reload needs a complete source, not a stream")
    _, model = plan_source(base, options)
    if piecemeal and (reduced := without_tied_copies(base, model)) is not base:
        base, model = reduced, plan_model(reduced, options)
    return Update(resident, base, model)


def _needs_rounding(base: Checkpoint | None, source: Source, options: LoadConfig) -> bool:
    """Quantizing works in the stored dtype, so a trainer's wider floats must go through the base's plan."""
    if not (options.quantize and isinstance(source, Mapping)) or base is None or base.pieces:
        return False
    return all(is_ordinary_float(tensor.dtype) for tensor in base.values())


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
