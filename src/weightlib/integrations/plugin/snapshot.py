"""Which tensors and attributes a model has, so that they can be put back. No value is copied."""

from typing import Any

import torch
from torch import nn

from weightlib.integrations.tracing.layout import is_dense

_REGISTERS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class ModelSnapshot:
    def __init__(self, model: nn.Module) -> None:
        self._modules = [(part, _copied(vars(part))) for part in model.modules()]
        self._tensors = [(t, t.data if is_dense(t) else None, dict(vars(t))) for t in tensors_of(model)]

    def restore(self) -> None:
        for part, attributes in self._modules:
            vars(part).clear()
            vars(part).update(_copied(attributes))
        for tensor, data, attributes in self._tensors:
            if data is not None:
                tensor.data = data
            vars(tensor).clear()
            vars(tensor).update(attributes)


def tensors_of(model: nn.Module) -> list[torch.Tensor]:
    """Parameters, buffers, and the plain attributes in which engines keep what they derive from those."""
    holders = [holder for part in model.modules() for holder in (vars(part), part._parameters, part._buffers)]
    return [value for holder in holders for value in holder.values() if isinstance(value, torch.Tensor)]


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return attributes | {name: attributes[name].copy() for name in _REGISTERS}
