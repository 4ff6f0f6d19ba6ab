"""Tasks whose bytes have been fetched for them, by other ranks or onto a device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Shape
from weightlib.lazy.views import Copy, View
from weightlib.runtime.tasks import CopyTask, Task, Transfer


class ServedTask(NamedTuple):
    task: Task
    #: What stands in for a view, by its key.
    fetched: Mapping[object, View]

    @property
    def nbytes(self) -> int:
        return self.task.nbytes

    @property
    def scratch_bytes(self) -> int:
        return self.task.scratch_bytes

    def sources(self) -> Sequence[StoredTensor]:
        return self.task.sources()

    def views(self) -> Iterator[View]:
        return (self.fetched.get(view.key, view) for view in self.task.views())

    def run(self, transfer: Transfer) -> None:
        self.task.run(lambda copy: transfer(Copy(self.fetched.get(copy.view.key, copy.view), copy.target)))


def served(task: Task, fetched: Mapping[object, View]) -> Task:
    if isinstance(task, CopyTask):
        view, target = task.copy
        return CopyTask(Copy(fetched.get(view.key, view), target))
    return ServedTask(task, fetched) if fetched else task


def unserved(task: Task) -> Task:
    return task.task if isinstance(task, ServedTask) else task


def view_in(data: torch.Tensor, view: View, strides: Shape) -> View:
    """`view`, in the bytes `data`, where its elements lie at these strides."""
    typed = data.view(view.tensor.dtype)
    return View(StoredTensor(view.tensor.name, typed.dtype, (typed.numel(),), typed), 0, view.shape, strides)
