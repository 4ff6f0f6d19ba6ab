"""An `nn.Module` as a destination, provided that its parameters are where its values really live."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn

from weightlib.errors import ConfigError
from weightlib.loading.destination import Destination
from weightlib.loading.locks import locked
from weightlib.loading.parameters import Slot, slots_of


class LiveModule(NamedTuple):
    module: nn.Module
    #: Every parameter and buffer by name.
    slots: dict[str, Slot]
    #: Those of them that have memory.
    destination: Destination


@contextmanager
def updating_module(module: nn.Module) -> Iterator[LiveModule]:
    """`Destination.updating`, for a module whose tensors on the meta device may also be replaced meanwhile."""
    with locked(frozenset(map(id, module.modules()))):
        for name, part in module.named_modules(prefix=type(module).__name__):
            _take_from_manager(name, part)
        slots = slots_of(module)
        local = {slot: slot.local for slot in slots.values() if not nn.parameter.is_lazy(slot.tensor)}
        tensors = {name: local[slot] for name, slot in slots.items() if slot in local and not local[slot].is_meta}
        destination = Destination(tensors, {name: slots[name].tensor for name in tensors})
        with destination.updating():
            yield LiveModule(module, slots, destination)


def _take_from_manager(name: str, part: nn.Module) -> None:
    """Hooks and wrappers that keep the values elsewhere would put the old ones back at the next forward pass."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(part, fsdp.FSDPModule):
        part.reshard()  # As load_state_dict does: gathered parameters are only copies.
    if manager := _manager_of(part):
        raise ConfigError(
            f"{name} is managed by {manager[0]}, which keeps its weights elsewhere and would put the old ones back. "
            f"{manager[1]}"
        )


def _manager_of(part: nn.Module) -> tuple[str, str] | None:
    """What holds the module's values in place of its parameters, with the remedy."""
    attributes = vars(part)
    hook = attributes.get("_hf_hook")
    if any(getattr(each, "offload", False) is True for each in getattr(hook, "hooks", None) or [hook]):
        return "an offload hook of accelerate", "Fill it before offloading, or after remove_hook_from_submodules"
    if any("group_offloading" in key for key in getattr(attributes.get("_diffusers_hook"), "hooks", ())):
        return "diffusers' group offloading", "Fill it before enabling that"
    parameters = [parameter for parameter in part._parameters.values() if parameter is not None]
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(part, fsdp.FullyShardedDataParallel):
        is_summoned = part.training_state.name == "SUMMON_FULL_PARAMS"
        remedy = "Fill it before wrapping, inside summon_full_params(writeback=True), or use fully_shard"
        return None if is_summoned else ("FullyShardedDataParallel", remedy)
    if any(hasattr(parameter, "ds_tensor") and not parameter.numel() for parameter in parameters):
        return "DeepSpeed ZeRO-3", "Fill it inside deepspeed.zero.GatheredParameters(modifier_rank=0)"
    return None
