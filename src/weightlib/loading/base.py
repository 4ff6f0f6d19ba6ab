"""Remembers where loaded weights came from, so that a later reload can go back to the base bytes."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from weightlib.checkpoint import Checkpoint, Handle, Source, Storage, StoredTensor
from weightlib.checkpoint.wrappers import clean_name
from weightlib.errors import ReadError
from weightlib.lazy.tensor import in_memory
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.option import Adapter

_STRETCHES = 16


class Lent(Storage):
    """Stands for a caller's tensor, which may since have been changed or freed. It cannot be read itself."""

    def __init__(self, name: str, tensor: torch.Tensor | None = None, *, hold: bool = False) -> None:
        self.name, self.size = name, 0
        self._held = tensor if hold else None
        self._tensor = None if tensor is None else weakref.ref(tensor)
        #: Fused optimizers do not touch a tensor's version counter, so only its bits can show a change.
        self.checksum = None if tensor is None else _checksum(tensor)

    def unchanged_tensor(self) -> torch.Tensor | None:
        tensor = self._tensor() if self._tensor else None
        return tensor if tensor is not None and _checksum(tensor) == self.checksum else None

    def prepare(self) -> None:
        self.open()

    def open(self) -> Handle:
        raise ReadError(
            f"{self.name} is needed again, but it came from a stream, or from a tensor in memory that has since "
            "been changed or freed: pass the source to reload as well"
        )


def remembered(checkpoint: Checkpoint, source: object = None, *, hold: bool = False) -> Checkpoint:
    """The checkpoint with its tensors in memory only lent. `source` has the caller's own objects for them."""
    if checkpoint.folder is not None:
        return checkpoint
    originals = {}
    if isinstance(source, Mapping) and not isinstance(source, Checkpoint):
        originals = {clean_name(name): tensor for name, tensor in source.items()}
    tensors = {
        name: stored._replace(storage=Lent(name, originals.get(name, stored.storage), hold=hold))
        if isinstance(stored.storage, torch.Tensor)
        else stored
        for name, stored in checkpoint.tensors.items()
    }
    return replace(checkpoint, tensors=tensors)


def pinned(adapters: Sequence[OpenAdapter]) -> list[Adapter] | None:
    """The adapters as they are now, so that a later partial reload cannot mix in a newer version of one."""
    kept = []
    for adapter in adapters:
        files: Source = adapter.checkpoint
        if adapter.checkpoint.folder is None:
            tensors = adapter.checkpoint.tensors.items()
            files = {name: t.storage.to("cpu", copy=True) for name, t in tensors if isinstance(t.storage, torch.Tensor)}
        kept.append(Adapter(files, adapter.weight, config=adapter.config))
    return kept or None


def gone(stored: StoredTensor) -> StoredTensor:
    return StoredTensor(stored.name, stored.dtype, stored.shape, Lent(stored.name))


def revived(stored: StoredTensor) -> StoredTensor:
    """The lent tensor itself, if it is still as it was."""
    tensor = stored.storage.unchanged_tensor() if isinstance(stored.storage, Lent) else None
    return stored if tensor is None else in_memory(tensor.detach(), stored.name)


def _checksum(tensor: torch.Tensor) -> tuple[int, ...]:
    """Sums of 64-bit words, taken in stretches so that moved rows show too."""
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _STRETCHES)
    sums = data[:whole].view(torch.int64).view(_STRETCHES, -1).sum(1).tolist() if whole else []
    return hash(tuple(sums)), hash(tuple(data[whole:].tolist()))
