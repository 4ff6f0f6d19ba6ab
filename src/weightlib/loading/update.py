"""The state of one reload: which writes are due, and the tensors that have arrived for them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from weightlib.checkpoint import Checkpoint, Storage, StoredTensor
from weightlib.errors import CheckpointError, StaleWeightsError, WeightlibError
from weightlib.lazy.sources import Substitution, sources, unaliased
from weightlib.lazy.tensor import Lazy, in_memory
from weightlib.loading.arrivals import Arrivals
from weightlib.loading.base import gone, pinned, revived
from weightlib.loading.resident import WHOLE, Resident, Spot, Write, writes_for
from weightlib.options import LoadConfig
from weightlib.planner.model import PlannedModel
from weightlib.runtime.executor import Executor


def adapted_spots(writes: Iterable[Write], base: Checkpoint) -> dict[str, set[Spot]]:
    """The parts that are made from more than the base's tensors."""
    spots = defaultdict(set)
    for write in writes:
        if any(not _is_of(base, tensor) for value in write.values for tensor in sources(value)):
            for name in write.names:
                spots[name].add(write.spot)
    return dict(spots)


class Update:
    def __init__(self, resident: Resident, base: Checkpoint, model: PlannedModel) -> None:
        self.resident, self.base, self.model = resident, base, model
        self.alone = Executor(resident.options.reader)
        self._writes = writes_for(resident, model)
        self._adapted = adapted_spots(self._writes, base) if model.adapters else {}
        self._due: set[int] = set()
        self._done: set[int] = set()
        self._arrived: dict[str, StoredTensor] = {}
        #: What the base will hold in place of its own tensors, if this succeeds.
        self._replaced: dict[str, StoredTensor] = {}
        self._revived: dict[str, StoredTensor] = {}
        self._unaliased = unaliased(resident.tensors.values())
        self._needs: list[set[str]] = []
        self._needed_by: dict[str, list[int]] = defaultdict(list)

    def choose_all(self, kept: Mapping[str, StoredTensor]) -> None:
        self._replaced = dict(kept)
        self._due.update(range(len(self._writes)))

    def choose_changed(self, swaps_adapter: bool) -> None:
        """The writes that a new adapter or placement calls for, and those that mend an earlier failure."""
        resident = self.resident
        dirty: dict[str, set[Spot]] = defaultdict(set)
        for spots in (resident.stale, *((resident.adapted, self._adapted) if swaps_adapter else ())):
            for name, found in spots.items():
                dirty[name] |= found
        present = defaultdict(set)
        for write in self._writes:
            for name in write.names:
                present[name].add(write.spot)
        # Where the old parts and the new do not line up, the whole output is written.
        whole = {name for name, spots in dirty.items() if not spots <= present[name]}
        for n, write in enumerate(self._writes):
            if any(
                name in whole or write.spot in dirty.get(name, ()) or self._moved(name, write.spot)
                for name in write.names
            ):
                self._due.add(n)
        self._choose_checks(swaps_adapter)

    def _choose_checks(self, swaps_adapter: bool) -> None:
        """Those that read what a due write reads or a new adapter, or may concern an expert that has moved."""
        due = {t.name for n in self._due for value in self._writes[n].values for t in sources(value)}
        moved = self.resident.share.experts != self.model.share.experts
        for n, write in enumerate(self._writes):
            read = () if write.names else sources(write.values[0])
            if any(moved or t.name in due or (swaps_adapter and not _is_of(self.base, t)) for t in read):
                self._due.add(n)

    def expect_arrivals(self) -> Arrivals:
        for n, write in enumerate(self._writes):
            self._needs.append({t.name for value in write.values for t in sources(value) if _is_of(self.base, t)})
            for name in self._needs[n]:
                self._needed_by[name].append(n)
        return Arrivals(self.base, self.model)

    def receive(self, tensors: Mapping[str, StoredTensor], kept: Mapping[str, StoredTensor]) -> None:
        for name, tensor in tensors.items():
            self._replaced[name] = kept[name] if name in kept else gone(tensor)
            if name in self._needed_by:
                self._arrived[name] = tensor
                self._due.update(self._needed_by[name])

    def stream(self, batches: Iterable[Mapping[str, StoredTensor]]) -> None:
        """Write each tensor before asking for the next, since the stream may reuse its memory."""
        for accepted in batches:
            self.receive(accepted, {})
            touched = {n for name in accepted for n in self._needed_by.get(name, ())}
            ready = [n for n in sorted(touched) if self._needs[n] <= self._replaced.keys()]
            self.write(self.checked(ready, self.alone), self.alone)
            for held in {name for n in touched for name in self._needs[n]} & self._arrived.keys():
                data = self._arrived[held].storage
                if self._done.issuperset(self._needed_by[held]):
                    del self._arrived[held]
                elif held in accepted and isinstance(data, torch.Tensor):
                    self._arrived[held] = in_memory(data.clone(), held)

    def require_all(self) -> None:
        if absent := [name for name in self._needed_by if name not in self._replaced]:
            advice = "is missing from the new tensors: pass every tensor, or partial=True"
            raise CheckpointError(*(f"{name} {advice}" for name in absent))
        # What this rank did not need and was not given is out of date all the same.
        self._replaced = {name: gone(tensor) for name, tensor in self.base.tensors.items()} | self._replaced

    def remaining(self) -> list[int]:
        return sorted(self._due - self._done)

    def checked(self, numbers: Sequence[int], executor: Executor) -> list[Write]:
        """These writes on their actual sources, once all that can fail without writing has been tried."""
        actual = Substitution(self._actual)
        writes = [
            self._writes[n]._replace(values=[self._unaliased(actual(v)) for v in self._writes[n].values])
            for n in numbers
        ]
        files = {t.storage for w in writes for v in w.values for t in sources(v) if isinstance(t.storage, Storage)}
        for file in sorted(files, key=lambda file: file.name):
            file.prepare()
            file.check_unchanged()
        executor.tensors([value for w in writes if not w.names for value in w.values], torch.device("cpu"))
        self._done.update(numbers)
        return [write for write in writes if write.names]

    def write(self, writes: Sequence[Write], executor: Executor) -> None:
        for write in writes:
            for name in write.names:
                self.resident.stale.setdefault(name, set()).add(write.spot)
        executor.fill((w.values[0], w.target) for w in writes if isinstance(w.target, torch.Tensor))
        for write in writes:
            if callable(write.target):
                write.target(write.values, self.alone)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            stale = sorted(self.resident.stale)
            stale += [name for name, other in self.resident.shared.items() if other in self.resident.stale]
            if not stale:
                raise
            note = f"these tensors are now stale, until a reload succeeds: {', '.join(stale)}"
            if not isinstance(error, Exception):
                error.add_note(note)
                raise
            causes = error.problems if isinstance(error, WeightlibError) else (repr(error),)
            raise StaleWeightsError(note, *causes, stale=stale) from error

    def commit(self, options: LoadConfig) -> None:
        resident, model = self.resident, self.model
        resident.options, resident.share, resident.adapted = options, model.share, self._adapted
        resident.adapters, resident.model_config = pinned(model.adapters), self.base.config
        # Without its folder, a base that is partly replaced cannot be mistaken for the files.
        if any(tensor is not self.base.tensors[name] for name, tensor in self._replaced.items()):
            self.base = replace(self.base, tensors=self.base.tensors | self._replaced, folder=None)
        resident.base = self.base if model.planner else None
        resident.stale.clear()
        # The outputs' records would keep the first source alive, if it was in memory.
        for name, output in resident.outputs.items():
            resident.outputs[name] = output._replace(source=Lazy(output.shape, output.dtype, ()), expert=None)

    def _actual(self, tensor: StoredTensor) -> StoredTensor:
        if not _is_of(self.base, tensor):
            return tensor
        name = tensor.name
        if name not in self._arrived and name not in self._revived:
            self._revived[name] = revived(self.base.tensors[name])
        actual = self._arrived.get(name) or self._revived[name]
        if actual.storage is tensor.storage or name in self.base.pieces:
            return tensor
        return actual

    def _moved(self, name: str, spot: Spot) -> bool:
        resident = self.resident
        if any(name == weight.name for weight, _ in self.model.blueprint.opaque):
            # A callable may place experts in any way.
            return resident.options.expert_placement != self.model.blueprint.options.expert_placement
        layer = resident.outputs[name].expert_layer
        if layer is None:
            return False
        old, new = resident.share.experts[layer], self.model.share.experts[layer]
        return old != new and (spot == WHOLE or old[spot[0][0]] != new[spot[0][0]])


def _is_of(base: Checkpoint, tensor: StoredTensor) -> bool:
    candidates = base.pieces.get(tensor.name) or (base.tensors.get(tensor.name),)
    return any(own is not None and own.storage is tensor.storage for own in candidates)
