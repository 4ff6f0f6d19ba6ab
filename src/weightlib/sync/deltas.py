"""The elements of a piece whose bits have changed since the last send.

A delta has the new values, then the number of changes in each stretch of 65,536 elements, then each one's place in its
stretch. That is two bytes for a change, besides its value.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from weightlib.runtime.convert import convert
from weightlib.runtime.devices import CPU
from weightlib.runtime.memory import allocate
from weightlib.sync.pieces import NO_VERSION, Piece, as_bytes, dtype_of

_STRETCH = 1 << 16
#: A delta that is larger than this part of the values does not repay its scattering.
_WORTHWHILE = 0.5
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_deltas(*dtypes: torch.dtype) -> bool:
    return all(dtype.itemsize in _BITS for dtype in dtypes)


@dataclass
class _Snapshot:
    version: int
    values: torch.Tensor
    #: What leads here from the version `previous`. It is kept until the send ends, for other receivers of the piece.
    previous: int = 0
    delta: torch.Tensor | None = None


class Snapshots:
    """A sender's copy of what it last sent, in host memory."""

    def __init__(self) -> None:
        self._by_piece: dict[Piece, _Snapshot] = {}
        self._scratch = torch.empty(0, dtype=torch.uint8, device=CPU)

    def answer(
        self, piece: Piece, window: torch.Tensor, name: str, version: int, held: int
    ) -> tuple[torch.Tensor, bool]:
        """The bytes for a receiver that holds the version `held`, and whether they are a delta."""
        # Out of the table while it changes, in case that fails.
        snapshot = self._by_piece.pop(piece, None)
        if snapshot is None:
            snapshot = _Snapshot(version, allocate((piece.nbytes,), torch.uint8, CPU))
            convert(piece.typed(snapshot.values), window, name)
        elif snapshot.version != version:
            delta = _advance(snapshot.values, self._current(piece, window, name), dtype_of(piece.dtype).itemsize)
            snapshot = _Snapshot(version, snapshot.values, snapshot.version, delta)
        self._by_piece[piece] = snapshot
        if snapshot.delta is not None and snapshot.previous == held != NO_VERSION:
            return snapshot.delta, True
        return snapshot.values, False

    def end_send(self, version: int) -> None:
        kept = ((piece, snapshot) for piece, snapshot in self._by_piece.items() if snapshot.version == version)
        self._by_piece = {piece: _Snapshot(version, snapshot.values) for piece, snapshot in kept}
        self._scratch = self._scratch.new_empty(0)

    def _current(self, piece: Piece, window: torch.Tensor, name: str) -> torch.Tensor:
        if window.is_cpu and window.is_contiguous() and window.dtype == dtype_of(piece.dtype):
            return as_bytes(window)
        if len(self._scratch) < piece.nbytes:
            self._scratch = allocate((piece.nbytes,), torch.uint8, CPU)
        convert(piece.typed(self._scratch[: piece.nbytes]), window, name)
        return self._scratch[: piece.nbytes]


def _advance(kept: torch.Tensor, current: torch.Tensor, itemsize: int) -> torch.Tensor | None:
    """Bring `kept` to `current`, and return the delta unless too much has changed. numpy's nonzero is far quicker."""
    old, new = (data.numpy().view(f"u{itemsize}") for data in (kept, current))
    changed = old != new
    count, edges = int(np.count_nonzero(changed)), np.arange(0, len(new) + _STRETCH, _STRETCH)
    if not count:
        return kept.new_empty(0)
    if count * (itemsize + 2) + 4 * (len(edges) - 1) > _WORTHWHILE * new.nbytes:
        old[:] = new
        return None
    places = np.flatnonzero(changed)
    old[places] = values = new[places]
    parts = [values, np.diff(np.searchsorted(places, edges)).astype("<u4"), places.astype("<u2")]
    return torch.from_numpy(np.concatenate([part.view(np.uint8) for part in parts]))


def apply_delta(delta: torch.Tensor, dtype: torch.dtype, target: torch.Tensor, name: str) -> None:
    """Write the changed elements, which come as `dtype`, in place. Raises `ValueError` if the delta is malformed."""
    if not len(delta):
        return
    stretches = -(-target.numel() // _STRETCH)
    count, rest = divmod(len(delta) - 4 * stretches, dtype.itemsize + 2)
    if count <= 0 or rest:
        raise ValueError
    values = delta[: count * dtype.itemsize].view(dtype)
    places = _places(delta[values.nbytes :].cpu().numpy(), stretches, count, target.numel())
    if dtype != target.dtype:
        values, sent = torch.empty_like(values, dtype=target.dtype), values
        convert(values, sent, name)
    bits = _BITS[target.itemsize]
    if target.is_cpu and target.is_contiguous():
        as_bytes(target).view(bits).numpy()[places] = values.view(bits).cpu().numpy()
    elif target.ndim:
        index = tuple(torch.from_numpy(axis).to(target.device) for axis in np.unravel_index(places, target.shape))
        target.view(bits)[index] = values.view(bits).to(target.device)
    else:
        target.copy_(values[0])


def _places(data: npt.NDArray[np.uint8], stretches: int, count: int, size: int) -> npt.NDArray[np.int64]:
    counts, within = data[: 4 * stretches].view("<u4"), data[4 * stretches :].view("<u2")
    if counts.sum(dtype=np.int64) != count:
        raise ValueError
    places = np.repeat(np.arange(stretches, dtype=np.int64) * _STRETCH, counts)
    places += within
    if places.max() >= size:
        raise ValueError
    return places
