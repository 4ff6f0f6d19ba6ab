"""Where a tensor's bytes are, and the one interface through which they are read."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from weightlib.lazy.feed import PeerMemory
    from weightlib.lazy.tensor import Lazy


class Handle(ABC):
    """An open `Storage`. Several threads may read through one handle at once."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer` with the bytes from `offset` on, or raise `ReadError`."""

    def close(self) -> None:  # noqa: B027
        """Release what the handle holds."""


class Storage(ABC):
    """A file or an object, pinned to the version that its header was read from."""

    name: str
    size: int
    #: Whether each request is costly, so that many should be in flight and near ones joined.
    remote: bool = False
    #: Differs once the contents do, as an ETag does. `None` if unknown, or if a commit pins them.
    version: str | None = None

    def prepare(self) -> None:  # noqa: B027
        """Do what must precede reading, such as a download. Only called if a plan needs these bytes."""

    @abstractmethod
    def open(self) -> Handle:
        """Open for reading. Raises `ReadError` if the contents have changed."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Called after the last read. Raises `ReadError` if the contents have changed."""


class Pieces(NamedTuple):
    """Tensors of one name in several files, in file order. Only a declaration can say how they make up one."""

    tensors: tuple["StoredTensor", ...]


class StoredTensor(NamedTuple):
    """One tensor of a checkpoint: what its header says, and where its first element is.

    Public: `name`, `dtype`, `shape`, `nbytes`, `renamed`.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: A file; the data itself, here or in a sender's memory; or a patchwork, for one that lies in many places.
    #: `Lazy.stored` reads all of these, and a patch's source is always one of the first three.
    storage: "Storage | torch.Tensor | PeerMemory | Lazy | Pieces"
    #: In bytes, from the start of the storage.
    offset: int = 0
    #: In elements. `None` means row-major.
    strides: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        """The size of its elements together."""
        return math.prod(self.shape) * self.dtype.itemsize

    def renamed(self, name: str) -> "StoredTensor":
        """The same data under another name."""
        if isinstance(self.storage, Pieces):
            return self._replace(name=name, storage=Pieces(tuple(t.renamed(name) for t in self.storage.tensors)))
        return self._replace(name=name)


def read_bytes(handle: Handle, offset: int, count: int) -> bytes:
    buffer = bytearray(count)
    if count:
        handle.read_into(offset, memoryview(buffer))
    return bytes(buffer)
