"""Walks a model's family through the planner, and accounts for every stored tensor."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from weightlib.checkpoint import Checkpoint
from weightlib.checkpoint.wrappers import without_prefix
from weightlib.collector import collector_paused
from weightlib.errors import CheckpointError, ConfigError, DeclarationError, SplitError, did_you_mean
from weightlib.lazy.tensor import Lazy
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.option import open_adapters
from weightlib.options import LoadConfig, cuts_anything
from weightlib.planner.blueprint import Blueprint
from weightlib.planner.planner import Planner
from weightlib.registry import registered
from weightlib.splits import Experts, Heads, Part, Vocab
from weightlib.splits.placement import stage_layers
from weightlib.weights.atomic import AsStored
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.family import Family, find_family, is_presumed, known_model_types, root_in
from weightlib.weights.module import WeightModule
from weightlib.weights.names import Names, Verbatim, any_of
from weightlib.weights.quant import QuantConfig, QuantWeight


@dataclass(frozen=True)
class Share:
    """Which part of the model a rank holds. What does not apply to a model is empty."""

    layers: range = range(0)
    heads: range = range(0)
    kv_heads: range = range(0)
    #: The token ids of the real rows of the embedding and the head. Rows after them are padding.
    vocab: range = range(0)
    #: By layer: the global id of each local expert, in order.
    experts: Mapping[int, tuple[int, ...]] = field(default_factory=dict)


class PlannedModel(NamedTuple):
    blueprint: Blueprint
    share: Share
    #: `None` for a model that is loaded as stored.
    family: Family | None
    #: `None` where the outputs were cut beforehand.
    planner: Planner | None
    adapters: Sequence[OpenAdapter] = ()
    #: What the stored names of the text model begin with.
    root: str = ""


def plan_model(checkpoint: Checkpoint, options: LoadConfig) -> PlannedModel:
    if options.mmap:
        raise ConfigError("mmap=True needs a pre-sharded source: write one with `weightlib shard`")
    adapters = open_adapters(options.lora)
    with collector_paused():
        planner, family, layers, checks = walk_model(checkpoint, options, adapters)
        blueprint = planner.finish()
    blueprint.checks += checks
    return PlannedModel(blueprint, share_of(planner, layers), family, planner, adapters, planner.names.root[1])


def walk_model(
    checkpoint: Checkpoint, options: LoadConfig, adapters: Sequence[OpenAdapter]
) -> tuple[Planner, Family | None, range, list[Lazy]]:
    """Add every weight to a planner. Also returns the family, this stage's layers, and checks of leftovers."""
    quant = QuantConfig.from_checkpoint(checkpoint)
    config = checkpoint.config
    for adapter in adapters:
        config = adapter.model_config(config)
    found = find_family(config)
    family = found(config) if found and config else None
    needs_family = cuts_anything(options) or options.layout == "fused" or options.quantize
    if family and is_presumed(family) and not (needs_family or adapters or not options.vision):
        family = None
    if family is None and needs_family:
        raise _unknown_family(checkpoint)
    names = Names(checkpoint, (family.roots[0], root_in(checkpoint, family)) if family else ("", ""))
    planner = Planner(names, options, [quant, *adapters])

    if family is None:
        layers = range((config and config.num_hidden_layers) or 0)
        for weight in _undeclared(checkpoint.tensors, names, quant):
            planner.add(weight)
    else:
        layers = _add_family(planner, family, quant)
    for adapter in adapters:
        with planner.problems.collect():
            adapter.check_all_used()
    reason = (
        f"no weight of this {config.model_type if config else 'unknown'} model uses it. "
        "Check that the config belongs to these files; remove the tensor only if the model works without it"
    )
    return (
        planner,
        family,
        layers,
        names.leftovers(list(family.ignored()) if family else [], planner.problems, reason),
    )


def unwrapped(checkpoint: Checkpoint) -> Checkpoint:
    """Drop the attribute under which a trainer's own module holds a model of a known family."""
    family = find_family(checkpoint.config)
    layers = tuple(root + family.layer_prefix for root in family.roots) if family else ()
    if not layers or any(name.startswith(layers) for name in checkpoint.tensors):
        return checkpoint
    return next(
        (found for inner in layers if (found := without_prefix(checkpoint, inner)) is not checkpoint), checkpoint
    )


def share_of(planner: Planner, layers: range) -> Share:
    mesh = planner.mesh()
    heads = {d.name: d.heads(mesh) for d in reversed(planner.dimensions.alignment) if isinstance(d, Heads)}
    vocab = range(0)
    for dim in planner.dimensions.alignment:
        if isinstance(dim, Vocab):
            rows = dim.select(mesh)
            start = min(mesh.part(dim).rank * len(rows), dim.extent)
            vocab = range(start, start + len(rows.real))
    experts = {}
    for bound in planner.bound:
        axes = bound.first.axes
        if axes and isinstance(axes[0], Experts) and bound.layer is not None and bound.layer in layers:
            experts[bound.layer] = tuple(e for e in axes[0].select(planner.mesh(bound.layer)) if e is not None)
    own_heads = heads.get("heads", range(0))
    return Share(layers, own_heads, heads.get("KV heads", own_heads), vocab, experts)


def _add_family(planner: Planner, family: Family, quant: QuantConfig | None) -> range:
    options, names = planner.options, planner.names
    layers = range(0)
    with planner.problems.collect():
        layers = stage_layers(family.num_layers, Part(options.pp_rank, options.pp_size), options.pp_boundaries)
    first, last = options.pp_rank == 0, options.pp_rank == options.pp_size - 1
    stored_layers = _stored_layers(planner, family)
    for weight in family.inputs():
        planner.add(weight, keep=first)
    for index in range(min(family.num_layers, stored_layers)):
        for weight in family.layer(index):
            planner.add(weight, index, keep=index in layers)
    for weight in family.outputs():
        planner.add(weight, keep=last)
    if family.towers:
        for weight in _undeclared([n for n in names.tensors if n.startswith(family.towers)], names, quant):
            planner.add(weight, keep=first and options.vision)
    _check_expert_options(planner)
    return layers


def _stored_layers(planner: Planner, family: Family) -> int:
    """How many layers the checkpoint has. A count that differs from the config's is reported once, here."""
    prefix = planner.names.root[1] + family.layer_prefix
    start, expected = len(prefix), family.num_layers
    # A few characters hold any real layer number, and slicing is far quicker than matching each name.
    heads = {name[start : start + 7] for name in planner.names.tensors if name.startswith(prefix)}
    numbers = {int(number) for head in heads if (number := head.partition(".")[0]).isdecimal()}
    is_ignored = any_of(family.ignored())
    found = max((n + 1 for n in numbers if n < expected or not is_ignored(f"{prefix}{n}.")), default=0)
    if found != expected:
        planner.problems.add(
            CheckpointError(
                f"{planner.names.checkpoint.name} holds {found} layers under {prefix}N, but its config says "
                f"num_hidden_layers={expected}: {prefix}{min(found, expected)} is "
                f"{'missing' if found < expected else 'unexpected'}. Check that the files are complete and "
                "belong to this config"
            )
        )
    return found


def _check_expert_options(planner: Planner) -> None:
    placement = planner.options.expert_placement
    if placement is None or planner.problems:
        return
    sparse = {bound.layer for bound in planner.bound if bound.first.stored.is_stack}
    if not sparse:
        planner.problems.add(SplitError("expert_placement is given, but this model has no experts: leave it out"))
    elif isinstance(placement, dict) and (extra := [layer for layer in placement if layer not in sparse]):
        planner.problems.add(SplitError(f"expert_placement names layers {extra}, which have no experts"))


def _undeclared(stored: Iterable[str], names: Names, quant: QuantConfig | None) -> Iterator[WeightModule]:
    """Declarations that pass tensors through. Each must be planned before the next is drawn."""
    stored = list(stored)
    if quant is not None:
        # Weights go first, since a format claims the components around them.
        variants = (v for v in registered(QuantWeight) if quant.method in v.methods)
        packed = {"weight", *(name for variant in variants for name in variant.packed_names)}
        parts = (name.rpartition(".") for name in stored)
        for weight in dict.fromkeys(f"{module}{dot}weight" for module, dot, last in parts if last in packed):
            yield _as_stored(weight, keep_dtype=False)
    for name in stored:
        if name not in names.claimed:
            yield _as_stored(name, keep_dtype=quant is not None and "scale" in name.rpartition(".")[2])


def _as_stored(name: str, keep_dtype: bool) -> WeightModule:
    # Nothing says which of an undeclared model's matrices are linears, so none is quantized on a guess.
    return AsStored(Verbatim(name), [CkptWeightInfo(Verbatim(name))], keep_dtype=keep_dtype, quantizable=False)


def _unknown_family(checkpoint: Checkpoint) -> DeclarationError:
    config = checkpoint.config
    if config is None:
        what = "has no config.json, so its family is unknown; give one with open_checkpoint(source, config=...)"
    else:
        hint = did_you_mean(config.model_type or "", set(known_model_types()) - {config.model_type})
        kind = f"model_type {config.model_type!r}{hint}, architectures {list(config.architectures or ())}"
        what = f"is of no known family: {kind}"
    return DeclarationError(
        f"{checkpoint.name} {what}. It can only be loaded whole, with layout='checkpoint'. "
        "To cut, fuse or quantize it, declare its family by subclassing weightlib.models.Decoder, in your program "
        f"or in a package with a 'weightlib.plugins' entry point. Known model types: {', '.join(known_model_types())}"
    )
