"""What one rank of a running server holds, as blocks of a checkpoint that could be loaded on any mesh.

That checkpoint is the one that `weightlib shard` would write for one rank: cast, merged and quantized as the replica
is. The replica's tensors are plain copies of its parts, so their plan can be turned around.
"""

import torch

from weightlib.checkpoint import Checkpoint, ModelConfig, StoredTensor
from weightlib.errors import ConfigError, StaleWeightsError
from weightlib.lazy.sources import sources, without_checks
from weightlib.lazy.tensor import Computed, in_memory
from weightlib.loading.borrowed import BorrowedTensor
from weightlib.loading.group import lone_executor
from weightlib.loading.resident import Resident
from weightlib.loading.write_plan import WritePlan
from weightlib.lora.option import open_adapters
from weightlib.options import NO_FAMILY, LoadConfig
from weightlib.planner.model import bind_model
from weightlib.planner.resolving import plan_of
from weightlib.runtime.devices import CPU
from weightlib.sync.catalog import config_keys
from weightlib.sync.holdings import HeldTensor, Holdings, blocks_in
from weightlib.tools.companions import result_config

_CHANGING_VALUES = ("dtype", "dequantize", "quantize")
_DECIDING_NAMES = ("family", "ignore", "vision", "draft")


def replica_holdings(resident: Resident) -> Holdings:
    whole, config = _as_checkpoint(resident)
    copying = resident.options.replace(
        dtype=None, dequantize=False, quantize=None, lora=None, revision=None, mmap=False
    )
    holdings = Holdings(config=config, quantized_to=resident.options.quantize)
    for name, stored in whole.items():
        # What a format derives from a shape is the same everywhere, and a share holds only its own version of it.
        if isinstance(stored.storage, torch.Tensor):
            corner = (0,) * len(stored.shape)
            holdings.tensors[name] = HeldTensor(stored.dtype, stored.shape, stored.shape, [(corner, stored.storage)])
    for write in WritePlan(resident, plan_of(whole, copying)).writes:
        if write.rebuild is not None:
            raise _refusal(f"{write.names[0]} was made by its declaration's own functions")
        for name in write.names:
            value = without_checks(write.values[0])
            if step := next((p.source.step for p in value.patches if isinstance(p.source, Computed)), None):
                raise _refusal(f"{name} was computed for this rank's share ({step.label})")
            live = resident.destination.tensors[name].detach()
            for source, corner, view in blocks_in(value, live if live.shape == value.shape else live.view(value.shape)):
                if isinstance(source.storage, BorrowedTensor):
                    held = HeldTensor(view.dtype, whole[source.name].shape, source.shape)
                    holdings.tensors.setdefault(source.name, held).blocks.append((corner, view))
    return holdings


def _as_checkpoint(resident: Resident) -> tuple[Checkpoint, dict[str, object] | None]:
    """Headers alone, but for the constants. And its config's keys."""
    options, base = resident.options, resident.base
    if stale := sorted(resident.destination.stale):
        raise StaleWeightsError("an update of the sending replica failed midway: reload it first", stale=stale)
    if resident.post_process is not None:
        raise _refusal("they went through post_process, so their layout is unknown")
    if base is None:
        raise _refusal("they came from a pre-sharded folder, which does not say how they were sharded")
    if options.device.type == "meta":
        raise _refusal("they are on the meta device")
    unsharded = LoadConfig(**{name: getattr(options, name) for name in (*_CHANGING_VALUES, *_DECIDING_NAMES)})
    headers = base.headers
    planner = None if options.family == NO_FAMILY else bind_model(headers, unsharded, open_adapters(resident.adapters))
    plan = planner.plan() if planner else plan_of(headers, unsharded)
    if plan.callables:
        raise _refusal(f"{plan.callables[0].name} was made by its declaration's own functions")
    tensors = {}
    for name, output in plan.outputs.items():
        if all(isinstance(t.storage, torch.Tensor) and t.storage.is_cpu for t in sources(output.value)):
            tensors[name] = in_memory(lone_executor(options).tensors([output.value], CPU)[0].view(output.shape), name)
        else:
            tensors[name] = StoredTensor(name, output.dtype, output.shape, BorrowedTensor(name))
    config = result_config(plan, planner, presharded=False)
    if config is not None and not (options.dequantize or options.quantize) and plan.model_config is not None:
        config = config_keys(ModelConfig.from_dict(config), plan.model_config.quantization_config)
    return Checkpoint("the replica", tensors, None if config is None else ModelConfig.from_dict(config)), config


def _refusal(reason: str) -> ConfigError:
    return ConfigError(
        f"these weights cannot be sent to another replica: {reason}. Load the new replica from their source instead"
    )
