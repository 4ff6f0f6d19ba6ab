"""One reload under way: which writes are due, and the tensors that have come for them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from weightlib.checkpoint import Checkpoint, StoredTensor
from weightlib.errors import CheckpointError, ReadError
from weightlib.lazy.sources import Substitution, sources
from weightlib.lazy.storage import Pieces
from weightlib.lazy.tensor import in_memory
from weightlib.loading.base import Base, originals_of, remembered, without_data
from weightlib.loading.destination import Destination, Write
from weightlib.loading.group import lone_executor
from weightlib.loading.incoming_names import IncomingNames
from weightlib.loading.resident import Resident
from weightlib.loading.write_plan import PlannedWrite, WritePlan
from weightlib.runtime.executor import Executor


class Update:
    """If its plan was made on the base's headers, tensors that it is not given are read from the base."""

    def __init__(self, resident: Resident, write_plan: WritePlan, due: Iterable[int], base: Base | None) -> None:
        """`base` is what the weights will remember as their source."""
        self.write_plan, self.base = write_plan, base
        #: The source whose tensors came by name, if they came all at once.
        self.source: Checkpoint | None = None
        self.lone_executor = lone_executor(resident.options)
        #: What the base will hold in place of its own tensors, if this succeeds.
        self.replaced: dict[str, StoredTensor] = {}
        #: The new values of experts' input scales, which count even where this rank holds other experts.
        self.input_scales: dict[str, list[float] | None] = {}
        self._resident = resident
        self._due = set(due)
        self._done: set[int] = set()
        #: The given tensors that some write still needs, and those of the base that one has needed.
        self._given: dict[str, StoredTensor] = {}
        self._reused: dict[str, StoredTensor] = {}

    def divert(self, destination: Destination) -> None:
        """Write there, and leave the resident tensors alone."""
        self._resident = replace(self._resident, destination=destination)

    def receive(self, source: Checkpoint, original: object) -> None:
        """Take some or all of the base's tensors. `original` is the source as the caller gave it."""
        self.source = source
        accepted = self._incoming.accept(source)
        self._take(accepted, originals_of(original, self._incoming.prefix))

    def replace_all(self, source: Checkpoint, original: object) -> None:
        """`receive`, for a source whose names, shapes and dtypes are the base's own."""
        self.source = source
        self._take(source.tensors, originals_of(original, source.dropped_prefix))

    def stream(self, batches: Iterable[Checkpoint], partial: bool) -> None:
        """Write each tensor before asking for the next, since the stream may reuse its memory."""
        needs, needed_by = self.write_plan.needs, self.write_plan.needed_by
        for accepted in map(functools.partial(self._incoming.accept, more_follow=True), batches):
            self._take(accepted, {})
            touched = {n for name in accepted for n in needed_by.get(name, ())}
            ready = [n for n in sorted(touched) if needs[n] <= self.replaced.keys()]
            self._write(ready, self.lone_executor)
            for name in {name for n in ready for name in needs[n]} | (accepted.keys() & self._given.keys()):
                if self._done.issuperset(needed_by[name]):
                    self._given.pop(name, None)
                elif name in accepted and isinstance(data := accepted[name].storage, torch.Tensor):
                    self._given[name] = in_memory(data.clone(), name)
        self._incoming.check_complete()
        if not partial:
            self.require_all()
        self.write_remaining(self.lone_executor)

    def require_all(self) -> None:
        if absent := [name for name in self.write_plan.needed_by if name not in self.replaced]:
            advice = "is missing from the new tensors: pass every tensor, or partial=True"
            raise CheckpointError(*(f"{name} {advice}" for name in absent))
        # What this rank did not need and was not given is out of date all the same.
        headers = self.write_plan.plan.checkpoint.tensors
        self.replaced |= {name: without_data(tensor) for name, tensor in headers.items() if name not in self.replaced}
        self.input_scales = dict.fromkeys(self._resident.input_scales.group_of) | self.input_scales

    def write_remaining(self, executor: Executor) -> None:
        self._write(sorted(self._due - self._done), executor)

    @functools.cached_property
    def _incoming(self) -> IncomingNames:
        assert self.write_plan.spellings is not None
        return IncomingNames(self.write_plan.spellings, self.write_plan.plan.config.ignore)

    def _take(self, tensors: Mapping[str, StoredTensor], originals: Mapping[str, torch.Tensor]) -> None:
        needed_by = self.write_plan.needed_by
        self.input_scales |= self._resident.input_scales.read(tensors)
        for name, tensor in tensors.items():
            original = originals.get(name)
            is_as_given = original is not None and original.shape == tensor.shape
            self.replaced[name] = remembered(tensor, original if is_as_given else None)
            if name in needed_by:
                self._given[name] = tensor
                self._due.update(needed_by[name])

    def _write(self, numbers: Sequence[int], executor: Executor) -> None:
        """Put the writes on their actual sources, try all that can fail without writing, and write."""
        writes = [self.write_plan.writes[n] for n in numbers]
        if self.write_plan.base is not None:
            actual = Substitution(self._actual)
            writes = [write._replace(values=list(map(actual, write.values))) for write in writes]
        self._check_adapters(writes)
        checks = [write.values[0] for write in writes if not write.names and write.rebuild is None]
        destination = self._resident.destination
        destination.check(checks, (value for write in writes for value in write.values), executor)
        destination.reserve(name for write in writes for name in write.names)
        self._done.update(numbers)
        patches = [Write(w.names[0], w.values[0], w.region) for w in writes if w.names and w.rebuild is None]
        destination.write(patches, executor)
        for write in writes:
            if write.rebuild is not None:
                write.rebuild.run(write.values, self._resident, self.lone_executor)

    def _actual(self, tensor: StoredTensor) -> StoredTensor:
        base, name = self.write_plan.base, tensor.name
        if base is None or not base.holds(tensor):
            return tensor
        if name not in self._given and name not in self._reused:
            self._reused[name] = base.current(name)
        actual = self._given.get(name) or self._reused[name]
        return tensor if actual.storage is tensor.storage or isinstance(actual.storage, Pieces) else actual

    def _check_adapters(self, writes: Sequence[PlannedWrite]) -> None:
        """So that a changed adapter is reported with its own remedy."""
        files = [file for adapter in self.write_plan.plan.adapters for file in adapter.checkpoint.files]
        read = {id(t.storage) for write in writes if files for value in write.values for t in sources(value)}
        try:
            self.lone_executor.prepare([file for file in files if id(file) in read])
        except ReadError as error:
            remedy = "It is the merged adapter's. To merge what is there now, pass lora= as well; lora=None drops it"
            raise ReadError(*(f"{problem.partition('. ')[0]}. {remedy}" for problem in error.problems)) from error
