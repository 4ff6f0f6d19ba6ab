"""What a placeholder's storage would hold if it had been read."""

from typing import NamedTuple

import torch

from weightlib.integrations.tracing.strides import Window, fills_from, through
from weightlib.lazy.tensor import Computed, Lazy, Patch, Stack
from weightlib.runtime.executor import Executor
from weightlib.runtime.memory import allocate
from weightlib.runtime.tasks import Fill


class Cloned(NamedTuple):
    """A copy that the engine made, perhaps in another order or dtype. The tensors are on the meta device."""

    parent: "Unread"
    source: torch.Tensor
    result: torch.Tensor


#: A lazy tensor in row-major order, or a copy of part of one. Neither ever changes.
Unread = Lazy | Cloned


def planned_copy(unread: Unread, view: torch.Tensor, target: torch.Tensor) -> list[Fill] | None:
    """The writes that equal `target.copy_(view)` bit for bit, if there are such."""
    window: Window | None = Window.between(view, target)
    dtype, conversions, reinterpreted = target.dtype, 0, False
    while window is not None:
        held = unread.result.dtype if isinstance(unread, Cloned) else unread.dtype
        if view.dtype.itemsize != held.itemsize:
            return None
        conversions += dtype != view.dtype
        reinterpreted |= view.dtype != held
        if not isinstance(unread, Cloned):
            conversions += any(_source_dtype(patch) not in (held, None) for patch in unread.patches)
            # The executor converts once, from the source's dtype, which two roundings would not equal.
            if conversions + reinterpreted > 1:
                return None
            return fills_from(unread, window, target.view(held) if reinterpreted else target)
        unread, view, result = unread
        window, dtype = through(window, Window.between(view, result)), held
    return None


def read(unread: Unread, device: torch.device, executor: Executor) -> torch.Tensor:
    """A new tensor whose storage holds `unread`."""
    if isinstance(unread, Lazy):
        return executor.tensors([unread], device)[0]
    parent, source, like = unread
    result = view_like(allocate((like.numel(),), like.dtype, device), like)
    if fills := planned_copy(parent, source, result):
        executor.fill(fills)
    else:
        result.copy_(view_like(read(parent, device, executor), source))
    return result


def view_like(holder: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The tensor on `holder`'s storage that has the dtype, offset, shape and strides of `like`."""
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=like.dtype, device=holder.device)
        return view.set_(holder.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def _source_dtype(patch: Patch) -> torch.dtype | None:
    source = patch.source
    if isinstance(source, Computed):
        return source.step.results[source.result].dtype
    if isinstance(source, Stack):
        return source.tensors[0].dtype
    return None if source is None else source.dtype
