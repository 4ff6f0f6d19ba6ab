"""Turns a receiver's tasks into rounds of pieces, each of which comes from one sender."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, TypeAlias

import torch

from weightlib.lazy.feed import PeerMemory
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.lazy.views import View
from weightlib.runtime.tasks import CopyTask, Fill, Task, tasks_for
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


#: In place of its target: the number of a fill, and strides and an offset in that fill's target.
_KeptDelivery: TypeAlias = tuple[PeerMemory, Piece, View, int, Shape, int]


@dataclass
class Round:
    #: By the rank of their sender.
    deliveries: dict[int, list[Delivery]] = field(default_factory=lambda: defaultdict(list))
    tasks: list[Task] = field(default_factory=list)
    nbytes: int = 0


def rounds_of(tasks: Sequence[Task]) -> tuple[list[Round], list[Task]]:
    """The rounds, and the tasks that need nothing from a sender."""
    needs = [(task, _deliveries(task)) for task in tasks]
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


class KeptSchedule:
    """The rounds for fills that only copy. It holds none of their memory, so it serves later fills of the same form."""

    def __init__(self, fills: Sequence[Fill]) -> None:
        self._form = _form_of(fills)
        tasks, numbers = [], {}
        for number, fill in enumerate(fills):
            for task in tasks_for([fill]):
                assert isinstance(task, CopyTask)
                tasks.append(task)
                numbers[id(task.copy.target)] = number
        starts = [int(target.storage_offset()) for _, target in fills]

        def kept(delivery: Delivery) -> _KeptDelivery:
            peer, piece, view, target = delivery
            assert target is not None
            number = numbers[id(target)]
            return peer, piece, view, number, target.stride(), int(target.storage_offset()) - starts[number]

        rounds = (round_.deliveries.items() for round_ in rounds_of(tasks)[0])
        self._rounds = [{rank: list(map(kept, found)) for rank, found in round_} for round_ in rounds]

    def is_for(self, fills: Sequence[Fill]) -> bool:
        return self._form == _form_of(fills)

    def rounds(self, fills: Sequence[Fill]) -> list[Round]:
        targets = [(target, int(target.storage_offset())) for _, target in fills]

        def placed(kept: _KeptDelivery) -> Delivery:
            peer, piece, view, number, strides, offset = kept
            target, start = targets[number]
            return Delivery(peer, piece, view, target.as_strided(piece.shape, strides, start + offset))

        return [Round({rank: list(map(placed, found)) for rank, found in round_.items()}) for round_ in self._rounds]


def only_copies(value: Lazy, peers: Collection[PeerMemory]) -> bool:
    """Whether all of it comes from these senders as it is."""
    return bool(value.patches) and all(
        isinstance(source := patch.source, StoredTensor)
        and isinstance(peer := source.storage, PeerMemory)
        and peer in peers
        for patch in value.patches
    )


def _form_of(fills: Sequence[Fill]) -> list[object]:
    return [(value, target.stride(), target.dtype) for value, target in fills]


def _deliveries(task: Task) -> list[Delivery]:
    if isinstance(task, CopyTask):
        view, target = task.copy
        peer = view.tensor.storage
        return [_delivery(peer, view, target)] if isinstance(peer, PeerMemory) else []
    views = {view.key: view for view in task.views()}.values()
    return [_delivery(peer, view, None) for view in views if isinstance(peer := view.tensor.storage, PeerMemory)]


def _delivery(peer: PeerMemory, view: View, target: torch.Tensor | None) -> Delivery:
    tensor, offset, shape, strides = view
    dtype = _travels_as(tensor.dtype, tensor.dtype if target is None else target.dtype)
    return Delivery(peer, Piece(tensor.offset // BLOCK_SPACING, offset, shape, strides, dtype), view, target)


@cache
def _travels_as(held: torch.dtype, wanted: torch.dtype) -> str:
    narrows = wanted.itemsize < held.itemsize and is_ordinary_float(held) and is_ordinary_float(wanted)
    return dtype_name(wanted if narrows else held)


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
