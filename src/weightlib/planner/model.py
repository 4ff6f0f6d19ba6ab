"""Walks a model's family through the planner, and accounts for every stored tensor."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter

import torch

from weightlib.checkpoint import Checkpoint, StoredTensor
from weightlib.collector import collector_paused
from weightlib.errors import CheckpointError, ConfigError, DeclarationError, SplitError, WeightlibError, did_you_mean
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.options import LoadConfig, shards_anything
from weightlib.planner.adapter_names import restate_adapters
from weightlib.planner.binding import Bound
from weightlib.planner.planner import Planner
from weightlib.planner.towers import check_no_towers
from weightlib.registry import registered
from weightlib.splits import Part
from weightlib.splits.placement import stage_layers
from weightlib.weights.atomic import AsStored
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.family import ENCODER, TEXT, Family, LayerStack, find_family, known_model_types
from weightlib.weights.names import Verbatim, any_of
from weightlib.weights.quant import QuantConfig, QuantWeight

_TOWER = "tower"


def bind_model(checkpoint: Checkpoint, options: LoadConfig, adapters: Sequence[OpenAdapter] = ()) -> Planner:
    """A planner that has had every weight of the model added."""
    if not adapters:
        return _bind_as_named(checkpoint, options, adapters)
    # Most adapters fit by their own names, and so never wait for transformers to be imported.
    try:
        planner = _bind_as_named(checkpoint, options, adapters)
        planner.problems.raise_any()
        return planner
    except WeightlibError as refusal:
        if not restate_adapters(adapters, checkpoint, partial(_bind_as_named, checkpoint, options, ()), refusal):
            raise
    return _bind_as_named(checkpoint, options, adapters)


def _bind_as_named(checkpoint: Checkpoint, options: LoadConfig, adapters: Sequence[OpenAdapter]) -> Planner:
    if options.mmap:
        raise ConfigError("mmap=True needs a pre-sharded source: write one with `weightlib shard`")
    if options.quantize is not None and options.quantize == checkpoint.quantized_to and not adapters:
        options = options.replace(quantize=None)  # A second rounding would change the values.
    quant = QuantConfig.from_checkpoint(checkpoint)
    kind = find_family(checkpoint.config, options.family, checkpoint)
    if kind is None and needs_family(options):
        raise _unknown_family(checkpoint)
    with collector_paused():
        if kind is None or checkpoint.config is None or not _may_load_as_stored(kind, checkpoint, options):
            return _bind(checkpoint, options, adapters, quant, kind)
        try:
            planner = _bind(checkpoint, options, adapters, quant, kind)
            planner.problems.raise_any()
        except WeightlibError:
            if not options.vision and kind(checkpoint.config).is_wrapped:
                raise
            # Nothing is to be sharded or fused, so the stored tensors are right whatever the family makes of them.
            planner = _bind(checkpoint, options, adapters, quant, None)
            if planner.problems:
                raise
        return planner


def needs_family(options: LoadConfig) -> bool:
    return shards_anything(options) or options.layout != "checkpoint" or options.quantize is not None


def _may_load_as_stored(kind: type[Family], checkpoint: Checkpoint, options: LoadConfig) -> bool:
    if needs_family(options) or options.family is not None or checkpoint.config is None:
        return False
    return not kind.strict or kind.is_presumed(checkpoint.config)


def _bind(
    checkpoint: Checkpoint,
    options: LoadConfig,
    adapters: Sequence[OpenAdapter],
    quant: QuantConfig | None,
    kind: type[Family] | None,
) -> Planner:
    config = checkpoint.config
    for adapter in adapters:
        config = adapter.start(config, kind)
    family = kind(config) if kind and config else None
    if family is not None:
        family.locate(checkpoint)
    planner = Planner(checkpoint, options, adapters, quant, family)
    ignored = list(options.ignore)
    if family is None:
        check_no_towers(checkpoint, options, checkpoint.tensors)
        planner.layers = range((config and config.num_hidden_layers) or 0)
        _add_as_stored(planner, checkpoint.tensors)
    else:
        wanted = set(family.draft_patterns()) if options.draft else set()
        ignored += [pattern for pattern in family.ignored() if pattern not in wanted]
        _add_family(planner, family)
        if _may_load_as_stored(type(family), checkpoint, options) and not planner.problems:
            # Under any other root, the first release knew no family and so left nothing out.
            is_ignored = any_of(ignored if family.strict and planner.names.root[1] in family.roots else options.ignore)
            claimed = planner.names.claimed
            undeclared = [name for name in checkpoint.tensors if name not in claimed and not is_ignored(name)]
            check_no_towers(checkpoint, options, undeclared)
            _add_as_stored(planner, undeclared)
            # It tied nothing either, but an adapter for one of the two needs both.
            planner.applies_ties = family.strict or bool(adapters)
    for adapter in adapters:
        with planner.problems.collect():
            adapter.check_all_used(ignore=options.ignore)
    reason = (
        f"no weight of this {config.model_type if config else 'unknown'} model uses it. Check that the config belongs "
        "to these files. If the model works without it, list it in ignore=; family='none' loads every tensor as stored"
    )
    planner.checks += planner.names.leftovers(ignored, planner.problems, reason)
    return planner


def _add_family(planner: Planner, family: Family) -> None:
    options = planner.options
    for stack in family.stacks():
        if stack.name == TEXT:
            _add_text_model(planner, family, stack)
        else:
            keep = options.pp_rank == 0 and (options.vision or stack.name == ENCODER)
            for layer, weights in family.groups(stack):
                planner.add(weights, layer, stack=stack.name, keep=keep)
    for stack in family.drafts() if options.draft else ():
        for layer, weights in family.groups(stack):
            planner.add(weights, layer, stack=stack.name, keep=options.pp_rank == options.pp_size - 1)
    _add_towers(planner, family)
    _add_task_heads(planner, family)
    _check_expert_options(planner)


def _add_text_model(planner: Planner, family: Family, stack: LayerStack) -> None:
    options = planner.options
    with planner.problems.collect():
        planner.layers = stage_layers(stack.depth, Part(options.pp_rank, options.pp_size), options.pp_boundaries)
    stored = stack._replace(depth=min(stack.depth, _stored_layers(planner, family)))
    (_, inputs), *layers, (_, outputs) = family.groups(stored)
    planner.add(inputs, keep=options.pp_rank == 0)
    for layer, weights in layers:
        planner.add(weights, layer, keep=layer in planner.layers)
    planner.add(outputs, keep=options.pp_rank == options.pp_size - 1)


def _add_towers(planner: Planner, family: Family) -> None:
    """The parts beside the text model that no stack declares are loaded whole, on the first stage."""
    options, names = planner.options, planner.names
    if not (family.towers or family.is_wrapped):
        return
    unclaimed = (name for name in names.tensors if name not in names.claimed)
    stored = [name for name in unclaimed if name.startswith(family.towers) or family.is_outside(name)]
    if not options.vision:
        # A family may declare a tower's weights among the text model's.
        planner.kept = [w for w in planner.kept if not (isinstance(w, Bound) and _is_under(w, family.towers))]
        if planner.quant is not None and not planner.adapters:
            names.claimed.update(stored)  # However they are packed. Only an adapter for them needs a look.
    _add_as_stored(planner, stored, stack=_TOWER, keep=options.pp_rank == 0 and options.vision)


def _add_task_heads(planner: Planner, family: Family) -> None:
    """They are loaded whole, on the last stage."""
    options, names = planner.options, planner.names
    if len(names.claimed) < len(names.tensors):
        is_ignored = any_of(family.ignored())
        heads = [name for name in names.tensors.keys() - names.claimed if family.is_task_head(name)]
        stored = sorted(name for name in heads if not is_ignored(name))
        check_no_towers(planner.checkpoint, options, stored)
        _add_as_stored(planner, stored, keep=options.pp_rank == options.pp_size - 1)


def _is_under(weight: Bound, prefixes: tuple[str, ...]) -> bool:
    return weight.first.stored.template.startswith(prefixes)


def _add_as_stored(planner: Planner, stored: Iterable[str], stack: str = TEXT, keep: bool = True) -> None:
    """Pass through those of these tensors that no declaration has claimed."""
    names, quant = planner.names, planner.quant

    def add(name: str, keep_dtype: bool) -> None:
        # Nothing says which of an undeclared model's matrices are linears, so none is quantized on a guess.
        weight = AsStored(Verbatim(name), [CkptWeightInfo(Verbatim(name))], keep_dtype=keep_dtype, quantizable=False)
        planner.add(weight, stack=stack, keep=keep)

    unclaimed = [name for name in stored if name not in names.claimed]
    if quant is not None:
        # Weights go first, since a format claims the components around them.
        variants = (v for v in registered(QuantWeight) if quant.method in v.methods)
        packed = {"weight", *(name for variant in variants for name in variant.packed_names)}
        parts = (name.rpartition(".") for name in unclaimed)
        for weight in dict.fromkeys(f"{module}{dot}weight" for module, dot, last in parts if last in packed):
            add(weight, keep_dtype=False)
    for name in unclaimed:
        if name not in names.claimed and not names.is_written_off(name):
            is_scale = quant is not None and "scale" in name.rpartition(".")[2]
            add(name, keep_dtype=is_scale or _is_wide_router_bias(name, names.tensors))


def _is_wide_router_bias(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """A float32 bias beside a narrower router only chooses experts, and was kept in float32 on purpose."""
    if not name.endswith((".gate.bias", ".router.bias")) or tensors[name].dtype != torch.float32:
        return False
    router = tensors.get(name.removesuffix("bias") + "weight")
    return router is not None and router.dtype.itemsize < 4


def _stored_layers(planner: Planner, family: Family) -> int:
    """How many layers the checkpoint has. A count that differs from the config's is reported once, here."""
    if not family.layer_prefix:
        return family.num_layers
    tensors, prefix = planner.names.tensors, planner.names.root[1] + family.layer_prefix
    start, expected = len(prefix), family.num_layers
    # A few characters hold any real layer number, and slicing is far quicker than matching each name.
    heads = {head[start:] for head in set(map(itemgetter(slice(start + 7)), tensors)) if head.startswith(prefix)}
    numbers = {int(number) for head in heads if (number := head.partition(".")[0]).isdecimal()}
    is_ignored = any_of([*family.ignored(), *planner.options.ignore])
    found = max((n + 1 for n in numbers if n < expected or not is_ignored(f"{prefix}{n}.")), default=0)
    while found < expected and planner.options.ignore and is_ignored(f"{prefix}{found}."):
        found += 1
    if found != expected:
        remedy = "Check that the files are complete and belong to this config"
        elsewhere = (name for name in tensors if f".{family.layer_prefix}0." in name)
        if not found and (other := next(elsewhere, None)):
            under = other[: other.index(f".{family.layer_prefix}0.") + 1]
            remedy = (
                f"Its layers have the prefix {under!r}, unlike its other tensors: rename them, or list those in ignore="
            )
        planner.problems.add(
            CheckpointError(
                f"{planner.checkpoint.name} holds {found} layers under {prefix}N, but its config says "
                f"num_hidden_layers={expected}: {prefix}{min(found, expected)} is "
                f"{'missing' if found < expected else 'unexpected'}. {remedy}"
            )
        )
    return found


def _check_expert_options(planner: Planner) -> None:
    placement = planner.options.expert_placement
    if placement is None or planner.problems:
        return
    sparse = {bound.text_layer for bound in planner.bound if bound.first.stored.is_stack}
    if not sparse:
        planner.problems.add(SplitError("expert_placement is given, but this model has no experts: leave it out"))
    elif isinstance(placement, dict) and (extra := [layer for layer in placement if layer not in sparse]):
        planner.problems.add(SplitError(f"expert_placement names layers {extra}, which have no experts"))


def _unknown_family(checkpoint: Checkpoint) -> DeclarationError:
    config = checkpoint.config
    if config is None:
        what = "has no config.json, so its family is unknown; give one with open_checkpoint(source, config=...)"
    else:
        is_known = config.model_type in known_model_types()
        hint = ", in a form that its family does not read"
        hint = hint if is_known else did_you_mean(config.model_type or "", known_model_types())
        kind = f"model_type {config.model_type!r}{hint}, architectures {list(config.architectures or ())}"
        what = f"is of no known family: {kind}"
    return DeclarationError(
        f"{checkpoint.name} {what}. It can only be loaded whole, with layout='checkpoint'. To shard, fuse or quantize "
        "it, pass family= if its weights are those of a known type, or declare its family by subclassing "
        "weightlib.models.Decoder, in your program or in a package with a 'weightlib.plugins' entry point. "
        "docs/families.md lists the known model types"
    )
