"""A tensor described as a patchwork of other tensors' parts.

Sharding, fusing, transposing and padding only move patches, so each element of the result is written once.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from math import prod
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch

from weightlib.errors import CheckpointError
from weightlib.lazy.storage import Pieces, StoredTensor
from weightlib.splits import Run, Selection

if TYPE_CHECKING:
    from weightlib.lazy.steps import Step

Shape: TypeAlias = tuple[int, ...]


class Stack(NamedTuple):
    """Stored tensors of one shape and dtype, seen as one with a leading axis.

    It lets a layer's experts be planned once, however many there are.
    """

    tensors: Sequence[StoredTensor]


class Computed(NamedTuple):
    """One result of a step."""

    step: "Step"
    result: int


class Patch(NamedTuple):
    #: `None` stands for zeros.
    source: StoredTensor | Stack | Computed | None
    #: The indices taken on each axis of the source. Runs past its last axis are added axes of size 1.
    runs: tuple[Run, ...]
    #: For each axis of the lazy tensor: which of `runs` lies along it, and where the patch begins.
    axes: tuple[int, ...]
    corner: tuple[int, ...]


class Lazy(NamedTuple):
    """A tensor that is only read, and converted to `dtype`, when an executor writes it somewhere.

    Public: `shape`, `dtype`, `nbytes`, `narrow`.
    """

    shape: Shape
    dtype: torch.dtype
    patches: tuple[Patch, ...]

    @classmethod
    def whole(cls, source: StoredTensor | Stack | Computed | None, shape: Shape, dtype: torch.dtype) -> "Lazy":
        if 0 in shape:
            return cls(shape, dtype, ())
        return cls(shape, dtype, (Patch(source, *covering(shape)),))

    @classmethod
    def stored(cls, tensor: StoredTensor) -> "Lazy":
        """All of a stored tensor, wherever it lies."""
        storage = tensor.storage
        if isinstance(storage, Lazy):
            return storage
        if isinstance(storage, Pieces):
            files = " and ".join(str(getattr(piece.storage, "name", "memory")) for piece in storage.tensors)
            raise CheckpointError(
                f"{tensor.name} is stored in {len(storage.tensors)} files, {files}, and no index says which duplicate "
                "to use. Remove the stale file, or pass the wanted file or index as the source"
            )
        return cls.whole(tensor, tensor.shape, tensor.dtype)

    @classmethod
    def stacked(cls, tensors: Sequence[StoredTensor]) -> "Lazy":
        """Stored tensors of one shape and dtype, along a new leading axis."""
        if {type(tensor.storage) for tensor in tensors} & {Lazy, Pieces}:
            return stack([cls.stored(tensor) for tensor in tensors])
        return cls.whole(Stack(tensors), (len(tensors), *tensors[0].shape), tensors[0].dtype)

    @classmethod
    def constant(cls, tensor: torch.Tensor, name: str = "a computed value") -> "Lazy":
        return cls.stored(in_memory(tensor, name))

    @classmethod
    def zeros(cls, shape: Shape, dtype: torch.dtype) -> "Lazy":
        return cls.whole(None, shape, dtype)

    @property
    def nbytes(self) -> int:
        """The size of its elements together."""
        return prod(self.shape) * self.dtype.itemsize

    def to(self, dtype: torch.dtype) -> "Lazy":
        """Values are converted once, from their source's dtype to the last one asked for."""
        return Lazy(self.shape, dtype, self.patches)

    def take(self, axis: int, selection: Selection) -> "Lazy":
        """The elements at `selection` along `axis`."""
        axis %= len(self.shape)
        if selection.runs == ((0, self.shape[axis], 1, 0),):
            return self
        origin = (0,) * len(self.shape)
        patches: list[Patch] = []
        for position, run in selection.placed():
            if run.is_padding:
                for zeros in Lazy.zeros(_set(self.shape, axis, run.size), self.dtype).patches:
                    patches.append(zeros._replace(corner=_set(origin, axis, position)))
            elif run.stop > self.shape[axis]:
                raise IndexError(f"index {run.stop - 1} is outside axis {axis} of shape {self.shape}")
            else:
                for patch in self.patches:
                    patches.extend(_take(patch, axis, run, position))
        return Lazy(_set(self.shape, axis, len(selection)), self.dtype, tuple(patches))

    def narrow(self, axis: int, start: int, stop: int) -> "Lazy":
        """The elements from `start` to before `stop` along `axis`."""
        return self.take(axis, Selection.span(start, stop))

    def element(self, index: int) -> "Lazy":
        """`self[index]`."""
        patches = []
        for source, runs, axes, corner in self.patches:
            along, position = axes[0], index - corner[0]
            held = runs[along]
            if 0 <= position < held.size:
                block, inside = divmod(position, held.length)
                picked = Run(held.start + block * held.stride + inside, 1)
                patches.append(Patch(source, (*runs[:along], picked, *runs[along + 1 :]), axes[1:], corner[1:]))
        return Lazy(self.shape[1:], self.dtype, tuple(patches))

    def unsqueeze(self, axis: int) -> "Lazy":
        """Add an axis of size 1 before `axis`, which counts from the front."""
        patches = [
            Patch(p.source, (*p.runs, Run(0, 1)), _put(p.axes, axis, len(p.runs)), _put(p.corner, axis, 0))
            for p in self.patches
        ]
        return Lazy(_put(self.shape, axis, 1), self.dtype, tuple(patches))

    def reshaped(self, shape: Shape) -> "Lazy | None":
        """Another shape for one whole stored tensor, or for the tensors of a whole stack. `None` for any other."""
        if len(self.patches) != 1:
            return None
        source, runs, axes, _ = self.patches[0]
        if list(axes) != sorted(axes):
            return None
        if isinstance(source, Stack) and shape and runs == covering((shape[0], *source.tensors[0].shape))[0]:
            tensors = [_reshaped(tensor, shape[1:]) for tensor in source.tensors[: shape[0]]]
            return Lazy.whole(Stack(tensors), shape, self.dtype)
        if isinstance(source, StoredTensor) and prod(source.shape) == prod(shape):
            return Lazy.whole(_reshaped(source, shape), shape, self.dtype)
        return None

    def permuted(self, order: Sequence[int]) -> "Lazy":
        """With the axes in this order, as `torch.permute` has it."""
        patches = [Patch(p.source, p.runs, _pick(p.axes, order), _pick(p.corner, order)) for p in self.patches]
        return Lazy(_pick(self.shape, order), self.dtype, tuple(patches))

    def transposed(self) -> "Lazy":
        """Swap the last two axes."""
        patches = [Patch(p.source, p.runs, _swap(p.axes), _swap(p.corner)) for p in self.patches]
        return Lazy(_swap(self.shape), self.dtype, tuple(patches))


@lru_cache(maxsize=1024)
def covering(shape: Shape) -> tuple[tuple[Run, ...], Shape, Shape]:
    """The runs, axes and corner of a patch that takes all of a source, as it is."""
    return tuple([Run(0, size) for size in shape]), tuple(range(len(shape))), (0,) * len(shape)


def concat(parts: Sequence[Lazy], axis: int = 0) -> Lazy:
    """Join along `axis`, in a dtype that holds every part exactly."""
    first = parts[0]
    if len(parts) == 1:
        return first
    axis %= len(first.shape)
    patches: list[Patch] = []
    position = 0
    for part in parts:
        if _set(part.shape, axis, 0) != _set(first.shape, axis, 0):
            raise ValueError(f"shapes {first.shape} and {part.shape} cannot be joined on axis {axis}")
        for p in part.patches:
            patches.append(Patch(p.source, p.runs, p.axes, _set(p.corner, axis, p.corner[axis] + position)))
        position += part.shape[axis]
    dtype = reduce(torch.promote_types, {part.dtype for part in parts})
    return Lazy(_set(first.shape, axis, position), dtype, tuple(patches))


def stack(parts: Sequence[Lazy]) -> Lazy:
    return concat([part.unsqueeze(0) for part in parts])


def patchwork(name: str, value: Lazy) -> StoredTensor:
    """A checkpoint's entry for a tensor that lies in many places."""
    return StoredTensor(name, value.dtype, value.shape, value)


def in_memory(tensor: torch.Tensor, name: str) -> StoredTensor:
    return StoredTensor(name, tensor.dtype, tuple(tensor.shape), tensor)


def _reshaped(tensor: StoredTensor, shape: Shape) -> StoredTensor:
    if isinstance(tensor.storage, torch.Tensor):
        return in_memory(tensor.storage.reshape(shape), tensor.name)
    if tensor.strides is None:
        return tensor._replace(shape=shape)
    layout = torch.empty_strided(tensor.shape, tensor.strides, device="meta")
    return tensor._replace(shape=shape, strides=layout.view(shape).stride())


def _take(patch: Patch, axis: int, wanted: Run, position: int) -> list[Patch]:
    source, runs, axes, corner = patch
    return [Patch(source, new, axes, at) for new, at in _taken(runs, axes[axis], corner, axis, wanted, position)]


@lru_cache(maxsize=16384)  # Every layer asks the same, for each of a trainer's shards.
def _taken(
    runs: tuple[Run, ...], along: int, corner: Shape, axis: int, wanted: Run, position: int
) -> Sequence[tuple[tuple[Run, ...], Shape]]:
    held, begin, found = runs[along], corner[axis], []
    for offset, inside in wanted.clipped(begin, begin + held.size):
        for run in held.take(inside):
            found.append(((*runs[:along], run, *runs[along + 1 :]), _set(corner, axis, position + offset)))
            offset += run.size
    return found


def _set(values: Shape, index: int, value: int) -> Shape:
    return (*values[:index], value, *values[index + 1 :])


def _put(values: Shape, index: int, value: int) -> Shape:
    return (*values[:index], value, *values[index:])


def _pick(values: Shape, order: Sequence[int]) -> Shape:
    return tuple([values[index] for index in order])


def _swap(values: Shape) -> Shape:
    return (*values[:-2], values[-1], values[-2])
