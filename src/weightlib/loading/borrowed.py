"""A caller's tensor that is remembered without being kept, and is used again only if it has not changed."""

import hashlib
import weakref
from functools import cache
from typing import Any

import torch

from weightlib.errors import ReadError
from weightlib.lazy.storage import Handle, Storage
from weightlib.loading.pickling import picklable

_ROW = 1024
#: Small enough for a CPU's cache, and for a device's scratch.
_SLAB_ROWS = 128
_DEVICE_SLAB_ROWS = 8192


class BorrowedTensor(Storage):
    """Stands in a checkpoint for data that is elsewhere, or gone. It cannot be read itself."""

    def __init__(self, name: str, tensor: torch.Tensor | None = None, *, hold: bool = False) -> None:
        self.name, self.size = name, 0
        self._held = tensor if hold else None
        self._tensor = None if tensor is None else weakref.ref(tensor)
        #: Fused optimizers do not touch a tensor's version counter, so only its bits can show a change.
        self.checksum = None if tensor is None else checksum(tensor)

    def if_unchanged(self) -> torch.Tensor | None:
        tensor = self._tensor() if self._tensor else None
        return tensor if tensor is not None and checksum(tensor) == self.checksum else None

    def prepare(self) -> None:
        self.open()

    def open(self) -> Handle:
        raise ReadError(
            f"{self.name} is needed again, but it came from a stream, or from a tensor in memory that has since "
            "been changed or freed: pass the source to reload as well"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tensor": None, "_held": picklable(self._held)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _tensor=None if state["_held"] is None else weakref.ref(state["_held"]))


def checksum(tensor: torch.Tensor) -> bytes:
    """A hash of every bit and its position, made on the tensor's own device."""
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _ROW)
    slabs = [*data[:whole].split(8 * _ROW * (_SLAB_ROWS if data.is_cpu else _DEVICE_SLAB_ROWS))]
    if whole < len(data):
        slabs.append(torch.nn.functional.pad(data[whole:], (0, -len(data) % (8 * _ROW))))
    # Mixing the high bits down keeps changes in them from cancelling in the sum.
    rows = (slab.view(torch.int64).view(-1, _ROW) for slab in slabs if len(slab))
    sums = [(words >> 29).add_(words).mul_(_odd_factors(data.device)).sum(1) for words in rows]
    digest = torch.cat(sums) if sums else data
    return hashlib.sha256(f"{tensor.shape} {tensor.dtype}".encode() + digest.cpu().numpy().tobytes()).digest()


@cache
def _odd_factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_ROW,), generator=generator, device="cpu") * 2 + 1).to(device)
