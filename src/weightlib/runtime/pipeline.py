"""Uploads to one device, while the next reads run."""

import contextlib
import math
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from weightlib.errors import DeviceError
from weightlib.lazy.views import Copy
from weightlib.runtime import devices
from weightlib.runtime.convert import convert
from weightlib.runtime.devices import Fence
from weightlib.runtime.lanes import Lane, PinnedSlot
from weightlib.runtime.reader import Alike, Reader
from weightlib.runtime.shipments import Shipment, SlotCopy, as_words, shipments
from weightlib.runtime.tasks import CopyTask, StackTask

#: Powers of two, since torch rounds pinned memory up to one. A small run takes small slots, to use every worker.
SLOT_BYTES = 16 << 20
_LEAST_SLOT_BYTES = 512 << 10

Returned = TypeVar("Returned")


class DeviceThread:
    """The one thread that computes on devices. cuBLAS keeps a workspace for each, and MPS allows no second."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="weightlib-device")

    def call(self, function: Callable[..., Returned], *arguments: object) -> Returned:
        return self._pool.submit(torch.inference_mode()(function), *arguments).result()

    def close(self) -> None:
        self._pool.shutdown()


class Pipeline:
    """One run's uploads to `device`. They follow the work on the caller's stream, and have finished after `close`."""

    def __init__(
        self, device: torch.device, nbytes: int, lanes: list[Lane], reader: Reader, thread: DeviceThread
    ) -> None:
        """Make it in the caller's thread, for about `nbytes`. `lanes` outlive it, for the next run."""
        self._slot_bytes = min(max(1 << (nbytes // reader.threads).bit_length(), _LEAST_SLOT_BYTES), SLOT_BYTES)
        self.device, self.reader, self.thread = device, reader, thread
        self.callers_stream = devices.current_stream(device)
        self._lanes = lanes
        self._idle: queue.LifoQueue[Lane] = queue.LifoQueue()
        self._opened = Fence(device)

    def open(self, job_bytes: Sequence[int]) -> None:
        """Provide as many lanes as jobs of these sizes can keep busy."""
        workers = min(sum(max(math.ceil(nbytes / self._slot_bytes), 1) for nbytes in job_bytes), self.reader.threads)
        with devices.made_current(self.device):
            self._lanes[:] = [lane for lane in self._lanes if lane.nbytes >= self._slot_bytes]
            try:
                while len(self._lanes) < workers:
                    self._lanes.append(Lane(self.device, self._slot_bytes))
            except DeviceError:
                # A running server may have left little room, and workers can take turns.
                if not self._lanes:
                    raise
            self._opened.record()
        for lane in reversed(self._lanes):
            self._idle.put(lane)

    def close(self) -> None:
        for lane in self._lanes:
            if lane.stream is not None:
                lane.stream.synchronize()
        devices.wait_for(self.device)

    def pack(self, tasks: Iterable[CopyTask | StackTask]) -> list[Shipment]:
        return shipments(tasks, self._slot_bytes, on_blocks=self.reader.wants_blocks)

    def ship(self, shipment: Shipment, after: Fence | None = None, landed: Fence | None = None) -> None:
        """Read a shipment and start to upload it. Its targets are free from `after`, or else from the start."""
        with self._lane(after or self._opened) as lane:
            slot = lane.free_slot()
            self._read(shipment, slot)
            self._send(lane, slot, [(position, piece.nbytes, piece.target) for position, piece in shipment.placed])
            if landed is not None:
                landed.record()

    def upload(self, copy: Copy, to_host: Callable[[Copy], None]) -> None:
        """Start a copy that `to_host` performs into a slot, so that any cast runs on the CPU."""
        with self._lane(self._opened) as lane:
            for view, target in copy.split(self._slot_bytes):
                slot = lane.free_slot()
                to_host(Copy(view, slot.tensor(0, target.shape, target.dtype)))
                self._send(lane, slot, [(0, target.nbytes, as_words(target))])

    @contextlib.contextmanager
    def _lane(self, after: Fence) -> Iterator[Lane]:
        lane = self._idle.get()
        try:
            devices.use_stream(lane.stream)
            after.block_stream()
            yield lane
        finally:
            self._idle.put(lane)

    def _send(self, lane: Lane, slot: PinnedSlot, parts: Sequence[tuple[int, int, torch.Tensor]]) -> None:
        if lane.stream is None:
            self.thread.call(lane.send, slot, parts)
        else:
            lane.send(slot, parts)

    def _read(self, shipment: Shipment, slot: PinnedSlot) -> None:
        file, reader = shipment.file, self.reader
        if file is not None and shipment.ranges:
            reader.read_ranges(file, shipment.ranges, slot.memory)
        groups = [_alike(group, slot.address + position) for position, group in shipment.scattered]
        listed = [group for group in groups if group.is_worth_listing]
        is_gathered = file is not None and listed and reader.read_alike(file, listed)
        for (position, pieces), group in zip(shipment.scattered, groups, strict=True):
            if not (is_gathered and group.is_worth_listing):
                for number, piece in enumerate(pieces):
                    self._read_alone(piece, slot, position + number * piece.nbytes)

    def _read_alone(self, piece: SlotCopy, slot: PinnedSlot, position: int) -> None:
        view = piece.view
        copy = Copy(view, slot.tensor(position, view.shape, view.tensor.dtype))
        if piece.file_id:
            self.reader.read(copy)
        else:
            copy_from_memory(copy)


def _alike(pieces: Sequence[SlotCopy], address: int) -> Alike:
    """Pieces of one geometry that lie back to back from `address` on."""
    nbytes = pieces[0].nbytes
    addresses = range(address, address + len(pieces) * nbytes, nbytes)
    return Alike(pieces[0].runs, [piece.start for piece in pieces], addresses)


def copy_from_memory(copy: Copy) -> None:
    tensor, offset, shape, strides = copy.view
    assert isinstance(tensor.storage, torch.Tensor)
    source = tensor.storage.as_strided(shape, strides, int(tensor.storage.storage_offset()) + offset)
    convert(copy.target, source, tensor.name)
