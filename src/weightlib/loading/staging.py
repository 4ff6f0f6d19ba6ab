"""An update in two steps: read and check it beside the live tensors, then copy it into them."""

import time
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Self

import torch

from weightlib.errors import ConfigError, DeviceError, at_resource_limits
from weightlib.lazy.tensor import Lazy
from weightlib.loading.destination import WHOLE, Destination, Region, Write, is_plain
from weightlib.loading.group import lone_executor
from weightlib.loading.resident import Resident
from weightlib.runtime.host import available_memory
from weightlib.runtime.memory import allocate


class StagingArea(Destination):
    """Stands in for the live tensors. Each one that an update writes is copied first, so a part or a delta can land."""

    def __init__(self, live: Destination) -> None:
        super().__init__(dict(live.tensors))
        self.copies: dict[str, torch.Tensor] = {}

    def reserve(self, names: Iterable[str]) -> None:
        live = {name: self.tensors[name] for name in names if name not in self.copies}
        on_host = sum(tensor.nbytes for tensor in live.values() if tensor.is_cpu)
        try:
            # Linux grants memory that it does not have, and would then kill the server.
            if on_host > (available := available_memory()):
                raise DeviceError(f"the host has {available:,} bytes available")
            with at_resource_limits():
                for name, tensor in live.items():
                    self.tensors[name] = self.copies[name] = _copy_of(tensor)
        except DeviceError as cause:
            raise DeviceError(
                f"there is not enough memory to stage {sum(tensor.nbytes for tensor in live.values()):,} more bytes "
                f"beside the live tensors ({cause.problems[0].partition(': ')[0]}), which are unchanged. "
                "Use reload, which writes in place, or stage a part at a time with partial=True"
            ) from None

    def mark(self, name: str, region: Region = WHOLE) -> None:
        assert name in self.copies

    def let_go(self) -> None:
        """So that a kept error does not keep the copies alive through its frames."""
        self.tensors, self.copies = {}, {}


class StagedUpdate:
    """New values that have been read and checked. Leaving a `with` block discards them, unless they were committed."""

    def __init__(self, resident: Resident, copies: dict[str, torch.Tensor], finish: Callable[[float], None]) -> None:
        """`finish` is called with the seconds that the copy took."""
        self._resident = resident
        self._pending: tuple[dict[str, torch.Tensor], Callable[[float], None]] | None = copies, finish
        self._fate = "discarded"
        self._staged_at = self._state(copies)

    def commit(self) -> None:
        """Copy the new values to the live addresses. It is local, and the only time that the server must pause."""
        started, destination = time.perf_counter(), self._resident.destination
        with destination.updating():
            if self._pending is None:
                raise ConfigError(f"this update has already been {self._fate}: stage another")
            (copies, finish), self._pending = self._pending, None
            if self._state(copies) != self._staged_at:
                raise ConfigError(
                    "the weights have changed since this update was staged, so it is void: stage it again"
                )
            plain = [Write(name, Lazy.constant(copy, name)) for name, copy in copies.items() if is_plain(copy)]
            destination.write(plain, lone_executor(self._resident.options))
            for name in copies.keys() - {write.name for write in plain}:
                destination.mark(name)
                destination.tensors[name].detach().copy_(copies[name])
            self._fate = "committed"
            finish(time.perf_counter() - started)

    def discard(self) -> None:
        """Free the staged values, if they are still there."""
        self._pending = None

    def __enter__(self) -> Self:
        """Leaving the block calls `discard`."""
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.discard()

    def _state(self, names: Iterable[str]) -> Sequence[object]:
        """A commit clears what is stale, and mends only what was stale when it was staged."""
        destination = self._resident.destination
        tensors = (destination.tensors[name] for name in names)
        stale = {name: frozenset(regions) for name, regions in destination.stale.items()}
        return [self._resident.updates, stale, *(tensor._version for tensor in tensors if not tensor.is_inference())]


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        if is_plain(tensor) and tensor.is_contiguous():
            return allocate(tuple(tensor.shape), tensor.dtype, tensor.device).copy_(tensor)
        return tensor.clone()
