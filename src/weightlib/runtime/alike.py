"""Groups small copies from cached files that differ only in where they begin and land.

A model with experts has tens of thousands, and reading one alone takes more Python than copying.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import torch

from weightlib.collector import collector_paused
from weightlib.lazy.storage import Storage, StoredTensor
from weightlib.lazy.tensor import Shape
from weightlib.lazy.views import Copy, View
from weightlib.runtime.memory import bytes_at
from weightlib.runtime.reader import Alike, Reader
from weightlib.runtime.runs import Runs
from weightlib.runtime.tasks import CopyTask, StackTask, Task, Transfer, unstacked

#: The most bytes of a file, with the gaps, that a group covers, and the most runs in it.
GROUP_BYTES, _GROUP_RUNS = 8 << 20, 16 << 10

#: A view's offset, shape, strides and dtype.
_Geometry: TypeAlias = tuple[int, Shape, Shape, torch.dtype]
#: A stored tensor's place in its file, the address that its part goes to, the tensor, and the address's owner.
#: The owner is held because a worker may outlive its caller, after a second Ctrl-C.
_Member: TypeAlias = tuple[int, int, StoredTensor, torch.Tensor]


class _Group(NamedTuple):
    reader: Reader
    file: Storage
    #: Of the first member.
    runs: Runs
    members: Sequence[_Member]

    @property
    def nbytes(self) -> int:
        return self.runs.view.nbytes * len(self.members)

    @property
    def scratch_bytes(self) -> int:
        return 0

    def sources(self) -> Sequence[StoredTensor]:
        return [tensor for _, _, tensor, _ in self.members]

    def views(self) -> Iterator[View]:
        return (self.runs.view._replace(tensor=tensor) for tensor in self.sources())

    def run(self, transfer: Transfer) -> None:
        first = self.runs.view
        skipped = first.start - first.tensor.offset
        offsets, addresses, _, _ = zip(*self.members, strict=True)
        alike = Alike(self.runs, [offset + skipped for offset in offsets], addresses)
        if not (alike.is_worth_listing and self.reader.read_alike(self.file, [alike])):
            for view, address in zip(self.views(), addresses, strict=True):
                target = torch.frombuffer(bytes_at(address, view.nbytes), dtype=view.tensor.dtype)
                transfer(Copy(view, target.view(view.shape)))


def grouped(tasks: Sequence[Task], reader: Reader) -> Sequence[Task]:
    """The same work in fewer tasks."""
    alone: list[Task] = []
    alike: dict[_Geometry, dict[Storage, list[_Member]]] = {}
    with collector_paused():
        for task in tasks:
            if isinstance(task, CopyTask) and _can_join(*task.copy):
                view, target = task.copy
                members = [(view.tensor.offset, target.data_ptr(), view.tensor, target)]
            elif isinstance(task, StackTask) and _can_join(task.first, task.targets[0]):
                view, tensors, targets = task
                first, step = targets.data_ptr(), targets.stride(0) * targets.itemsize
                members = [(tensor.offset, first + n * step, tensor, targets) for n, tensor in enumerate(tensors)]
            else:
                alone += unstacked([task])
                continue
            by_file = alike.setdefault((view.offset, view.shape, view.strides, view.tensor.dtype), defaultdict(list))
            for member in members:
                by_file[member[2].storage].append(member)  # type: ignore[index]
        for geometry, by_file in alike.items():
            for file, members in by_file.items():
                alone += _groups(reader, file, Runs.of(View(members[0][2], *geometry[:3])), members)
    return alone


def _can_join(view: View, target: torch.Tensor) -> bool:
    """Whether the target's memory is the view's runs, one after another, and small."""
    is_verbatim = target.is_cpu and target.dtype is view.tensor.dtype and target.is_contiguous()
    return is_verbatim and isinstance(view.tensor.storage, Storage) and 0 < target.nbytes <= GROUP_BYTES // 4


def _groups(reader: Reader, file: Storage, runs: Runs, members: list[_Member]) -> Iterator[_Group]:
    members.sort(key=itemgetter(0))
    size = max(min(GROUP_BYTES // runs.view.span, _GROUP_RUNS * runs.length // runs.view.nbytes), 1)
    return (_Group(reader, file, runs, members[n : n + size]) for n in range(0, len(members), size))
