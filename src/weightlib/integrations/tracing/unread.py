"""What a placeholder's storage would hold if it had been read."""

from functools import lru_cache
from typing import NamedTuple

import torch

from weightlib.integrations.tracing.layout import Layout
from weightlib.integrations.tracing.strides import CopyPiece, CopyWindow, pieces_of, through
from weightlib.lazy.geometry import elementwise
from weightlib.lazy.steps import Box, Operand, Result, Step
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Computed, Lazy, Patch, Shape, Stack, covering
from weightlib.runtime.convert import convert
from weightlib.runtime.executor import Executor
from weightlib.runtime.memory import allocate
from weightlib.runtime.tasks import Fill
from weightlib.splits import Selection


class Cloned(NamedTuple):
    """A copy that the engine made of a view, perhaps in another order or dtype."""

    parent: "Unread"
    source: Layout
    result: Layout


class Summed(NamedTuple):
    """The sum of a view. Engines take one only to fault pages in, and never look at it."""

    parent: "Unread"
    source: Layout


#: A lazy tensor in row-major order, or something made from part of one. None of them ever changes.
Unread = Lazy | Cloned | Summed


class _Route(NamedTuple):
    """How a lazy tensor's elements reach a target."""

    pieces: list[CopyPiece]
    #: What they are cast to on the way, in order.
    casts: list[torch.dtype]
    #: The type that they are written as, which may differ from the target's in name only.
    dtype: torch.dtype


def planned_copy(unread: Unread, view: Layout, target: torch.Tensor, place: Layout) -> list[Fill] | None:
    """The writes that equal `target.copy_(view)` bit for bit, if there are such. `place` is the target's layout."""
    clones: tuple[tuple[Layout, Layout], ...] = ()
    while isinstance(unread, Cloned):
        clones, unread = (*clones, (unread.source, unread.result)), unread.parent
    if isinstance(unread, Summed):
        return None
    route = _route(unread.shape, unread.dtype, clones, view, place.strides, place.dtype)
    if route is None:
        return None
    target = target.detach() if route.dtype == place.dtype else target.detach().view(route.dtype)
    fills = []
    for piece in route.pieces:
        value = _part(unread, piece)
        for dtype in route.casts:
            value = _rounded(value).to(dtype)
        if piece.shape == place.shape and piece.target_strides == place.strides and not piece.target_offset:
            fills.append((value, target))
        else:
            offset = place.offset + piece.target_offset
            fills.append((value, target.as_strided(piece.shape, piece.target_strides, offset)))
    return fills


@lru_cache(maxsize=4096)  # Every layer asks the same.
def _route(
    shape: Shape,
    dtype: torch.dtype,
    clones: tuple[tuple[Layout, Layout], ...],
    view: Layout,
    target_strides: Shape,
    target_dtype: torch.dtype,
) -> _Route | None:
    """Follows a copy back from its target, through each clone, to a lazy tensor of this shape and dtype."""
    window: CopyWindow | None = CopyWindow.between(view, target_strides)
    for source, result in clones:
        window = window and through(window, CopyWindow.between(source, result.strides))
    seen_as = [view.dtype, *(source.dtype for source, _ in clones)]
    held_as = [*(result.dtype for _, result in clones), dtype]
    dtypes = [target_dtype]
    for seen, held in zip(seen_as, held_as, strict=True):
        if seen != dtypes[0]:
            dtypes.insert(0, seen)
        if seen != held:
            # The bits are read as another type, which a write can follow only if nothing casts them later.
            if len(dtypes) > 1 or seen.itemsize != held.itemsize:
                return None
            dtypes = [held]
    pieces = None if window is None else pieces_of(window, shape)
    return None if pieces is None else _Route(pieces, dtypes[1:], dtypes[-1])


def _part(value: Lazy, piece: CopyPiece) -> Lazy:
    if len(value.patches) == 1:
        source, runs, axes, corner = value.patches[0]
        if isinstance(source, StoredTensor) and (runs, axes, corner) == covering(value.shape):
            return Lazy(piece.shape, value.dtype, (Patch(source, piece.runs, axes, corner),))  # For speed alone.
    for axis, run in enumerate(piece.runs):
        value = value.take(axis, Selection((run,)))
    return value


def _rounded(value: Lazy) -> Lazy:
    """`value` as a source in its own dtype. An executor casts once, which two roundings would not equal."""
    if all(_source_dtype(patch) in (value.dtype, None) for patch in value.patches):
        return value
    geometry = elementwise(len(value.shape))
    step = Step("a cast", value.shape, [Operand(value, geometry)], [Result(value.dtype, geometry)], _unchanged)
    return step.outputs()[0]


def _unchanged(_: Box, tile: torch.Tensor) -> torch.Tensor:
    return tile


def read(name: str, unread: Unread, device: torch.device, executor: Executor) -> torch.Tensor:
    """A new tensor whose storage holds `unread`."""
    if isinstance(unread, Lazy):
        return executor.tensors([unread], device)[0]
    if isinstance(unread, Summed):
        return unread.source.on(read(name, unread.parent, device, executor)).sum()
    parent, source, layout = unread
    result = layout.on(allocate((layout.nbytes,), torch.uint8, device))
    if fills := planned_copy(parent, source, result, layout):
        executor.fill(fills)
    else:
        convert(result, source.on(read(name, parent, device, executor)), name)
    return result


def _source_dtype(patch: Patch) -> torch.dtype | None:
    source = patch.source
    if isinstance(source, Computed):
        return source.step.results[source.result].dtype
    if isinstance(source, Stack):
        return source.tensors[0].dtype
    return None if source is None else source.dtype
