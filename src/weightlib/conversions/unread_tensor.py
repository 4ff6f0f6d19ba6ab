"""A tensor with no data, on which code that only moves elements builds a `Lazy`."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple, Self

import torch

from weightlib.lazy.steps import reshape
from weightlib.lazy.tensor import Lazy, Shape, concat
from weightlib.splits import Run, Selection

_CPU = torch.device("cpu")


class NeedsData(Exception):
    """The operation does more than move elements."""


class _Unflattened(NamedTuple):
    """One axis of `whole`, seen as several. Swapping those and flattening them again only reorders that axis."""

    whole: Lazy
    axis: int
    indices: torch.Tensor


class UnreadTensor(torch.Tensor):
    value: Lazy
    unflattened: _Unflattened | None

    def __new__(cls, value: Lazy, unflattened: _Unflattened | None = None) -> Self:
        tensor: Self = torch.Tensor._make_wrapper_subclass(cls, value.shape, dtype=value.dtype, device=_CPU)
        tensor.value, tensor.unflattened = value, unflattened
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tensors = args[0] if isinstance(args[0], list | tuple) else args[:1]
        operation = _OPERATIONS.get(func._schema.name.removeprefix("aten::"))
        if operation is None or not all(isinstance(tensor, cls) for tensor in tensors):
            raise NeedsData(str(func))
        return operation(*args, **(kwargs or {}))


def _same(tensor: UnreadTensor, **_: object) -> UnreadTensor:
    return UnreadTensor(tensor.value, tensor.unflattened)


def _cast(tensor: UnreadTensor, dtype: torch.dtype | None = None, **_: object) -> UnreadTensor:
    if dtype is not None and not (dtype.is_floating_point and tensor.dtype.is_floating_point):
        raise NeedsData(f"a cast from {tensor.dtype} to {dtype}")
    return _same(tensor)  # The destination decides the dtype.


def _cat(tensors: Sequence[UnreadTensor], dim: int = 0) -> UnreadTensor:
    return UnreadTensor(concat([tensor.value for tensor in tensors], dim))


def _stack(tensors: Sequence[UnreadTensor], dim: int = 0) -> UnreadTensor:
    dim %= tensors[0].ndim + 1
    return UnreadTensor(concat([tensor.value.unsqueeze(dim) for tensor in tensors], dim))


def _slice(
    tensor: UnreadTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> UnreadTensor:
    return UnreadTensor(tensor.value.take(dim, Selection.of(range(tensor.shape[dim])[start:end:step])))


def _split(tensor: UnreadTensor, size: int, dim: int = 0) -> list[UnreadTensor]:
    return [_slice(tensor, dim, start, start + size) for start in range(0, tensor.shape[dim], size)]


def _split_with_sizes(tensor: UnreadTensor, sizes: Sequence[int], dim: int = 0) -> list[UnreadTensor]:
    if sum(sizes) != tensor.shape[dim]:
        raise ValueError(f"{tensor.shape[dim]} elements cannot be split into {list(sizes)}")
    return [_slice(tensor, dim, sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]


def _permute(tensor: UnreadTensor, dims: Sequence[int]) -> UnreadTensor:
    order = [dim % tensor.ndim for dim in dims]
    value = tensor.value.permuted(order)
    if tensor.unflattened:
        whole, axis, indices = tensor.unflattened
        inner = range(axis, axis + indices.ndim)
        if all(old == new for new, old in enumerate(order) if new not in inner):
            return UnreadTensor(value, _Unflattened(whole, axis, indices.permute([order[n] - axis for n in inner])))
    return UnreadTensor(value)


def _transpose(tensor: UnreadTensor, first: int, second: int) -> UnreadTensor:
    order = list(range(tensor.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(tensor, order)


def _view(tensor: UnreadTensor, size: Sequence[int]) -> UnreadTensor:
    old = tensor.value.shape
    shape = tuple(torch.empty(old, device="meta").view(size).shape)
    if shape == old:
        return _same(tensor)
    if tensor.unflattened and shape == tensor.unflattened.whole.shape:
        whole, axis, indices = tensor.unflattened
        return UnreadTensor(whole.take(axis, _in_order(indices)))
    return UnreadTensor(reshape(tensor.value, shape), _unflattened(tensor.value, shape))


def _unflattened(whole: Lazy, shape: Shape) -> _Unflattened | None:
    added = len(shape) - len(whole.shape)
    for axis in range(len(whole.shape)) if added > 0 else ():
        sizes = shape[axis : axis + added + 1]
        if (*shape[:axis], prod(sizes), *shape[axis + added + 1 :]) == whole.shape:
            return _Unflattened(whole, axis, torch.arange(prod(sizes), device="cpu").view(sizes))
    return None


def _in_order(indices: torch.Tensor) -> Selection:
    """`indices` is a permuted view of a range, so each of its rows is one strided run."""
    count, stride = indices.shape[-1], indices.stride(-1)
    return Selection.from_runs(Run(start, 1, count, stride) for start in indices[..., 0].flatten().tolist())


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "alias": _same,
    "clone": _same,
    "detach": _same,
    "_to_copy": _cast,
    "cat": _cat,
    "stack": _stack,
    "slice": _slice,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "permute": _permute,
    "transpose": _transpose,
    "t": lambda tensor: _transpose(tensor, 0, -1),
    "unsqueeze": lambda tensor, dim: _stack([tensor], dim),
    "view": _view,
    "_unsafe_view": _view,
}
