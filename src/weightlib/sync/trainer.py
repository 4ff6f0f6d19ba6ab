"""What one rank of a trainer holds: plain tensors or DTensors, perhaps under a PEFT wrapper."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from weightlib.checkpoint.opening import why_unusable
from weightlib.checkpoint.wrappers import PEFT_PREFIX, clean_name
from weightlib.errors import AdapterError, CheckpointError, ConfigError, Problems
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Lazy
from weightlib.loading.borrowed import BorrowedTensor
from weightlib.loading.destination import is_plain
from weightlib.loading.parameters import Place, Slot
from weightlib.sync.holdings import HeldTensor, Holdings, blocks_in

_ADAPTERS_OWN = re.compile(r"\.(lora_\w+|trainable_tokens_\w+|modules_to_save)\.(?P<adapter>[^.]+)")
_LORA = re.compile(r"\.(lora_(A|B|embedding_A|embedding_B|magnitude_vector)|trainable_tokens_delta)(\.|$)")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.|$)")


def trainer_holdings(model: nn.Module | Mapping[str, Any]) -> Holdings:
    state = model.state_dict() if isinstance(model, nn.Module) else model
    tensors: dict[str, HeldTensor] = {}
    problems = Problems()
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor) or not str(name).endswith("_extra_state"):
            with problems.collect():
                held = _held(name, tensor)
                if tensors.setdefault(clean_name(name), held) is not held:
                    raise CheckpointError(f"the sender has {clean_name(name)} under two wrappers: pass only one")
    problems.raise_any()
    if not isinstance(model, nn.Module):
        if lora := next((name for name in tensors if _LORA.search(name)), None):
            raise AdapterError(
                f"{lora} belongs to an adapter, and a state dict says neither its scale nor whether it is merged: "
                "pass the PeftModel itself to Sender, or merge the adapter and leave its tensors out"
            )
        return Holdings(_unwrapped(tensors))
    config = next(
        (found.to_dict() for part in model.modules() if hasattr(found := _own(part, "config"), "to_dict")), None
    )
    return _with_adapters(model, tensors, config)


def _held(name: str, tensor: torch.Tensor) -> HeldTensor:
    slot = Slot(tensor, [Place(name, nn.Module(), name)]) if hasattr(tensor, "full_tensor") else None
    local = slot.local if slot else tensor
    fault = why_unusable(name, local) or (None if is_plain(local) else "keeps its values in another form. Convert it")
    if fault:
        raise CheckpointError(f"{name!r} in the sender's state {fault}")
    shape = tuple(tensor.shape)
    if slot is None:
        return HeldTensor(tensor.dtype, shape, shape, [((0,) * len(shape), tensor.detach())] if tensor.numel() else [])
    share = slot.local_share(Lazy.stored(StoredTensor(name, tensor.dtype, shape, BorrowedTensor(name))))
    return HeldTensor(tensor.dtype, shape, shape, [(corner, view) for _, corner, view in blocks_in(share, local)])


def _own(module: nn.Module, attribute: str) -> Any:
    """Wrappers pass on what they lack, which would make every level look like the one inside it."""
    return vars(module).get(attribute)


def _with_adapters(model: nn.Module, tensors: dict[str, HeldTensor], config: dict[str, Any] | None) -> Holdings:
    """The adapters that a forward pass would apply go along, and each receiver merges its own share of them."""
    parts = {clean_name(f"{name}."): part for name, part in model.named_modules(remove_duplicate=False)}
    configs: dict[str, Any] = next((found for part in parts.values() if (found := _own(part, "peft_config"))), {})
    applied: dict[str, dict[str, HeldTensor]] = {adapter: {} for adapter in sorted(configs)}
    # Each PEFT layer names its tensors. Those of a kind that no plugin merges go along too, and are refused by name.
    kinds = {own for part in parts.values() for own in getattr(type(part), "adapter_layer_names", ())}
    factors = re.compile(rf"\.({'|'.join(map(re.escape, kinds))})\.(?P<adapter>[^.]+)")
    in_use = {}
    for name, held in tensors.items():
        if found := _ADAPTERS_OWN.search(name) or factors.search(name):
            if found["adapter"] not in configs:
                raise AdapterError(f"the sender's module has no config for the adapter of {name}: pass the PeftModel")
            if not _is_applied(found["adapter"], layer := parts[name[: found.start() + 1]]):
                continue
            if _LORA.search(name) or found.re is factors:
                _check_scale(name, found["adapter"], layer, configs[found["adapter"]])
                applied[found["adapter"]][name] = held
                continue
        in_use[name] = held
    # PEFT keeps lists of modules as sets, whose order differs from rank to rank.
    settings = (json.loads(json.dumps(configs[adapter].to_dict(), default=_listed)) for adapter in applied)
    # The trained modules are in the base that is sent, and so is what PiSSA and its like did to it.
    settled = {"modules_to_save": None, "init_lora_weights": True}
    adapters = [(own | settled, held) for own, held in zip(settings, applied.values(), strict=True)]
    return Holdings(_unwrapped(in_use), config, adapters)


def _is_applied(adapter: str, layer: Any) -> bool:
    """Whether a PEFT layer uses an adapter's own tensors."""
    return adapter in layer.active_adapters and not (layer.disable_adapters or _own(layer, "merged_adapters"))


def _check_scale(name: str, adapter: str, layer: Any, config: Any) -> None:
    """Receivers take the scale from the config, which `set_scale` does not change."""
    own = (_own(layer, "scaling"), _own(layer, "lora_alpha") or _own(layer, "alpha"), _own(layer, "r"))
    scale, alpha, rank = (values.get(adapter) if isinstance(values, dict) else None for values in own)
    if scale is None or alpha is None or not rank:
        return
    stated = alpha / (math.sqrt(rank) if getattr(config, "use_rslora", False) else rank)
    if not math.isclose(scale, stated):
        raise AdapterError(
            f"{name} is applied at a scale of {scale:g}, but its config gives {stated:g}: "
            "restore the scale for the send, or call merge_adapter() first"
        )


def _unwrapped(tensors: Mapping[str, HeldTensor]) -> dict[str, HeldTensor]:
    """Under the wrapped model's names. A module that an adapter trains in full stands in for the original."""
    base: dict[str, HeldTensor] = {}
    trained: dict[str, HeldTensor] = {}
    for name, held in tensors.items():
        plain = _PEFT_WRAPPERS.sub("", name.removeprefix(PEFT_PREFIX))
        if ".modules_to_save." not in name:
            base[plain] = held
        elif trained.setdefault(_ADAPTERS_OWN.sub("", plain), held) is not held:
            raise ConfigError(f"several adapters have their own {name}: pass the PeftModel, with one of them active")
    return base | trained


def _listed(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
