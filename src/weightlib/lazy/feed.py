"""Tensors in other processes' memory. They cannot be read by range, only asked for in bulk while they are on offer."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from weightlib.errors import ConfigError

if TYPE_CHECKING:
    from weightlib.checkpoint import Checkpoint
    from weightlib.runtime.executor import Executor
    from weightlib.runtime.tasks import Fill, Task


class Feed(ABC):
    """A source whose tensors other processes send. `Receiver` is the one there is."""

    #: Tensor data that came in the transfer under way, or else in the last.
    bytes_received: int = 0

    @property
    @abstractmethod
    def checkpoint(self) -> "Checkpoint":
        """What the senders last said that they hold."""

    @abstractmethod
    def transfer(self) -> AbstractContextManager[None]:
        """A block in which the tensors can be read. An error in it, on any rank of either side, is raised on all.

        Blocks may nest, and the first to end ends the transfer.
        """

    @abstractmethod
    def wait_for_others(self) -> None:
        """Return when no rank has failed so far."""

    @abstractmethod
    def fetch_copies(self, fills: Sequence["Fill"], executor: "Executor") -> list["Fill"]:
        """Do the fills that only copy the senders' memory, on a schedule that is kept. Returns the others."""

    @abstractmethod
    def run(self, tasks: Sequence["Task"], executor: "Executor") -> None:
        """Run tasks that read the senders' memory, and maybe more."""


class PeerMemory:
    """The storage of one sender's tensors. It does not keep its feed, or the feed's connections, alive."""

    def __init__(self, feed: Feed, rank: int) -> None:
        self.rank = rank
        self._feed: weakref.ref[Feed] | None = weakref.ref(feed)

    @property
    def feed(self) -> Feed:
        if self._feed is None or (feed := self._feed()) is None:
            raise not_on_offer()
        return feed

    def __getstate__(self) -> dict[str, Any]:
        return {"rank": self.rank, "_feed": None}


def not_on_offer() -> ConfigError:
    return ConfigError(
        "a Receiver's tensors can be read only while its senders are sending them: "
        "pass the Receiver itself as the source of load, load_into, reload or stage"
    )
