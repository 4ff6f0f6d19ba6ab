"""Loading one declaration by itself, without a family."""

from numbers import Integral

import torch

from weightlib.checkpoint import Source, open_checkpoint
from weightlib.errors import ConfigError
from weightlib.lora.option import open_adapters
from weightlib.options import LoadConfig, resolve_options
from weightlib.planner.planner import Planner
from weightlib.planner.unmerged import LoraShare as LoraShare
from weightlib.planner.unmerged import UnmergedPlan, open_unmerged
from weightlib.runtime.executor import Executor
from weightlib.weights.module import PostProcess, WeightModule
from weightlib.weights.names import Names


def declared_options(config: LoadConfig | None, device: torch.device | str | None) -> LoadConfig:
    """A declaration names and fuses its own outputs, whatever the layout option says."""
    return resolve_options(config, {"layout": "fused"} | ({} if device is None else {"device": device}))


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
    names = Names(open_checkpoint(source, revision=options.revision))
    adapters = open_adapters(options.lora)
    planner = Planner(names, options, adapters)
    planner.add(weight, checked_layer(layer), called=True)
    for adapter in adapters:
        with planner.problems.collect():
            adapter.check_all_used(whole_model=False)
    return planner.finish().run(Executor(options.reader), post_process).tensors


def load_lora(
    weight: WeightModule,
    source: Source,
    layer: int | None,
    device: torch.device | str | None,
    config: LoadConfig | None,
    lora_name: str,
) -> LoraShare:
    options = declared_options(config, device)
    checkpoint = open_checkpoint(source, revision=options.revision)
    adapter = open_unmerged(checkpoint, lora_name)
    planner = Planner(Names(checkpoint), options, [adapter])
    planner.add(weight, checked_layer(layer), called=True)
    with planner.problems.collect():
        adapter.check_all_used(whole_model=False)
    return UnmergedPlan(adapter, planner).run(Executor(options.reader))
