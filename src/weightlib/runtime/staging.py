"""Moves data to a device through a bounded ring of host buffers, while the next reads run."""

import queue
from collections.abc import Callable
from typing import Protocol

import torch

from weightlib.errors import DeviceError
from weightlib.lazy.views import Copy

SLOTS = 8
SLOT_BYTES = 4 << 20


class Link(Protocol):
    """A way of copying to one device."""

    def buffer(self, nbytes: int) -> torch.Tensor:
        """A host buffer of bytes that `send` can copy from."""

    def send(self, host: torch.Tensor, target: torch.Tensor) -> Callable[[], object]:
        """Start a copy. The returned function waits for it, and until then `host` must not change."""


class CudaLink:
    """Asynchronous copies from pinned memory, on side streams."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = [torch.cuda.Stream(device) for _ in range(2)]
        self._sent = 0

    def buffer(self, nbytes: int) -> torch.Tensor:
        # Pinning would otherwise create a context on device 0.
        with torch.cuda.device(self._device):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def send(self, host: torch.Tensor, target: torch.Tensor) -> Callable[[], object]:
        self._sent += 1
        stream = self._streams[self._sent % len(self._streams)]
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            target.copy_(host, non_blocking=True)
            finished = torch.cuda.Event(blocking=True)
            finished.record(stream)
        return finished.synchronize


class BlockingLink:
    """Plain copies, for any other device."""

    def buffer(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def send(self, host: torch.Tensor, target: torch.Tensor) -> Callable[[], object]:
        target.copy_(host)
        return _nothing


def link_to(device: torch.device) -> Link | None:
    """`None` where reads can go straight into the outputs."""
    if device.type == "cpu":
        return None
    return CudaLink(device) if device.type == "cuda" else BlockingLink()


class Ring:
    """Host buffers that take turns. Each is reused only after its last copy has finished."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._slots: queue.SimpleQueue[tuple[torch.Tensor | None, Callable[[], object]]] = queue.SimpleQueue()
        for _ in range(SLOTS):
            self._slots.put((None, _nothing))

    def transfer(self, copy: Copy, to_host: Callable[[Copy], None]) -> None:
        """Start a copy to the device, piece by piece; `to_host` puts each piece in a buffer."""
        for view, target in copy.split(SLOT_BYTES):
            buffer, wait = self._slots.get()
            try:
                wait()
                if buffer is None:
                    buffer = self._link.buffer(SLOT_BYTES)
                host = buffer[: target.nbytes].view(target.dtype).view(target.shape)
                to_host(Copy(view, host))
                if target.itemsize == 1:
                    host, target = host.view(torch.uint8), target.view(torch.uint8)
                wait = self._link.send(host, target)
            finally:
                self._slots.put((buffer, wait))

    def close(self) -> None:
        """Wait for every copy, after which the data is safe to use on any stream."""
        while not self._slots.empty():
            self._slots.get()[1]()


def check_device(device: torch.device) -> None:
    if device.type in ("cpu", "meta"):
        return
    backend = getattr(torch, device.type, None)
    count = backend.device_count() if backend is not None and backend.is_available() else 0
    if (device.index or 0) >= count:
        raise DeviceError(
            f"device {device} is unavailable: torch {torch.__version__} sees {count} {device.type} device(s). "
            "Choose another device, or check the driver and the torch build"
        )


def wait_for(device: torch.device) -> None:
    """Wait for the work that is queued on a device."""
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def _nothing() -> None:
    pass
