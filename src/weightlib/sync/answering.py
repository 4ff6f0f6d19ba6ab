"""A sender's part in a transfer: it answers the receivers' fetches until all of them are done."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from weightlib.runtime.convert import convert
from weightlib.sync.deltas import Snapshots, has_deltas
from weightlib.sync.link import Link, Standing, two_buffers
from weightlib.sync.pieces import (
    FAILED,
    FULL,
    NO_DELTAS,
    Piece,
    RoundBuffer,
    as_bytes,
    dtype_of,
    room_for,
    travels_alone,
)
from weightlib.weights.contents import is_ordinary_float


class Order(BaseModel):
    """What one receiver wants of one sender in one fetch."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    #: The pieces of each round that has any. `None` repeats the order of the same fetch in the last transfer.
    rounds: dict[int, list[Piece]] | None
    #: If the sender makes deltas: the version of each piece that the receiver holds.
    held: dict[int, list[int]] = {}


class _Request(NamedTuple):
    receiver: int
    pieces: Sequence[Piece]
    held: Sequence[int]


class Answering:
    def __init__(self, link: Link, delta: bool) -> None:
        self.version = self.bytes_sent = 0
        self._link, self._delta = link, delta
        self._snapshots = Snapshots()
        #: By receiver: the rounds of each of its fetches in the last transfer.
        self._schedules: dict[int, list[dict[int, list[Piece]]]] = {}
        self._blocks: Sequence[tuple[str, torch.Tensor]] = ()

    def run(self, blocks: Sequence[tuple[str, torch.Tensor]], is_new: bool) -> None:
        """`is_new` says that the blocks are not laid out as in the last transfer, or that it failed."""
        link, known = self._link, self._schedules
        if is_new:
            self._snapshots = Snapshots()
        self._blocks, self._schedules, self.bytes_sent = blocks, {rank: [] for rank in link.receivers}, 0
        device = max((view for _, view in blocks), key=lambda view: view.nbytes).device if blocks else link.device
        try:
            while not (standing := link.next_fetch(is_done=True, device=device)).all_done:
                if standing.rounds:
                    self._answer(
                        self._requests(link.scatter_json("order", [None] * link.size), known, standing), standing
                    )
        finally:
            self._blocks = ()
            self._snapshots.end_send(self.version)

    def _requests(
        self, messages: Sequence[Any], known: dict[int, list[dict[int, list[Piece]]]], standing: Standing
    ) -> dict[int, list[_Request]]:
        """By round."""
        requests: dict[int, list[_Request]] = {}
        for rank in self._link.receivers:
            if messages[rank] is None:
                continue
            try:
                order = Order.model_validate(messages[rank])
                rounds = known[rank][len(self._schedules[rank])] if order.rounds is None else order.rounds
            except (ValidationError, LookupError):
                raise self._link.malformed(rank, "an order") from None
            self._schedules[rank].append(rounds)
            for number, pieces in rounds.items():
                held = order.held.get(number, [NO_DELTAS] * len(pieces))
                is_sound = 0 <= number < standing.rounds and len(held) == len(pieces) > 0
                if not (is_sound and all(map(self._lies_in_a_block, pieces))):
                    raise self._link.malformed(rank, "an order for elements that this rank does not hold, or one")
                requests.setdefault(number, []).append(_Request(rank, pieces, held))
        return requests

    def _lies_in_a_block(self, piece: Piece) -> bool:
        if piece.block >= len(self._blocks) or len(piece.shape) != len(piece.strides):
            return False
        block, dtype = self._blocks[piece.block][1], dtype_of(piece.dtype)
        converts = dtype == block.dtype or (is_ordinary_float(dtype) and is_ordinary_float(block.dtype))
        is_inside = piece.offset + _reach(piece.shape, piece.strides) <= _reach(block.shape, block.stride())
        return converts and is_inside and 0 < prod(piece.shape) <= block.numel()

    def _answer(self, requests: dict[int, list[_Request]], standing: Standing) -> None:
        link = self._link
        sizes = [room_for(request.pieces) for found in requests.values() for request in found]
        buffers = two_buffers(sizes, standing.device)
        for number in range(standing.rounds):
            link.gather("round")
            waiting = requests.get(number, [])[::-1]
            try:
                while waiting:
                    header, messages = self._packed(waiting[-1], buffers[0])
                    self._post(waiting.pop().receiver, header, messages, standing.device)
                    # The other buffer is free once the request before this one has left.
                    buffers.reverse()
                    link.wait(but_last=1 + len(messages))
            except BaseException:
                for request in reversed(waiting) if not link.is_broken_off else ():
                    self._post(request.receiver, [FAILED] * (1 + len(request.pieces)), [], standing.device)
                raise
            finally:
                link.wait()
        link.gather("round")

    def _post(self, receiver: int, header: list[int], messages: list[torch.Tensor], device: torch.device) -> None:
        for message in (torch.tensor(header, dtype=torch.int64, device=device), *messages):
            self._link.post_send(message, receiver)

    def _packed(self, request: _Request, buffer: torch.Tensor) -> tuple[list[int], list[torch.Tensor]]:
        header, messages, layout = [self.version], [], RoundBuffer(buffer)
        for piece, held in zip(request.pieces, request.held, strict=True):
            name, block = self._blocks[piece.block]
            values = block.as_strided(piece.shape, piece.strides, int(block.storage_offset()) + piece.offset)
            size, dtype = FULL, dtype_of(piece.dtype)
            if self._delta and held != NO_DELTAS and has_deltas(dtype):
                data, is_delta = self._snapshots.answer(piece, values, name, self.version, held)
                values, size = (data, len(data)) if is_delta else (piece.typed(data), FULL)
            is_ready = (values.dtype, values.device) == (dtype, buffer.device) and values.is_contiguous()
            if is_ready and travels_alone(piece, size):
                data = as_bytes(values)
            else:
                data = layout.take(piece, size)
                convert(piece.typed(data) if size == FULL else data, values, name)
            if travels_alone(piece, size):
                messages.append(data)
            header.append(size)
            self.bytes_sent += len(data)
        return header, [*messages, layout.packed] if len(layout.packed) else messages


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between the first and the last."""
    return sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
