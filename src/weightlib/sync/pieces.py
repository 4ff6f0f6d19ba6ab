"""What a receiver asks of a sender, and how the answer is laid out.

In each round, a sender sends a receiver a header of its version and each piece's size; then each large piece, from
and to its own memory where that is contiguous; then all the other pieces in one message.
"""

from collections.abc import Iterable
from math import prod
from typing import Annotated, NamedTuple

import torch
from pydantic import Field

from weightlib.checkpoint import limits

#: In a header: the piece's values follow, rather than a delta. In the place of the version: the sender has failed.
FULL = FAILED = -1
#: In place of the version of a piece that a receiver holds: it holds none, or it could never use a delta.
NO_VERSION, NO_DELTAS = 0, -1
_ALONE_BYTES = 256 << 10
_ALIGNMENT = 16
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(name: str) -> torch.dtype:
    return _DTYPES[name]


Count = Annotated[int, Field(ge=0, lt=2**59)]
Counts = Annotated[tuple[Count, ...], Field(max_length=2 * limits.MAX_AXES)]
DTypeName = Annotated[str, Field(pattern=f"^({'|'.join(_DTYPES)})$")]


class Piece(NamedTuple):
    """A strided window on one of a sender's blocks. It travels in row-major order, as `dtype`."""

    block: Count
    offset: Count
    shape: Counts
    strides: Counts
    dtype: DTypeName

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * _DTYPES[self.dtype].itemsize

    def typed(self, data: torch.Tensor) -> torch.Tensor:
        """Its values in the bytes `data`."""
        return data.view(_DTYPES[self.dtype]).view(self.shape)


class RoundBuffer:
    """Where one round's pieces lie in a buffer: the packed ones from its start, and large ones from its end."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self._buffer, self._start, self._stop = buffer, 0, len(buffer)

    def take(self, piece: Piece, size: int) -> torch.Tensor:
        """Room for a piece, whose `size` is the header's."""
        nbytes = piece.nbytes if size == FULL else size
        if travels_alone(piece, size):
            self._stop -= aligned(nbytes)
            return self._buffer[self._stop : self._stop + nbytes]
        start, self._start = self._start, self._start + aligned(nbytes)
        return self._buffer[start : start + nbytes]

    @property
    def packed(self) -> torch.Tensor:
        return self._buffer[: self._start]


def travels_alone(piece: Piece, size: int) -> bool:
    return size == FULL and piece.nbytes >= _ALONE_BYTES


def room_for(pieces: Iterable[Piece]) -> int:
    """A delta is never larger than the values."""
    return sum(aligned(piece.nbytes) for piece in pieces)


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
