"""The one way from a source to its plan. Every entry point starts here."""

from collections.abc import Container
from dataclasses import replace
from itertools import chain

from weightlib.checkpoint import Checkpoint, ModelConfig, Presharded, Source, open_source
from weightlib.checkpoint.wrappers import PEFT_PREFIX, peft_state_refusal, without_prefix
from weightlib.collector import collector_paused
from weightlib.errors import ConfigError, Problems, at_resource_limits
from weightlib.lazy.tensor import Lazy
from weightlib.lora.option import open_adapters
from weightlib.models.task_heads import TASK_HEAD, is_causal
from weightlib.options import NO_FAMILY, LoadConfig, value_changing_options
from weightlib.planner.absent import check_index
from weightlib.planner.model import bind_model, needs_family
from weightlib.planner.outputs import Output
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.share import Share
from weightlib.runtime.devices import check_device
from weightlib.weights.contents import is_ordinary_float
from weightlib.weights.family import find_family
from weightlib.weights.names import any_of, module_of


@at_resource_limits()
def resolve(source: Source, options: LoadConfig, fallback: ModelConfig | None = None) -> Checkpoint | Presharded:
    """Open a source, under the names that its family knows. `fallback` is the config for one that has none."""
    opened = open_source(source, options.revision)
    if isinstance(opened, Presharded):
        return opened
    if opened.config is None and fallback is not None:
        opened = replace(opened, config=fallback)
    checkpoint = _unwrapped(opened, options)
    check_index(checkpoint, checkpoint.config, options)
    return checkpoint


def resolve_whole(source: Source, options: LoadConfig) -> Checkpoint:
    """For work that needs the whole model's tensors, and so cannot use a rank's finished ones."""
    resolved = resolve(source, options)
    if isinstance(resolved, Presharded):
        raise resolved.refusal()
    return resolved


@at_resource_limits()
def plan_of(resolved: Checkpoint | Presharded, options: LoadConfig) -> RankPlan:
    if isinstance(resolved, Presharded):
        # Imported here, since its schemas would slow every other program's start.
        from weightlib.planner.presharded import plan_presharded

        return plan_presharded(resolved.folder, options)
    if options.family == NO_FAMILY:
        _check_unchanged(resolved, options)
        return plan_as_stored(resolved, options)
    plan = bind_model(resolved, options, open_adapters(options.lora)).plan()
    return _with_input_scales(replace(plan, config=options))


def plan_as_stored(checkpoint: Checkpoint, options: LoadConfig) -> RankPlan:
    """Every tensor as it is, with no family or format consulted."""
    check_device(options.device)
    ignored = tuple(filter(any_of(options.ignore), checkpoint)) if options.ignore else ()
    config = checkpoint.config
    return RankPlan(
        checkpoint=checkpoint,
        config=options,
        outputs=stored_outputs(checkpoint, checkpoint.tensors.keys() - ignored if ignored else checkpoint.tensors),
        share=Share(layers=range((config and config.num_hidden_layers) or 0)),
        left_out=ignored,
        ignored_outputs=ignored,
        model_config=config,
    )


def stored_outputs(checkpoint: Checkpoint, names: Container[str]) -> dict[str, Output]:
    """File by file and then by name, which is the order that engines' own loaders give."""
    tensors = checkpoint.tensors
    by_file: dict[int, list[str]] = {id(file): [] for file in checkpoint.files or [None]}
    first = next(iter(by_file.values()))
    for name, tensor in tensors.items():
        if name in names:
            by_file.get(id(tensor.storage), first).append(name)
    outputs, problems = {}, Problems()
    with collector_paused():
        for name in chain.from_iterable(map(sorted, by_file.values())):
            with problems:
                tensor = tensors[name]
                outputs[name] = Output(name, module_of(name), "weight", tensor.shape, Lazy.stored(tensor))
    problems.raise_any()
    return outputs


def _with_input_scales(plan: RankPlan) -> RankPlan:
    if not plan.input_scales.groups or plan.config.device.type == "meta":
        return plan
    scales = replace(plan.input_scales, values=plan.input_scales.read(plan.checkpoint.tensors))
    return replace(plan, outputs={**plan.outputs, **scales.restated(plan.outputs, scales.values)}, input_scales=scales)


def _check_unchanged(checkpoint: Checkpoint, options: LoadConfig) -> None:
    changing = value_changing_options(options)
    floats = {tensor.dtype for tensor in checkpoint.values() if tensor.dtype.is_floating_point}
    if floats <= {options.dtype} and all(map(is_ordinary_float, floats)):
        changing = [name for name in changing if name != "dtype"]
    if changing:
        raise ConfigError(
            f"family='none' loads every tensor whole and as stored, so it cannot honour {', '.join(changing)}. "
            "Leave one of them out; to pass over tensors that a family does not know, use ignore="
        )


def _unwrapped(checkpoint: Checkpoint, options: LoadConfig) -> Checkpoint:
    """Drop the attribute under which a trainer's own module holds a model of a known family."""
    family = find_family(checkpoint.config, options.family)
    layers = tuple(root + family.layer_prefix for root in family.roots) if family else ()
    if not layers or any(name.startswith(layers) for name in checkpoint.tensors):
        return checkpoint
    was_always_known = family and checkpoint.config and family.strict and is_causal(checkpoint.config)
    if not (was_always_known or needs_family(options) or options.family):
        return checkpoint  # Such a model has always loaded whole under its stored names.
    for inner in layers:
        if (found := without_prefix(checkpoint, inner, any_of(options.ignore), TASK_HEAD.match)) is not checkpoint:
            if found.dropped_prefix.endswith(PEFT_PREFIX) and any(".base_layer." in name for name in found):
                raise peft_state_refusal(checkpoint.name)
            return found
    return checkpoint
