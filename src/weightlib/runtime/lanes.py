"""One worker's way to a device: a stream, two pinned slots that take turns, and a landing buffer on the device."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch

from weightlib.runtime import devices
from weightlib.runtime.devices import Fence
from weightlib.runtime.memory import allocate, bytes_of

_KEPT_SPANS = 2048


def _spans_of(buffer: torch.Tensor) -> Callable[[int, int], torch.Tensor]:
    """Views by position and length. They are kept: layers repeat, and making or freeing one hands the GIL over."""
    return lru_cache(_KEPT_SPANS)(partial(buffer.narrow, 0))


class PinnedSlot:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        buffer = devices.host_buffer(nbytes, device)
        self.span, self.memory, self.address = _spans_of(buffer), bytes_of(buffer), buffer.data_ptr()
        self.sent = Fence(device)

    def tensor(self, position: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self.span(position, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


class Lane:
    def __init__(self, device: torch.device, nbytes: int) -> None:
        """Call it on the caller's stream: torch would keep freed memory for this lane's stream alone."""
        self._device, self.nbytes = device, nbytes
        self._landed = _spans_of(allocate((nbytes,), torch.uint8, device))
        self._slots: list[PinnedSlot] = []
        self.stream = torch.Stream(device) if devices.has_streams(device) else None

    def free_slot(self) -> PinnedSlot:
        """The slot that was not sent last, once its own last copy has finished."""
        if len(self._slots) < 2:
            self._slots.insert(0, PinnedSlot(self.nbytes, self._device))
        else:
            self._slots.reverse()
            self._slots[0].sent.block_thread()
        return self._slots[0]

    def send(self, slot: PinnedSlot, parts: Sequence[tuple[int, int, torch.Tensor]]) -> None:
        """Start one copy over the bus. A part is a position in the slot, a length, and a target in words."""
        first, stop = parts[0][0], parts[-1][0] + parts[-1][1]
        host, non_blocking = slot.span(first, stop - first), self.stream is not None
        if len(parts) == 1 and parts[0][2].is_contiguous():
            parts[0][2].copy_(host, non_blocking=non_blocking)
        else:
            self._landed(first, stop - first).copy_(host, non_blocking=non_blocking)
            self._scatter(parts)
        slot.sent.record()

    def _scatter(self, parts: Sequence[tuple[int, int, torch.Tensor]]) -> None:
        targets, sources = [], []
        for position, nbytes, target in parts:
            source = self._landed(position, nbytes)
            if target.is_contiguous():
                targets.append(target)
                sources.append(source)
            else:
                # torch needs each element on a multiple of its size.
                source = source.clone() if position % target.itemsize else source
                target.copy_(source.view(target.dtype).view(target.shape))
        if targets:
            # One kernel for all, as long as all are dense and have one dtype.
            torch._foreach_copy_(targets, sources)
