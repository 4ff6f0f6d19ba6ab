"""A receiver's part in a transfer: it orders pieces, and applies each round while the next one arrives."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from weightlib.lazy.views import View, row_major
from weightlib.loading.borrowed import checksum
from weightlib.runtime.convert import convert
from weightlib.runtime.devices import CPU, wait_for
from weightlib.runtime.executor import Executor
from weightlib.runtime.reader import Reader
from weightlib.runtime.served import served, view_in
from weightlib.sync.deltas import apply_delta, has_deltas
from weightlib.sync.link import Link, two_buffers
from weightlib.sync.pieces import (
    FAILED,
    FULL,
    NO_DELTAS,
    NO_VERSION,
    Piece,
    RoundBuffer,
    as_bytes,
    dtype_of,
    room_for,
    travels_alone,
)
from weightlib.sync.schedule import Delivery, Round


class _Arrival(NamedTuple):
    delivery: Delivery
    version: int
    size: int
    #: `None` if it went straight into its target.
    data: torch.Tensor | None


class Fetching:
    """Lasts as long as the senders' catalogs do."""

    def __init__(self, link: Link, delta_senders: Collection[int]) -> None:
        self.bytes_received = 0
        self._link, self._delta_senders = link, delta_senders
        #: For each fetch of the last transfer, and of this one so far: its pieces by sender and round.
        self._known: list[dict[int, dict[int, list[Piece]]]] = []
        self._ordered: list[dict[int, dict[int, list[Piece]]]] = []
        #: By sender and piece: the version that came last, and the checksum of the memory that it was written to.
        self._written: dict[tuple[int, Piece], tuple[int, bytes]] = {}

    def start_transfer(self, last_succeeded: bool) -> None:
        self._known, self._ordered, self.bytes_received = self._ordered if last_succeeded else [], [], 0

    def fetch(self, rounds: Sequence[Round], devices: set[torch.device], executor: Executor, reader: Reader) -> None:
        """`devices` are those that the rounds write to."""
        link = self._link
        # An accelerator, if any data is for one.
        device = min(devices, key=lambda device: (device == CPU, str(device)))
        orders = self._orders(rounds)
        standing = link.next_fetch(len(rounds), is_done=False, device=device)
        link.scatter_json("order", orders)
        sizes = [sum(room_for(d.piece for d in found) for found in round_.deliveries.values()) for round_ in rounds]
        buffers = two_buffers(sizes, standing.device)
        arrived: list[_Arrival] = []
        for number in range(standing.rounds + 1):
            # This meeting also says that no sender failed in the last round.
            link.gather("round")
            try:
                arriving = self._post(rounds[number], buffers[number % 2]) if number < len(rounds) else []
                if arrived:
                    self._apply(rounds[number - 1], arrived, executor, reader)
            finally:
                link.wait()
            # NCCL and kernels only join this thread's stream, and what they write is next read on others.
            for written in {standing.device, *devices}:
                wait_for(written)
            arrived = arriving

    def sit_out(self, is_done: bool) -> None:
        """Attend the others' fetches, until there is none or, if `is_done`, until all are done."""
        link = self._link
        while (standing := link.next_fetch(is_done=is_done)).rounds or (is_done and not standing.all_done):
            if standing.rounds:
                link.scatter_json("order", [None] * link.size)
                for _ in range(standing.rounds + 1):
                    link.gather("round")

    def _orders(self, rounds: Sequence[Round]) -> list[object]:
        pieces: dict[int, dict[int, list[Piece]]] = {rank: {} for rank in self._link.senders}
        held: dict[int, dict[int, list[int]]] = {rank: {} for rank in self._link.senders}
        for number, round_ in enumerate(rounds):
            for rank, deliveries in round_.deliveries.items():
                pieces[rank][number] = [delivery.piece for delivery in deliveries]
                if rank in self._delta_senders:
                    held[rank][number] = list(map(self._version_held, deliveries))
        is_known = self._known[len(self._ordered) :][:1] == [pieces]
        self._ordered.append(pieces)
        return [
            {"rounds": None if is_known else pieces[rank], "held": held[rank]} if rank in pieces else None
            for rank in range(self._link.size)
        ]

    def _takes_deltas(self, delivery: Delivery) -> bool:
        peer, piece, _, target = delivery
        return (
            peer.rank in self._delta_senders and target is not None and has_deltas(target.dtype, dtype_of(piece.dtype))
        )

    def _version_held(self, delivery: Delivery) -> int:
        """Kernels and `.data` write past a tensor's version counter, so only its bits show that it is unchanged."""
        if delivery.target is None or not self._takes_deltas(delivery):
            return NO_DELTAS
        version, written = self._written.get((delivery.peer.rank, delivery.piece), (NO_VERSION, None))
        return version if written and checksum(delivery.target) == written else NO_VERSION

    def _post(self, round_: Round, buffer: torch.Tensor) -> list[_Arrival]:
        """In the order of ranks, as the senders do, so that no two wait for each other."""
        link, ranks = self._link, sorted(round_.deliveries)
        headers = [buffer.new_empty(1 + len(round_.deliveries[rank]), dtype=torch.int64) for rank in ranks]
        for rank, header in zip(ranks, headers, strict=True):
            link.post_receive(header, rank)
        arrivals, start = [], 0
        for rank, header in zip(ranks, headers, strict=True):
            link.wait(but_last=link.posted - 1)
            deliveries, (version, *sizes) = round_.deliveries[rank], header.tolist()
            room = room_for(delivery.piece for delivery in deliveries)
            if version != FAILED:
                arrivals += self._post_pieces(deliveries, version, sizes, RoundBuffer(buffer[start : start + room]))
            start += room
        return arrivals

    def _post_pieces(
        self, deliveries: list[Delivery], version: int, sizes: list[int], layout: RoundBuffer
    ) -> list[_Arrival]:
        arrivals, rank, device = [], deliveries[0].peer.rank, layout.packed.device
        for delivery, size in zip(deliveries, sizes, strict=True):
            _, piece, _, target = delivery
            if size != FULL and not (0 <= size <= piece.nbytes and self._takes_deltas(delivery)):
                raise self._link.malformed(rank, "a size")
            is_alone = travels_alone(piece, size)
            fits = target is not None and (target.dtype, target.device) == (dtype_of(piece.dtype), device)
            if target is not None and is_alone and fits and target.is_contiguous():
                data = None
                self._link.post_receive(as_bytes(target), rank)
            else:
                data = layout.take(piece, size)
                if is_alone:
                    self._link.post_receive(data, rank)
            arrivals.append(_Arrival(delivery, version, size, data))
            self.bytes_received += piece.nbytes if size == FULL else size
        if len(layout.packed):
            self._link.post_receive(layout.packed, rank)
        return arrivals

    def _apply(self, round_: Round, arrivals: Sequence[_Arrival], executor: Executor, reader: Reader) -> None:
        fetched: dict[object, View] = {}
        for delivery, version, size, data in arrivals:
            peer, piece, view, target = delivery
            if target is None:
                assert data is not None
                fetched[view.key] = view_in(data, view, row_major(view.shape))
                continue
            if data is not None and size == FULL:
                convert(target, piece.typed(data), view.tensor.name)
            elif data is not None:
                try:
                    apply_delta(data, dtype_of(piece.dtype), target, view.tensor.name)
                except ValueError:
                    raise self._link.malformed(peer.rank, "a delta") from None
            if self._takes_deltas(delivery):
                self._written[peer.rank, piece] = version, checksum(target)
        if round_.tasks:
            executor.perform([served(task, fetched) for task in round_.tasks], reader)
