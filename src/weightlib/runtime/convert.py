"""Copies between dtypes and layouts without losing values in silence."""

import math
from functools import cache

import torch

from weightlib.errors import ReadError


def convert(target: torch.Tensor, source: torch.Tensor, name: str) -> None:
    """`target.copy_(source)`, refusing a finite value that the target's dtype turns into infinity."""
    if target.dtype == source.dtype and target.itemsize == 1:
        # Some one-byte types have no strided copy kernel.
        target.view(torch.uint8).copy_(source.view(torch.uint8))
        return
    target.copy_(source)
    if _narrows(source.dtype, target.dtype) and not _surely_finite(target):
        source = source.to(target.device)
        lost = source.isfinite() & target.isinf()
        if lost.any():
            raise ReadError(
                f"{name}: the value {source[lost][0].item():g} overflows {target.dtype}; "
                "load with a dtype of wider range, such as bfloat16 or float32"
            )


@cache
def _narrows(source: torch.dtype, target: torch.dtype) -> bool:
    if not (source.is_floating_point and target.is_floating_point) or min(source.itemsize, target.itemsize) < 2:
        return False
    return torch.finfo(source).max > torch.finfo(target).max


def _surely_finite(tensor: torch.Tensor) -> bool:
    # A sum is the cheapest pass that an infinity survives. If only the sum overflows, the full test follows.
    return math.isfinite(tensor.sum().item())
