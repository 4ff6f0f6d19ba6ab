"""The meetings of a transfer, which senders and receivers attend alike, and the messages between two of them."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from typing_extensions import override

from weightlib.cluster.channel import Channel
from weightlib.errors import ConfigError, ReadError
from weightlib.runtime.devices import CPU, indexed
from weightlib.runtime.memory import allocate

if TYPE_CHECKING:
    import torch.distributed as dist

_AT_ONCE = timedelta(milliseconds=1)
#: A tag that no message has.
_NEVER_SENT = 0x776C


class Standing(NamedTuple):
    """What all ranks know after they have said what they want next."""

    #: How many rounds the longest fetch has. Zero if nobody fetches.
    rounds: int
    all_done: bool
    #: Where this rank's tensor data leaves from or arrives.
    device: torch.device


class Link(Channel):
    """Every message that is posted is also answered, even by a rank that has failed: errors travel in meetings."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        super().__init__(group)
        self.senders: list[int] = []
        self.receivers: list[int] = []
        self._posted: list[dist.Work] = []

    def join(self, role: Literal["sender", "receiver"]) -> None:
        roles = self.gather("join", role.encode())
        self.senders = [rank for rank, found in enumerate(roles) if found == b"sender"]
        self.receivers = [rank for rank, found in enumerate(roles) if found != b"sender"]
        if not (self.senders and self.receivers):
            absent = "Receiver" if self.senders else "Sender"
            raise self.refuse(ConfigError(f"no rank of the group is a {absent}: pass a group that holds both sides"))

    def next_fetch(self, rounds: int = 0, *, is_done: bool, device: torch.device | None = None) -> Standing:
        """`device` is where this rank's tensors are. Data goes from device to device if every rank can do that."""
        is_direct = device is None or self.has_fast_path_to(device)
        stated = self.gather_json("fetch", [rounds, is_done, is_direct, device and device.type])
        for rank, (count, *_) in enumerate(stated):
            if type(count) is not int or count < 0:
                raise self.malformed(rank, "a count of rounds")
        is_direct = all(direct for _, _, direct, _ in stated) and len({kind for *_, kind in stated} - {None}) == 1
        wire = indexed(device) if device and is_direct else self.device
        return Standing(max(count for count, *_ in stated), all(done for _, done, _, _ in stated), wire)

    def post_send(self, tensor: torch.Tensor, rank: int) -> None:
        with self._in_contact():
            self._posted.append(self._group.send([tensor], rank, 0))

    def post_receive(self, tensor: torch.Tensor, rank: int) -> None:
        with self._in_contact():
            self._posted.append(self._group.recv([tensor], rank, 0))

    @property
    def posted(self) -> int:
        return len(self._posted)

    def wait(self, but_last: int = 0) -> None:
        """Wait for the posted messages, oldest first."""
        if count := max(len(self._posted) - but_last, 0):
            with self._in_contact():
                for _ in range(count):
                    self._posted.pop(0).wait()

    def malformed(self, rank: int, what: str) -> ReadError:
        return ReadError(
            f"{self.name([rank])} sent {what} that makes no sense: run one version of weightlib on all ranks"
        )

    @override
    @contextlib.contextmanager
    def _in_contact(self) -> Iterator[None]:
        with super()._in_contact():
            try:
                yield
            except BaseException:
                self._hang_up()
                raise

    def _hang_up(self) -> None:
        """So that nothing arrives later, and ranks that wait for this one hear at once rather than at the timeout.

        A wait that times out closes all of gloo's connections, which nothing else does.
        """
        while self._posted:
            with contextlib.suppress(RuntimeError):
                self._posted.pop().wait(_AT_ONCE)
        for rank in range(self.size) if self._backends.get("cpu") == "gloo" else ():
            if rank != self.rank:
                with contextlib.suppress(RuntimeError):
                    self._group.recv([torch.empty(1, device=CPU)], rank, _NEVER_SENT).wait(_AT_ONCE)


def two_buffers(sizes: Sequence[int], device: torch.device) -> list[torch.Tensor]:
    """For messages of these sizes, which use them in turn."""
    return [allocate((max(sizes, default=0),), torch.uint8, device) for _ in range(min(len(sizes), 2))]
