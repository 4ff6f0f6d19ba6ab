"""Where a tensor's elements lie."""

from collections.abc import Iterator
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from weightlib.lazy.tensor import Shape
from weightlib.lazy.views import row_major
from weightlib.loading.destination import is_plain


class Layout(NamedTuple):
    """A tensor's place in its storage, in elements. Layers share a few, so what follows from one is cached."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return _layout(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def meta(self, storage_bytes: int = 0) -> torch.Tensor:
        """A meta tensor with this layout, whose storage has at least the given size."""
        size = max(storage_bytes, span_of(self)[1]) // self.dtype.itemsize
        return torch.empty(size, dtype=self.dtype, device="meta").as_strided(self.shape, self.strides, self.offset)

    def on(self, holder: torch.Tensor) -> torch.Tensor:
        """The tensor with this layout on `holder`'s storage."""
        with torch.inference_mode(False):
            view = torch.empty(0, dtype=self.dtype, device=holder.device)
            return view.set_(holder.untyped_storage(), self.offset, self.shape, self.strides)


@lru_cache(maxsize=4096)
def _layout(shape: Shape, strides: Shape, offset: int, dtype: torch.dtype) -> Layout:
    return Layout(tuple(shape), strides, offset, dtype)


@lru_cache(maxsize=1024)
def contiguous(shape: Shape, dtype: torch.dtype) -> Layout:
    return Layout(shape, row_major(tuple(max(size, 1) for size in shape)), 0, dtype)


@lru_cache(maxsize=4096)
def span_of(layout: Layout) -> tuple[int, int]:
    """The first byte and the one after the last."""
    shape, strides, offset, dtype = layout
    last = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
    return offset * dtype.itemsize, (offset if 0 in shape else offset + last + 1) * dtype.itemsize


@cache
def holds_memory(kind: type[torch.Tensor]) -> bool:
    """Whether tensors of this class hold their own memory, rather than wrap other tensors."""
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is ordinary strided memory."""
    return is_plain(tensor) and not tensor.is_meta


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for views of one storage, on the meta device too. 0 for a tensor without a storage of its own."""
    return tensor.untyped_storage()._cdata if is_plain(tensor) else 0


def strided_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor itself, or those that it wraps."""
    if is_plain(tensor):
        yield tensor
    elif is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from strided_parts(inner)
