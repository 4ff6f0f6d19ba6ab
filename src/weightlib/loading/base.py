"""Remembers where loaded weights came from, so that a later reload can go back to the base bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from weightlib.checkpoint import Checkpoint, Source, Storage, StoredTensor
from weightlib.checkpoint.wrappers import clean_name
from weightlib.lazy.sources import sources
from weightlib.lazy.storage import Pieces
from weightlib.lazy.tensor import Lazy, in_memory, patchwork
from weightlib.loading.borrowed import BorrowedTensor
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.option import Adapter
from weightlib.planner.rank_plan import RankPlan
from weightlib.runtime.executor import Executor
from weightlib.weights.stored import same_bits


class Base:
    """The last complete source, and what partial updates have replaced of it."""

    def __init__(self, plan: RankPlan, source: object = None, *, hold: bool = False) -> None:
        """`source` has the caller's own objects for tensors in memory. Unless `hold`, they are not kept alive."""
        #: Where a tensor's values are now, if that is not what `headers` says.
        self.replaced: dict[str, StoredTensor] = {}
        checkpoint, originals = plan.checkpoint, originals_of(source, plan.checkpoint.dropped_prefix)
        tensors = checkpoint.tensors
        kinds = {type(tensor.storage) for tensor in tensors.values()}
        is_in_files = all(issubclass(kind, Storage) for kind in kinds)
        #: Whether its plan serves any source with the same headers: no data went into it, and none is kept alive.
        self.has_reusable_plan = not (plan.read_early or Pieces in kinds or (hold and not is_in_files))
        if plan.read_early or not is_in_files:
            tensors = {name: self._header(stored, plan, originals, hold) for name, stored in tensors.items()}
        #: What partial updates are planned on. It needs no side file, since those may have changed or gone.
        self.headers = replace(checkpoint, tensors=tensors, config=plan.model_config, folder=None, feed=None)

    def holds(self, tensor: StoredTensor) -> bool:
        """Whether a plan's source is the base's, rather than an adapter's or a constant."""
        own = self.headers.tensors.get(tensor.name)
        if own is not None and isinstance(own.storage, Pieces):
            return any(piece.storage is tensor.storage for piece in own.storage.tensors)
        return own is not None and own.storage is tensor.storage

    def current(self, name: str) -> StoredTensor:
        """Where to read a tensor now. If it has been changed or freed, reading it raises."""
        stored = self.replaced.get(name) or self.headers.tensors[name]
        tensor = stored.storage.if_unchanged() if isinstance(stored.storage, BorrowedTensor) else None
        return stored if tensor is None else in_memory(tensor.detach(), name)

    def are_equal(self, first: str, second: str) -> bool:
        pair = [self.replaced.get(name) or self.headers.tensors[name] for name in (first, second)]
        if any(isinstance(tensor.storage, BorrowedTensor) for tensor in pair):
            sums = [getattr(tensor.storage, "checksum", None) for tensor in pair]
            return sums[0] is not None and sums[0] == sums[1]
        return same_bits(*Executor().tensors(list(map(Lazy.stored, pair)), torch.device("cpu")))

    def forget(self, name: str) -> None:
        tensors = {other: tensor for other, tensor in self.headers.tensors.items() if other != name}
        self.headers = replace(self.headers, tensors=tensors)

    def _header(
        self, stored: StoredTensor, plan: RankPlan, originals: Mapping[str, torch.Tensor], hold: bool
    ) -> StoredTensor:
        """A tensor that is in one place, so that a plan's patches show exactly what depends on it."""
        name = stored.name
        if name in plan.read_early:
            return in_memory(plan.read_early[name], name)
        if name in plan.joined:
            stored = patchwork(name, plan.joined[name])
        kept = remembered(stored, originals.get(name), hold=hold)
        if isinstance(kept.storage, Lazy):
            self.replaced[name] = kept
            return without_data(stored)
        return kept


def remembered(stored: StoredTensor, original: torch.Tensor | None = None, *, hold: bool = False) -> StoredTensor:
    """What to keep of a tensor: its place in files, or a borrowed `original` of data in memory."""
    data = stored.storage
    if isinstance(data, torch.Tensor):
        tensor = data if hold and original is None else original
        return stored._replace(storage=BorrowedTensor(stored.name, tensor, hold=hold))
    if isinstance(data, Lazy) and not all(isinstance(tensor.storage, Storage) for tensor in sources(data)):
        return without_data(stored)
    return stored


def originals_of(source: object, prefix: str = "") -> dict[str, torch.Tensor]:
    """The caller's own tensor objects, which outlive the detached ones of a checkpoint, by their cleaned names."""
    given: Mapping[str, object] = source if isinstance(source, Mapping) else {}
    if isinstance(source, Checkpoint):
        given = {name: tensor.storage for name, tensor in source.tensors.items()}
    tensors = ((name, tensor) for name, tensor in given.items() if isinstance(tensor, torch.Tensor))
    return {clean_name(clean_name(name).removeprefix(prefix)): tensor for name, tensor in tensors}


def without_data(stored: StoredTensor) -> StoredTensor:
    return StoredTensor(stored.name, stored.dtype, stored.shape, BorrowedTensor(stored.name))


def pinned_adapters(adapters: Sequence[OpenAdapter]) -> list[Adapter] | None:
    """The adapters as they are now, so that a later reload cannot take a newer version of one."""
    kept = []
    for adapter in adapters:
        files: Source = adapter.checkpoint
        if adapter.checkpoint.folder is None:
            tensors = adapter.checkpoint.tensors.items()
            files = {name: t.storage.to("cpu", copy=True) for name, t in tensors if isinstance(t.storage, torch.Tensor)}
        kept.append(Adapter(files, adapter.weight, config=adapter.config))
    return kept or None
