"""torch's one-byte float tensors can be pickled but not unpickled, so they travel as bytes."""

from typing import Any

import torch


class _AsBytes:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return _viewed, (self._tensor.view(torch.uint8), self._tensor.dtype)


def picklable(value: object) -> object:
    """Something that unpickles as `value`."""
    if isinstance(value, torch.Tensor) and value.itemsize == 1 and value.is_floating_point():
        return _AsBytes(value)
    return value


def _viewed(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return data.view(dtype)
