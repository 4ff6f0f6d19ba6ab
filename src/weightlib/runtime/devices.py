"""What loading needs of an accelerator: streams, events and pinned memory. ROCm calls itself "cuda"."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

import torch

from weightlib.errors import DeviceError

CPU = torch.device("cpu")

P = ParamSpec("P")
Returned = TypeVar("Returned")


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


def has_streams(device: torch.device) -> bool:
    """Any other accelerator, such as MPS, gets blocking copies from one thread."""
    return device.type in ("cuda", "xpu")


def indexed(device: torch.device) -> torch.device:
    """The device that this thread means by `device`. In a new thread, plain "cuda" is always GPU 0."""
    if has_streams(device) and device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def current_stream(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(indexed(device)) if has_streams(device) else None


def use_stream(stream: torch.Stream | None) -> None:
    """Make a stream and its device current. Only for weightlib's own threads, since nothing is put back."""
    if stream is not None:
        torch.accelerator.set_stream(stream)


def on_callers_streams(function: Callable[P, Returned], devices: Iterable[torch.device]) -> Callable[P, Returned]:
    """`function`, for one of weightlib's threads to run on the streams that are now current in this one."""
    streams = [current_stream(device) for device in devices]

    def run(*args: P.args, **kwargs: P.kwargs) -> Returned:
        for stream in streams:
            use_stream(stream)
        return function(*args, **kwargs)

    return run


def wait_for(device: torch.device) -> None:
    """Wait for the work on this thread's stream. The device's other streams go on."""
    if (stream := current_stream(device)) is not None:
        stream.synchronize()
    elif device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


class Fence:
    """An event: a point in the work of a stream. On a device without streams there is nothing to wait for."""

    def __init__(self, device: torch.device) -> None:
        self._event: torch.Event | torch.cuda.Event | None = None
        if has_streams(device):
            # On CUDA, a torch.Event spins while it waits, and creates a context on the device of whoever frees it.
            self._event = torch.cuda.Event(blocking=True) if device.type == "cuda" else torch.Event(device)

    def record(self) -> "Fence":
        """Move to the end of the work on this thread's stream."""
        if self._event is not None:
            self._event.record()
        return self

    def block_stream(self) -> None:
        """Hold back what this thread's stream is given from now on, until the point is passed."""
        if self._event is not None:
            self._event.wait()

    def block_thread(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.accelerator.device_index(device.index) if has_streams(device) else contextlib.nullcontext()


def host_buffer(nbytes: int, device: torch.device) -> torch.Tensor:
    """Bytes that `device` can copy from at full speed."""
    with (
        enough_memory(f"pinned host memory for {device}", "free some of the host's memory, or raise `ulimit -l`"),
        made_current(device),  # Pinning would otherwise create a context on GPU 0.
        torch.inference_mode(False),
    ):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=has_streams(device))


@contextlib.contextmanager
def enough_memory(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as cause:
        if not is_out_of_memory(cause):
            raise
        raise DeviceError(f"ran out of {what}: {remedy}") from cause


def is_out_of_memory(error: Exception) -> bool:
    # Only the device's caching allocator has a class for it.
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
