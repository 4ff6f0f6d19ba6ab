"""Copies between dtypes and layouts without losing values in silence."""

import math
from functools import cache

import torch

from weightlib.errors import ReadError
from weightlib.lazy.flags import is_within

#: float8_e4m3fn has no infinity, and torch may turn what is too large into 448. Up to here, that is rounding.
_SATURATES_ABOVE = {torch.float8_e4m3fn: 464.0}


def convert(target: torch.Tensor, source: torch.Tensor, name: str) -> None:
    """`target.copy_(source)`, refusing a finite value that is too large for the target's dtype."""
    if target.dtype == source.dtype and target.itemsize == 1:
        # Some one-byte types have no strided copy kernel.
        target.view(torch.uint8).copy_(source.view(torch.uint8))
        return
    target.copy_(source)
    if _narrows(source.dtype, target.dtype) and not _sums_to_finite(target):
        refuse_overflow(source, target.dtype, name)


def refuse_overflow(source: torch.Tensor, dtype: torch.dtype, name: str) -> None:
    """Raise if casting to `dtype` would lose a finite value."""
    has_values = source.numel() and not source.is_meta
    if _narrows(source.dtype, dtype) and has_values and not is_within(source, torch.finfo(dtype).max):
        _check_range(source.cpu(), dtype, name)


@cache
def _narrows(source: torch.dtype, target: torch.dtype) -> bool:
    if source == target or not target.is_floating_point or source == torch.bool or source.is_complex:
        return False
    return (torch.finfo(source) if source.is_floating_point else torch.iinfo(source)).max > torch.finfo(target).max


def _sums_to_finite(target: torch.Tensor) -> bool:
    """On the CPU, a sum is the cheapest pass that an infinity survives. If only the sum overflows, the test follows."""
    return target.is_cpu and target.itemsize > 1 and math.isfinite(target.sum().item())


def _check_range(source: torch.Tensor, dtype: torch.dtype, name: str) -> None:
    """The one judge of overflow, on the CPU wherever the cast ran."""
    values = source if source.is_floating_point() and source.itemsize > 1 else source.float()
    lost = ~source.to(dtype).float().isfinite()
    if dtype in _SATURATES_ABOVE:
        lost |= values.abs() > _SATURATES_ABOVE[dtype]
    lost &= values.isfinite()
    if lost.any():
        raise ReadError(
            f"{name}: the value {values[lost][0].item():g} overflows {dtype}; "
            "load with a dtype of wider range, such as bfloat16 or float32"
        )
