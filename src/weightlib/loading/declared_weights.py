"""Loading one declaration by itself, without a family."""

from numbers import Integral

import torch

from weightlib.checkpoint import Checkpoint, Source
from weightlib.errors import ConfigError
from weightlib.loading.group import lone_executor
from weightlib.loading.lora_share import LoraShare as LoraShare
from weightlib.loading.lora_share import read_factors, read_replacements
from weightlib.loading.new_tensors import load_new
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.option import open_adapters
from weightlib.options import LoadConfig, resolve_options
from weightlib.planner.planner import Planner
from weightlib.planner.resolving import resolve_whole
from weightlib.planner.unmerged import UnmergedPlan, open_unmerged
from weightlib.weights.module import PostProcess, WeightModule


def declared_options(config: LoadConfig | None, device: torch.device | str | None) -> LoadConfig:
    """A declaration names and fuses its own outputs, so it has no checkpoint layout."""
    options = resolve_options(config, {} if device is None else {"device": device})
    return options.replace(layout="fused") if options.layout == "checkpoint" else options


def checked_layer(layer: object) -> int | None:
    if layer is None:
        return None
    if not isinstance(layer, Integral) or isinstance(layer, bool) or int(layer) < 0:
        raise ConfigError(f"layer_id={layer!r}: give a layer's number, or None for a weight outside the layers")
    return int(layer)


def load(
    weight: WeightModule,
    source: Source,
    layer: int | None,
    device: torch.device | str | None,
    config: LoadConfig | None,
    post_process: PostProcess | None,
) -> dict[str, torch.Tensor]:
    options = declared_options(config, device)
    checkpoint, adapters = resolve_whole(source, options), open_adapters(options.lora)
    plan = declared_planner(weight, checkpoint, layer, options, adapters).plan()
    return load_new(plan, lone_executor(options), post_process).tensors


def load_lora(
    weight: WeightModule,
    source: Source,
    layer: int | None,
    device: torch.device | str | None,
    config: LoadConfig | None,
    lora_name: str,
) -> LoraShare:
    options = declared_options(config, device)
    checkpoint = resolve_whole(source, options)
    adapter = open_unmerged(checkpoint, lora_name)
    plan = UnmergedPlan(adapter, declared_planner(weight, checkpoint, layer, options, [adapter]))
    executor = lone_executor(options)
    replaced = read_replacements(
        plan, lambda: declared_planner(weight, checkpoint, layer, options, []).plan(), executor
    )
    return LoraShare(read_factors(plan, executor), replaced, plan.replaced.share.vocab)


def declared_planner(
    weight: WeightModule, checkpoint: Checkpoint, layer: int | None, options: LoadConfig, adapters: list[OpenAdapter]
) -> Planner:
    planner = Planner(checkpoint, options, adapters)
    planner.add(weight, checked_layer(layer), called=True)
    for adapter in adapters:
        with planner.problems.collect():
            adapter.check_all_used(whole_model=False)
    return planner
