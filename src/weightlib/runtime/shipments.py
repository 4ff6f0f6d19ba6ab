"""Packs copies for a device into slots, so that many share one read and one send.

A model with experts has tens of thousands of copies, and 50 GB/s leaves 15 microseconds for each. So the loops here
avoid torch calls, which cost about two.
"""

import itertools
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

import torch

from weightlib.lazy.storage import Storage, StoredTensor
from weightlib.lazy.views import Copy, View
from weightlib.runtime.disk import BLOCK
from weightlib.runtime.runs import Runs
from weightlib.runtime.tasks import CopyTask, StackTask

#: Enough for any dtype, and for a device's widest loads.
ALIGNMENT = 16
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SlotCopy(NamedTuple):
    """A copy that keeps its dtype, and fits a slot."""

    #: Stands for the file, and is 0 for tensors in memory.
    file_id: int
    start: int
    nbytes: int
    tensor: StoredTensor
    #: Shared by the tensors of a stack, so its view may be another's.
    runs: Runs
    #: As `as_words` gives it.
    target: torch.Tensor

    @property
    def view(self) -> View:
        return self.runs.view._replace(tensor=self.tensor)


class Shipment:
    """The contents of one slot, all from one file or all from memory."""

    __slots__ = ("file", "nbytes", "placed", "ranges", "scattered")

    def __init__(self, file: Storage | None) -> None:
        self.file = file
        #: Each piece after its position in the slot, ascending.
        self.placed: list[tuple[int, SlotCopy]] = []
        #: The reads of contiguous pieces, with neighbours joined: [start in the file, position, length].
        self.ranges: list[list[int]] = []
        #: The other pieces, in groups of one geometry that lie back to back from a position on.
        self.scattered: list[tuple[int, list[SlotCopy]]] = []
        self.nbytes = 0

    def add_groups(self, groups: Iterable[list[SlotCopy]], position: int, alignment: int) -> "Shipment":
        position += -position % alignment
        for group in groups:
            position += -position % ALIGNMENT
            self.scattered.append((position, group))
            for piece in group:
                self.placed.append((position, piece))
                position += piece.nbytes
        return self


def as_words(target: torch.Tensor) -> torch.Tensor:
    """Flat bytes if `target` is contiguous, and otherwise integers.

    Every device can copy these, and CUDA's fused copy would take floats through float32, which changes a NaN's bits.
    """
    if target.is_contiguous():
        return target.as_strided((target.numel(),), (1,)).view(torch.uint8)
    return target.view(_WORDS.get(target.itemsize, target.dtype))


def shipments(tasks: Iterable[CopyTask | StackTask], capacity: int, *, on_blocks: bool) -> list[Shipment]:
    """With `on_blocks`, each range lies in the slot as it does in the disk's blocks, which O_DIRECT needs."""
    largest = capacity - 2 * BLOCK * on_blocks
    pieces: list[SlotCopy] = []
    for task in tasks:
        pieces += _of_stack(task, largest) if isinstance(task, StackTask) else _of_copy(task.copy, largest)
    by_file: dict[int, list[SlotCopy]] = {}
    for file_id, group in itertools.groupby(pieces, itemgetter(0)):
        by_file.setdefault(file_id, []).extend(group)
    alignment = BLOCK if on_blocks else ALIGNMENT
    return [one for own in by_file.values() for one in _packed(sorted(own, key=itemgetter(1)), capacity, alignment)]


def _of_copy(copy: Copy, largest: int) -> Iterator[SlotCopy]:
    storage = copy.view.tensor.storage
    file_id = id(storage) if isinstance(storage, Storage) else 0
    for view, target in copy.split(largest):
        yield SlotCopy(file_id, view.start, target.nbytes, view.tensor, Runs.of(view), as_words(target))


def _of_stack(task: StackTask, largest: int) -> list[SlotCopy]:
    view, targets = task.first, task.targets
    nbytes, skipped, runs = view.nbytes, view.start - view.tensor.offset, Runs.of(view)
    if nbytes > largest or not targets[0].is_contiguous():
        return [piece for copy in task.copies() for piece in _of_copy(copy, largest)]
    rows = targets.as_strided((len(targets), nbytes // targets.itemsize), (targets.stride(0), 1)).view(torch.uint8)
    return [
        SlotCopy(id(tensor.storage), tensor.offset + skipped, nbytes, tensor, runs, row)
        for tensor, row in zip(task.tensors, rows.unbind(), strict=True)
    ]


def _packed(pieces: list[SlotCopy], capacity: int, alignment: int) -> Iterator[Shipment]:
    """`pieces` are of one file, in its order. In a slot the ranges come first, up to `end`, and then the groups."""
    storage = pieces[0].tensor.storage
    file = storage if isinstance(storage, Storage) else None
    phase = BLOCK if alignment == BLOCK else 1
    shipment, end, stop, grouped_bytes = Shipment(file), 0, -1, 0
    groups: dict[object, list[SlotCopy]] = {}
    for piece in pieces:
        _, start, nbytes, tensor, runs, _ = piece
        is_range = file is not None and not runs.outer_axes
        position = end if start == stop or not is_range else end + -end % alignment + start % phase
        reach = position + nbytes * is_range
        if shipment.nbytes and reach + -reach % alignment + grouped_bytes + nbytes * (not is_range) > capacity:
            yield shipment.add_groups(groups.values(), end, alignment)
            shipment, end, stop, grouped_bytes, groups = Shipment(file), 0, -1, 0, {}
            position = start % phase
        shipment.nbytes += nbytes
        if not is_range:
            groups.setdefault((runs.view.shape, runs.view.strides, tensor.dtype), []).append(piece)
            grouped_bytes += nbytes + -nbytes % ALIGNMENT
            continue
        if start == stop:
            shipment.ranges[-1][2] += nbytes
        else:
            shipment.ranges.append([start, position, nbytes])
        shipment.placed.append((position, piece))
        end, stop = position + nbytes, start + nbytes
    yield shipment.add_groups(groups.values(), end, alignment)
