"""Turns a receiver's tasks into rounds of pieces, each of which comes from one sender."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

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
ROUND_BYTES = 64 << 20


class Delivery(NamedTuple):
    peer: PeerMemory
    piece: Piece
    view: View
    #: Where a plain copy goes. Without one, the piece is for its round's tasks.
    target: torch.Tensor | None


#: In place of its target: the number of a fill, and strides and an offset in that fill's target.
_KeptDelivery: TypeAlias = tuple[PeerMemory, Piece, View, int, Shape, int]
#: Of a copy, whichever block it is from: the rest of its piece, its bytes, and its strides and offset in the target.
_Part: TypeAlias = tuple[tuple[int, Shape, Shape, str], int, Shape, int]
Item = TypeVar("Item")


@dataclass
class Round:
    #: By the rank of their sender.
    deliveries: dict[int, list[Delivery]] = field(default_factory=lambda: defaultdict(list))
    tasks: list[Task] = field(default_factory=list)


def rounds_of(tasks: Sequence[Task]) -> tuple[list[Round], list[Task]]:
    """The rounds, and the tasks that need nothing from a sender."""
    found = [(task, _deliveries(task)) for task in tasks]
    needs = [(own[0].peer.rank, sum([d.piece.nbytes for d in own]), (task, own)) for task, own in found if own]
    rounds = []
    for members in _in_rounds(needs):
        rounds.append(current := Round())
        computed_from: set[object] = set()
        for task, deliveries in members:
            if deliveries[0].target is None:
                current.tasks.append(task)
                deliveries = [delivery for delivery in deliveries if delivery.view.key not in computed_from]
                computed_from.update(delivery.view.key for delivery in deliveries)
            for delivery in deliveries:
                current.deliveries[delivery.peer.rank].append(delivery)
    return rounds, [task for task, deliveries in found if not deliveries]


class KeptSchedule:
    """The rounds for fills that only copy. It holds none of their memory, so it serves later fills of the same form."""

    def __init__(self, fills: Sequence[Fill]) -> None:
        self._form = _form_of(fills)
        needs: list[tuple[int, int, _KeptDelivery]] = []
        # Every layer asks the same, for each of a trainer's shards.
        known: dict[object, dict[object, list[_Part]]] = defaultdict(dict)
        for number, (value, target) in enumerate(fills):
            alike = known[target.shape, target.stride(), target.dtype]
            for patch in value.patches:
                source: Any = patch.source
                if (parts := alike.get(key := (patch[1:], source.shape, source.strides, source.dtype))) is None:
                    parts = alike[key] = list(_parts_of(value._replace(patches=(patch,)), target))
                peer, block = source.storage, source.offset // BLOCK_SPACING
                for window, nbytes, strides, offset in parts:
                    kept = peer, Piece(block, *window), View(source, *window[:3]), number, strides, offset
                    needs.append((peer.rank, nbytes, kept))
        self._rounds: list[dict[int, list[_KeptDelivery]]] = []
        for members in _in_rounds(needs):
            self._rounds.append(defaultdict(list))
            for kept in members:
                self._rounds[-1][kept[0].rank].append(kept)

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


def _parts_of(value: Lazy, target: torch.Tensor) -> Iterator[_Part]:
    for task in tasks_for([(value, target)]):
        ((_, piece, _, part),) = _deliveries(task)
        assert part is not None
        yield piece[1:], piece.nbytes, part.stride(), int(part.storage_offset() - target.storage_offset())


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


def _in_rounds(needs: Sequence[tuple[int, int, Item]]) -> list[list[Item]]:
    """Each need is a sender's rank, a number of bytes, and an item.

    Their order keeps every sender busy to the end, even where each holds a pipeline stage.
    """
    totals: dict[int, int] = defaultdict(int)
    done_before = []
    for rank, nbytes, _ in needs:
        done_before.append(totals[rank])
        totals[rank] += nbytes
    progress = [done / totals[need[0]] for done, need in zip(done_before, needs, strict=True)]
    rounds: list[list[Item]] = []
    room = 0
    for n in sorted(range(len(needs)), key=progress.__getitem__):
        _, nbytes, item = needs[n]
        if nbytes > room:
            rounds.append([])
            room = ROUND_BYTES
        room -= nbytes
        rounds[-1].append(item)
    return rounds
