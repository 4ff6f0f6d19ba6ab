"""Turns a receiver's tasks into rounds of pieces, each of which comes from one sender."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from weightlib.lazy.feed import PeerMemory
from weightlib.lazy.views import View
from weightlib.runtime.tasks import CopyTask, Task
from weightlib.sync.catalog import BLOCK_SPACING
from weightlib.sync.pieces import Piece, dtype_name
from weightlib.weights.contents import is_ordinary_float

#: What a receiver takes in between two meetings, unless one task needs more.
ROUND_BYTES = 32 << 20


class Delivery(NamedTuple):
    peer: PeerMemory
    piece: Piece
    view: View
    #: Where a plain copy goes. Without one, the piece is for its round's tasks.
    target: torch.Tensor | None


@dataclass
class Round:
    #: By the rank of their sender.
    deliveries: dict[int, list[Delivery]] = field(default_factory=lambda: defaultdict(list))
    tasks: list[Task] = field(default_factory=list)
    nbytes: int = 0


def rounds_of(tasks: Sequence[Task]) -> tuple[list[Round], list[Task]]:
    """The rounds, and the tasks that need nothing from a sender."""
    needs = [(task, list(_deliveries(task))) for task in tasks]
    rounds: list[Round] = []
    computed_from: set[object] = set()
    for task, deliveries, nbytes in _interleaved([need for need in needs if need[1]]):
        if not rounds or rounds[-1].nbytes + nbytes > ROUND_BYTES:
            rounds.append(Round())
            computed_from.clear()
        current = rounds[-1]
        current.nbytes += nbytes
        if deliveries[0].target is None:
            current.tasks.append(task)
            deliveries = [delivery for delivery in deliveries if delivery.view.key not in computed_from]
            computed_from.update(delivery.view.key for delivery in deliveries)
        for delivery in deliveries:
            current.deliveries[delivery.peer.rank].append(delivery)
    return rounds, [task for task, deliveries in needs if not deliveries]


def _deliveries(task: Task) -> Iterator[Delivery]:
    target = task.copy.target if isinstance(task, CopyTask) else None
    for view in task.views() if target is not None else {view.key: view for view in task.views()}.values():
        tensor, offset, shape, strides = view
        if isinstance(tensor.storage, PeerMemory):
            dtype = tensor.dtype
            if target is not None and target.itemsize < dtype.itemsize:
                dtype = target.dtype if is_ordinary_float(dtype) and is_ordinary_float(target.dtype) else dtype
            piece = Piece(tensor.offset // BLOCK_SPACING, offset, shape, strides, dtype_name(dtype))
            yield Delivery(tensor.storage, piece, view, target)


def _interleaved(needs: Sequence[tuple[Task, list[Delivery]]]) -> list[tuple[Task, list[Delivery], int]]:
    """In an order that keeps every sender busy to the end, even where each holds a pipeline stage. With their bytes."""
    totals: Counter[int] = Counter()
    sized, done_before = [], []
    for task, deliveries in needs:
        rank, nbytes = deliveries[0].peer.rank, sum([delivery.piece.nbytes for delivery in deliveries])
        sized.append((task, deliveries, nbytes))
        done_before.append((totals[rank], rank))
        totals[rank] += nbytes
    progress = [done / totals[rank] for done, rank in done_before]
    return [sized[n] for n in sorted(range(len(sized)), key=progress.__getitem__)]
