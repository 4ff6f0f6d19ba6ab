"""Decides where each task runs, and sends each copy the way that its two ends need."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from weightlib.collector import collector_paused
from weightlib.lazy.views import Copy
from weightlib.runtime import devices
from weightlib.runtime.devices import CPU
from weightlib.runtime.lanes import Lane
from weightlib.runtime.pipeline import DeviceThread, Pipeline, copy_from_memory
from weightlib.runtime.reader import Reader
from weightlib.runtime.served import ServedTask, unserved
from weightlib.runtime.tasks import CopyTask, StackTask, StepTask, Task, ZeroTask
from weightlib.runtime.waves import Waves, is_on_host
from weightlib.runtime.workers import run_in_threads


def computes_on(device: torch.device, compute: str) -> bool:
    """`compute` is `LoadConfig.compute`. A device without streams shares its memory with the CPU, and lacks much."""
    return device != CPU and (compute == "device" or (compute == "auto" and devices.has_streams(device)))


def placed(task: Task, compute: str) -> Task:
    """The task, on the device that it writes to if it is a step that may run there."""
    if not isinstance(task, StepTask) or task.wanted[0].target.is_cpu or not task.step.runs_anywhere:
        return task
    device, *others = destinations(task)
    return task._replace(device=device) if computes_on(device, compute) and not others else task


def destinations(task: Task) -> set[torch.device]:
    """The devices that a task writes to."""
    task = unserved(task)
    if isinstance(task, StepTask):
        return {wanted.target.device for wanted in task.wanted}
    if isinstance(task, CopyTask):
        return {task.copy.target.device}
    if isinstance(task, StackTask):
        return {task.targets.device}
    return {task.target.device if isinstance(task, ZeroTask) else CPU}


class _DeviceJob(NamedTuple):
    run: Callable[[], None]
    nbytes: int


class Router:
    """One run. `run_on_devices` does what devices can, and leaves the rest to be run on the CPU with `transfer`."""

    def __init__(self, reader: Reader, lanes: dict[torch.device, list[Lane]], compute: str) -> None:
        self._reader, self._lanes, self._compute = reader, lanes, compute
        self._thread = DeviceThread()
        self._pipelines: dict[torch.device, Pipeline] = {}
        self._waves: list[Waves] = []

    def run_on_devices(self, tasks: Sequence[Task], advance: Callable[[int], None] | None) -> list[Task]:
        """Returns the tasks for the CPU."""
        by_device: dict[torch.device, list[Task]] = defaultdict(list)
        for_cpu = []
        for task in tasks:
            written = () if type(task) is CopyTask and task.copy.target.is_cpu else destinations(task) - {CPU}
            for device in written:
                by_device[device].append(task)
            if not (written and self._needs_no_cpu(task)):
                for_cpu.append(task)
        jobs = [job for device, own in by_device.items() for job in self._open(device, own)]

        def work(job: _DeviceJob) -> None:
            job.run()
            if advance is not None:
                advance(job.nbytes)

        try:
            run_in_threads(work, jobs, self._reader.threads)
        finally:
            jobs.clear()  # A worker's traceback reaches this list, and through it every output.
        return [*(_on_cpu(task) for waves in self._waves for task in waves.left_to_the_cpu()), *for_cpu]

    def transfer(self, copy: Copy) -> None:
        if copy.target.is_cpu:
            self._to_host(copy)
        else:
            self._pipelines[copy.target.device].upload(copy, self._to_host)

    def close(self) -> None:
        self._thread.close()
        for pipeline in self._pipelines.values():
            pipeline.close()
        for waves in self._waves:
            waves.close()

    def _needs_no_cpu(self, task: Task) -> bool:
        task = unserved(task)
        if isinstance(task, CopyTask):
            view, target = task.copy
            return (
                view.tensor.dtype == target.dtype or not is_on_host(view) or computes_on(target.device, self._compute)
            )
        return not isinstance(task, StepTask) or task.device != CPU

    def _open(self, device: torch.device, tasks: Sequence[Task]) -> list[_DeviceJob]:
        """Open a pipeline for the tasks that write to `device`."""
        nbytes = sum(task.nbytes for task in tasks)
        pipeline = Pipeline(device, nbytes, self._lanes.setdefault(device, []), self._reader, self._thread)
        waves = Waves(pipeline)
        self._pipelines[device] = pipeline
        self._waves.append(waves)
        plain, computed = [], []
        for task in tasks:
            if isinstance(task, StackTask) or (isinstance(task, CopyTask) and _is_upload(task.copy)):
                plain.append(task)
            elif self._needs_no_cpu(task):
                computed.append(task)
        with collector_paused():
            jobs = [_DeviceJob(partial(pipeline.ship, shipment), shipment.nbytes) for shipment in pipeline.pack(plain)]
        jobs += [
            _DeviceJob(partial(waves.run, wave), sum(task.nbytes for task in wave)) for wave in waves.divide(computed)
        ]
        pipeline.open([job.nbytes for job in jobs] + [0] * (len(tasks) - len(plain) - len(computed)))
        return jobs

    def _to_host(self, copy: Copy) -> None:
        storage = copy.view.tensor.storage
        if not isinstance(storage, torch.Tensor):
            self._reader.read(copy)
        elif storage.is_cpu or devices.has_streams(storage.device):
            copy_from_memory(copy)
        else:
            self._thread.call(copy_from_memory, copy)


def _is_upload(copy: Copy) -> bool:
    return copy.view.tensor.dtype == copy.target.dtype and is_on_host(copy.view)


def _on_cpu(task: Task) -> Task:
    if isinstance(task, ServedTask):
        return task._replace(task=_on_cpu(task.task))
    return task._replace(device=CPU) if isinstance(task, StepTask) else task
