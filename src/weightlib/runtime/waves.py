"""Casts and steps on a device.

A wave is a few tasks. Workers upload the stored bytes that they need, and the device's thread runs them on the
caller's stream, so that their temporaries go back to the memory that the caller allocates from.
"""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch

from weightlib.lazy.flags import flags_deferred
from weightlib.lazy.views import Copy, View, row_major
from weightlib.runtime import devices
from weightlib.runtime.devices import Fence
from weightlib.runtime.pipeline import Pipeline, copy_from_memory
from weightlib.runtime.served import served, unserved, view_in
from weightlib.runtime.shipments import ALIGNMENT
from weightlib.runtime.tasks import CopyTask, StepTask, Task
from weightlib.runtime.workers import Budget, run_in_threads

#: The most stored bytes that wait on the device for their tasks.
STAGED_BYTES = 256 << 20
WAVE_ELEMENTS = 16 << 20

_log = logging.getLogger(__name__)


class Waves:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._device = pipeline, pipeline.device
        self._budget = Budget(STAGED_BYTES)
        #: Each wave that has checked its data, with a flag on the device that says that all was well.
        self._flagged: list[tuple[Sequence[Task], torch.Tensor]] = []
        self._unsupported_kinds: set[object] = set()
        self._unsupported: list[Task] = []

    def divide(self, tasks: Sequence[Task]) -> Iterator[list[Task]]:
        sizes, reader = list(map(_elements, tasks)), self._pipeline.reader
        limit = min(WAVE_ELEMENTS, sum(sizes) // reader.threads if reader.waits else math.inf)
        wave: list[Task] = []
        elements = 0
        for task, size in zip(tasks, sizes, strict=True):
            if wave and elements + size > limit:
                yield wave
                wave, elements = [], 0
            wave.append(task)
            elements += size
        if wave:
            yield wave

    def run(self, wave: Sequence[Task]) -> None:
        """Call it in a worker. It returns once the wave is queued on the device."""
        if any(_kind(task) in self._unsupported_kinds for task in wave):
            self._unsupported += wave
            return
        views = {view.key: view for task in wave for view in task.views() if is_on_host(view)}
        sizes = [view.nbytes + -view.nbytes % ALIGNMENT for view in views.values()]
        with self._budget.reserve(sum(sizes)), self._scratch():
            fetched, landings = self._stage(list(views.values()), sizes) if views else ({}, [])
            self._pipeline.thread.call(self._compute, wave, fetched, landings)
            fetched.clear()

    def left_to_the_cpu(self) -> list[Task]:
        """The tasks that the device could not run, or whose data it doubts. This is the one read of the flags."""
        verdicts = self._pipeline.thread.call(self._read_flags) if self._flagged else []
        doubted = (wave for (wave, _), is_fine in zip(self._flagged, verdicts, strict=True) if not is_fine)
        return [*itertools.chain(*doubted), *self._unsupported]

    def close(self) -> None:
        self._flagged.clear()
        self._unsupported.clear()

    def _stage(self, views: Sequence[View], sizes: list[int]) -> tuple[dict[object, View], list[Fence]]:
        """Upload the views. Returns what stands in for each, and the fences after which they are there."""
        pipeline, nbytes = self._pipeline, sum(sizes)
        if pipeline.callers_stream is None:
            buffer, allocated = pipeline.thread.call(self._allocate, nbytes)
        else:
            buffer, allocated = self._allocate(nbytes)
        fetched: dict[object, View] = {}
        copies = []
        for view, room in zip(views, buffer.split_with_sizes(sizes), strict=True):
            data = room[: view.nbytes]
            fetched[view.key] = view_in(data, view, row_major(view.shape))
            copies.append(CopyTask(Copy(view, data.view(view.tensor.dtype).view(view.shape))))
        # Few large waves fit the budget, so each takes its share of the workers.
        workers = min(math.ceil(nbytes / STAGED_BYTES * pipeline.reader.threads), pipeline.reader.threads)
        loads = [(shipment, Fence(self._device)) for shipment in pipeline.pack(copies)]
        if workers > 1:
            run_in_threads(lambda load: pipeline.ship(load[0], allocated, load[1]), loads, workers)
        else:
            for shipment, landed in loads:
                pipeline.ship(shipment, allocated, landed)
        return fetched, [landed for _, landed in loads]

    def _allocate(self, nbytes: int) -> tuple[torch.Tensor, Fence]:
        """Earlier waves may still be queued to use this memory, up to the fence."""
        devices.use_stream(self._pipeline.callers_stream)
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device), Fence(self._device).record()

    def _compute(self, wave: Sequence[Task], fetched: dict[object, View], landings: Sequence[Fence]) -> None:
        devices.use_stream(self._pipeline.callers_stream)
        for landed in landings:
            landed.block_stream()
        with flags_deferred() as flags:
            for task in wave:
                try:
                    served(task, fetched).run(copy_from_memory)
                except (RuntimeError, TypeError) as error:
                    if devices.is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                        raise
                    # Back ends have no one class for what they lack. If the fault is the task's, the CPU raises it.
                    _log.info("%s cannot run a step, so the CPU does: %s", self._device, str(error))
                    self._unsupported_kinds.add(_kind(task))
                    self._unsupported.append(task)
        if flags:
            # A source on another GPU is checked there.
            self._flagged.append((wave, torch.stack([flag.to(self._device) for flag in flags]).all()))

    def _read_flags(self) -> list[bool]:
        devices.use_stream(self._pipeline.callers_stream)
        with self._scratch():
            return torch.stack([flag for _, flag in self._flagged]).tolist()

    def _scratch(self) -> AbstractContextManager[None]:
        remedy = 'free some of it, or load with compute="cpu"'
        return devices.enough_memory(f"memory on {self._device} for casts, merges and quantization", remedy)


def is_on_host(view: View) -> bool:
    storage = view.tensor.storage
    return not isinstance(storage, torch.Tensor) or storage.is_cpu


def _elements(task: Task) -> int:
    task = unserved(task)
    if isinstance(task, StepTask):
        return math.prod(map(len, task.box))
    return task.copy.target.numel() if isinstance(task, CopyTask) else 0


def _kind(task: Task) -> object:
    """Equal for tasks that need the same of a device."""
    task = unserved(task)
    if isinstance(task, StepTask):
        function = task.step.function
        return getattr(function, "func", function), *(operand.value.dtype for operand in task.step.operands)
    return (task.copy.view.tensor.dtype, task.copy.target.dtype) if isinstance(task, CopyTask) else type(task)
