"""The receiving side: what a rank's tasks wait for, and where it goes when it arrives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from weightlib.cluster.addresses import Addresses, Pattern
from weightlib.cluster.read_schedule import Schedule, Spans
from weightlib.lazy.tensor import Shape
from weightlib.lazy.views import View, row_major
from weightlib.runtime.memory import allocate
from weightlib.runtime.served import served, view_in
from weightlib.runtime.tasks import CopyTask, Task

#: A round, and the bytes wanted in it.
Request: TypeAlias = tuple[int, Pattern]

_DUE_STEPS = 1 << 30


@dataclass(slots=True)
class _PackedView:
    """The packed bytes of one view."""

    pattern: Pattern
    strides: Shape
    view: View
    due: int
    users: int = 0
    #: The round that completes it, or `None` if this rank reads the view for itself.
    arrival: int | None = None
    data: torch.Tensor | None = None


class _Delivery(NamedTuple):
    sender: int
    packed: _PackedView
    offset: int
    nbytes: int


class Inbox:
    """Holds each view's bytes from their arrival until the last task that needs them has been handed out."""

    def __init__(self, tasks: Sequence[Task], addresses: Addresses) -> None:
        self._packed: dict[object, _PackedView] = {}
        self._needs: list[tuple[Task, list[object]]] = []
        self._deliveries: dict[int, list[_Delivery]] = defaultdict(list)
        self._ready: dict[int, list[tuple[Task, list[object]]]] = defaultdict(list)
        self.nbytes = sum(task.nbytes for task in tasks)
        done = 0
        for task in tasks:
            keys: list[object] = []
            for view in task.views():
                key = view.key
                if key not in self._packed and (found := addresses.pattern_of(view)):
                    self._packed[key] = _PackedView(*found, view, due=done * _DUE_STEPS // max(self.nbytes, 1))
                if key in self._packed:
                    self._packed[key].users += 1
                    keys.append(key)
            self._needs.append((task, keys))
            done += task.nbytes

    def spans(self) -> Spans:
        """A view with several users is listed twice, so that the schedule has it read once and kept."""
        rows = [
            (packed.pattern.start, packed.pattern.stop, packed.due)
            for packed in self._packed.values()
            for _ in range(min(packed.users, 2))
        ]
        return np.array(rows, dtype=np.int64).reshape(-1, 3)

    def order(self, schedule: Schedule, ranks: int) -> list[list[Request]]:
        """What to ask of each rank. It answers in the same order."""
        requests: list[list[Request]] = [[] for _ in range(ranks)]
        for packed in self._packed.values():
            offset = 0
            for start, stop, reader, round_ in schedule.overlapping(packed.pattern.start, packed.pattern.stop):
                parts = list(packed.pattern.clipped(start, stop))
                if nbytes := sum(part.nbytes for part in parts):
                    requests[reader] += [(round_, part) for part in parts]
                    self._deliveries[round_].append(_Delivery(reader, packed, offset, nbytes))
                    packed.arrival = max(packed.arrival or 0, round_)
                    offset += nbytes
        for deliveries in self._deliveries.values():
            deliveries.sort(key=lambda delivery: delivery.sender)
        return requests

    def line_up(self, rounds: int, device: torch.device) -> None:
        """Give each task its round. Those that wait for nothing are spread evenly, to overlap the exchange."""
        done = 0
        for task, keys in self._needs:
            arrivals = {key: arrival for key in keys if (arrival := self._packed[key].arrival) is not None}
            if not arrivals:
                self._ready[done * rounds // (self.nbytes + 1)].append((task, []))
            elif not self._receive_in_place(task, self._packed[keys[0]], device):
                self._ready[max(arrivals.values())].append((task, [key for key in keys if key in arrivals]))
            done += task.nbytes

    def sizes(self, round_: int, ranks: int) -> list[int]:
        sizes = [0] * ranks
        for delivery in self._deliveries[round_]:
            sizes[delivery.sender] += delivery.nbytes
        return sizes

    def unpack(self, round_: int, incoming: torch.Tensor) -> None:
        position = 0
        with torch.inference_mode():
            for _, packed, offset, nbytes in self._deliveries.pop(round_, []):
                if packed.data is None:
                    packed.data = allocate((packed.pattern.nbytes,), torch.uint8, incoming.device)
                packed.data[offset : offset + nbytes] = incoming[position : position + nbytes]
                position += nbytes

    def take_ready(self, round_: int) -> Iterator[tuple[Task, int]]:
        """The tasks that can run after this round, each with the bytes that it holds.

        Those are freed with the task's whole batch, by when a device has finished copying from them.
        """
        for task, keys in self._ready.pop(round_, []):
            held: dict[object, View] = {}
            for key in keys:
                packed = self._packed[key]
                assert packed.data is not None
                held[key] = view_in(packed.data, packed.view, packed.strides)
                packed.users -= 1
                if not packed.users:
                    packed.data = None
            yield served(task, held), sum(self._packed[key].pattern.nbytes for key in held)

    def _receive_in_place(self, task: Task, packed: _PackedView, device: torch.device) -> bool:
        """Let a plain copy's bytes be unpacked into its target, which leaves the task nothing to do."""
        if not isinstance(task, CopyTask) or packed.users > 1:
            return False
        view, target = task.copy
        is_dense = packed.strides == row_major(view.shape) and target.is_contiguous()
        if not is_dense or (target.dtype, target.device) != (view.tensor.dtype, device):
            return False
        packed.data = target.as_strided((target.numel(),), (1,)).view(torch.uint8)
        return True
