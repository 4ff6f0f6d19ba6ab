"""Collectives that stay matched when a rank fails.

Every exchange begins with a meeting: one all-gather of a fixed size. A rank that fails goes straight to a meeting
with its error. That matches whichever meeting the others reach next, and all ranks leave it by raising.
"""

import contextlib
import json
import traceback
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from weightlib import errors
from weightlib.errors import ConfigError, ReadError, WeightlibError
from weightlib.runtime.devices import CPU
from weightlib.runtime.memory import bytes_of

_FAILED = -1
_LISTED_RANKS = 8
_MAX_MESSAGE_BYTES = 1 << 30


class Channel:
    """One thread's use of a process group."""

    def __init__(self, group: "dist.ProcessGroup", device: torch.device = CPU) -> None:
        """A backend for accelerators alone uses `device` if it can, and otherwise the current one."""
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise ConfigError(
                f"group={group!r} is not a process group that this rank belongs to: "
                "call torch.distributed.init_process_group, then pass torch.distributed.group.WORLD or a subgroup"
            )
        self.rank, self.size = group.rank(), group.size()
        self._group = group
        # Asked of the group itself, since torch keeps no record of one that `connect` made.
        self._backends = {kind.type: group._get_backend(kind).name() for kind in group._device_types}
        #: Where small messages travel.
        self.device = CPU
        if "cpu" not in self._backends:
            kind = next(iter(self._backends))
            is_usable = device.type == kind and device.index in range(torch.accelerator.device_count())
            own = device.index if is_usable else torch.accelerator.current_device_index()
            self.device = group.bound_device_id or torch.device(kind, own)
        self._depth = 0
        self._broken_off = False

    @property
    def is_broken_off(self) -> bool:
        return self._broken_off

    def has_fast_path_to(self, device: torch.device) -> bool:
        """Whether the group moves tensors on this accelerator without passing through the host."""
        return device.type != "cpu" and self._backends.get(device.type, "gloo") != "gloo"

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The other methods must be called inside this block."""
        if not self._depth:
            self._broken_off = False
        self._depth += 1
        try:
            yield
        except BaseException as error:
            if self._broken_off:
                raise
            # A kept error must not keep buffers alive through its cause's frames.
            traceback.clear_frames(error.__traceback__)
            shared = self._failure(*self._meet(_FAILED, _encoded(error)))
            if isinstance(error, Exception):
                raise shared from error
            raise
        else:
            self.gather("finish")
        finally:
            self._depth -= 1

    def gather(self, step: str, message: bytes = b"") -> list[bytes]:
        """Every rank's message. Raises on all ranks if one has failed, or is not at this `step`."""
        if self._broken_off:
            raise ReadError("the ranks have already broken off this load: start it again on all of them")
        steps, messages = self._meet(zlib.crc32(step.encode()), message)
        if len(set(steps)) > 1:
            raise self._failure(steps, messages)
        return messages

    def gather_json(self, step: str, value: object) -> list[Any]:
        return [json.loads(message) for message in self.gather(step, json.dumps(value).encode())]

    def scatter_json(self, step: str, values: Sequence[object]) -> list[Any]:
        """Give `values[r]` to rank r, and return what each rank gave to this one."""
        messages = [json.dumps(value, separators=(",", ":")).encode() for value in values]
        sent = [len(message) for message in messages]
        received = [sizes[self.rank] for sizes in self.gather_json(step, sent)]
        if not all(type(size) is int and 0 <= size <= _MAX_MESSAGE_BYTES for size in received):
            raise ReadError(
                "a rank announced a message of an impossible size: run one version of weightlib on all ranks"
            )
        incoming = torch.empty(sum(received), dtype=torch.uint8, device=self.device)
        self.exchange(step, self._tensor(b"".join(messages)), sent, incoming, received)
        return [json.loads(_bytes(part)) for part in incoming.split(received)]

    def exchange(
        self, step: str, outgoing: torch.Tensor, sent: list[int], incoming: torch.Tensor, received: list[int]
    ) -> None:
        """All-to-all, with the sizes for each rank in `sent` and `received`."""
        self.gather(step)
        with self._in_contact():
            dist.all_to_all_single(incoming, outgoing, received, sent, group=self._group)

    def name(self, ranks: Sequence[int]) -> str:
        """Stands for some of the group's ranks in a message."""
        world = dist.distributed_c10d._world.pg_group_ranks.get(self._group)
        in_world = [list(world)[rank] for rank in ranks] if world else list(ranks)
        return _listed(ranks) + ("" if in_world == list(ranks) else f" (global {_listed(in_world)})")

    def _meet(self, step: int, message: bytes) -> tuple[list[int], list[bytes]]:
        with self._in_contact():
            header = torch.tensor([step, len(message)], dtype=torch.int64, device=self.device)
            steps, lengths = self._all_gather(header).T.tolist()
            if not all(0 <= length <= _MAX_MESSAGE_BYTES for length in lengths):
                raise RuntimeError("a rank is in some other collective")
            if not any(lengths):
                return steps, [b""] * self.size
            padded = self._all_gather(self._tensor(message.ljust(max(lengths))))
            return steps, [_bytes(row[:length]) for row, length in zip(padded, lengths, strict=True)]

    def _all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        gathered = tensor.new_empty(self.size, len(tensor))
        dist.all_gather(list(gathered.unbind()), tensor, group=self._group)
        return gathered.cpu()

    def _tensor(self, message: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(message), dtype=torch.uint8).to(self.device)

    @contextlib.contextmanager
    def _in_contact(self) -> Iterator[None]:
        """After an error in here, nothing says which collective the others are in."""
        self._broken_off = True
        try:
            # The backend's own threads write the results, and they are not in inference mode.
            with torch.inference_mode(False):
                yield
        except RuntimeError as cause:
            reason = str(cause).partition("\n")[0]
            raise ReadError(
                f"{self.name([self.rank])} lost contact with its group: another rank died, or did not join in "
                f"within the group's timeout. See the other ranks' logs, and start a new group ({reason})"
            ) from cause
        self._broken_off = False

    def _failure(self, steps: Sequence[int], messages: Sequence[bytes]) -> WeightlibError:
        """The one error that all ranks raise after this meeting."""
        self._broken_off = True
        reports = {rank: json.loads(messages[rank]) for rank, step in enumerate(steps) if step == _FAILED}
        if not reports:
            others = [rank for rank, step in enumerate(steps) if step != steps[0]]
            return ConfigError(
                f"{self.name(others)} reached another step of loading than {self.name([0])}: "
                "make the same weightlib calls, in the same order, on every rank of the group"
            )
        ranks_with: dict[str, list[int]] = defaultdict(list)
        for rank, report in reports.items():
            for problem in dict.fromkeys(report["problems"]):
                ranks_with[problem].append(rank)
        kind: type[WeightlibError] = getattr(errors, reports[min(reports)]["kind"], WeightlibError)
        if not (isinstance(kind, type) and issubclass(kind, WeightlibError)):
            kind = WeightlibError
        return kind(*(f"{self.name(ranks)}: {problem}" for problem, ranks in ranks_with.items()))

    def refuse(self, error: WeightlibError) -> WeightlibError:
        """Marks an error that every rank is about to raise, having drawn it from the same messages."""
        self._broken_off = True
        return error


def _encoded(error: BaseException) -> bytes:
    if isinstance(error, WeightlibError):
        kind = errors.public_kind(error)
        problems = [str(problem) for problem in error.problems] or [type(error).__name__]
    else:
        notes = getattr(error, "__notes__", [])
        kind, problems = WeightlibError.__name__, [". ".join([f"{type(error).__name__}: {error}", *notes])]
    return json.dumps({"kind": kind, "problems": problems}).encode()


def _bytes(tensor: torch.Tensor) -> bytes:
    tensor = tensor.cpu()
    return bytes(bytes_of(tensor)) if len(tensor) else b""


def _listed(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _LISTED_RANKS} more" if len(ranks) > _LISTED_RANKS else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:_LISTED_RANKS]) + more
