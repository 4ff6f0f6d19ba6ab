"""Checks of data that do not make the host wait for a device."""

import contextlib
import threading
from collections.abc import Iterator

import torch


class _Deferred(threading.local):
    flags: list[torch.Tensor] | None = None


_deferred = _Deferred()


def holds(condition: torch.Tensor) -> bool:
    """The value of a boolean scalar. While flags are deferred it is taken as true, so what follows must be harmless.

    If it turns out false, the executor repeats the work on the CPU, where the caller then raises its error.
    """
    if _deferred.flags is None or condition.is_cpu:
        return bool(condition)
    _deferred.flags.append(condition)
    return True


def is_within(tensor: torch.Tensor, limit: float) -> bool:
    """Whether it `holds` that no value is NaN, or larger in magnitude than `limit`."""
    # Some dtypes have no norm. The peak is widened since the limit would be rounded to its dtype.
    wide = tensor if tensor.is_floating_point() and tensor.itemsize > 1 else tensor.float()
    peak = torch.linalg.vector_norm(wide, torch.inf, dtype=torch.promote_types(wide.dtype, torch.float32))
    return holds(peak <= limit)


@contextlib.contextmanager
def flags_deferred() -> Iterator[list[torch.Tensor]]:
    """Collects the conditions that this thread passes to `holds`."""
    _deferred.flags = []
    try:
        yield _deferred.flags
    finally:
        _deferred.flags = None
