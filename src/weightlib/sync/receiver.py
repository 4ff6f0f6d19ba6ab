"""The server's side."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

import torch
from pydantic import ValidationError

from weightlib.checkpoint import Checkpoint
from weightlib.collector import collector_paused
from weightlib.errors import ConfigError, at_resource_limits
from weightlib.lazy.feed import Feed, PeerMemory, not_on_offer
from weightlib.runtime.executor import Executor
from weightlib.runtime.reader import Reader
from weightlib.runtime.routing import destinations
from weightlib.runtime.tasks import Fill, Task
from weightlib.sync.catalog import Assembly, Catalog
from weightlib.sync.fetching import Fetching
from weightlib.sync.link import Link
from weightlib.sync.schedule import KeptSchedule, Round, only_copies, rounds_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Receiver(Feed):
    """A source, like a path, whose tensors come from the `Sender`s of a group.

    Public: `bytes_received`.
    """

    def __init__(self, group: "ProcessGroup") -> None:
        """Every rank of `group` makes a `Sender` or a `Receiver` at the same time."""
        self._link = Link(group)
        self._catalogs: dict[int, bytes] = {}
        self._assembled_from: dict[int, bytes] = {}
        self._peers: set[PeerMemory] = set()
        self._last_succeeded = False
        #: Those of the transfer under way so far, and of the one before.
        self._schedules: list[KeptSchedule] = []
        self._last_schedules: list[KeptSchedule] = []
        #: Ends the transfer under way, and the thread that began it.
        self._ending: contextlib.ExitStack | None = None
        self._turns = threading.RLock()
        self._fetching_turns = threading.Lock()
        with self._link.together():
            self._link.join("receiver")
        with self.transfer():
            pass

    @property
    def checkpoint(self) -> Checkpoint:
        return replace(self._checkpoint, feed=self)

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        with self._turns:
            if self._ending is None:
                self._ending = contextlib.ExitStack()
                is_outermost = True
            else:
                is_outermost = False
            try:
                with self._ending:
                    if is_outermost:
                        self._ending.enter_context(self._transferring())
                    yield
            finally:
                self._ending = None

    def wait_for_others(self) -> None:
        self._fetching.sit_out(is_done=False)

    def fetch_copies(self, fills: Sequence[Fill], executor: Executor) -> list[Fill]:
        copies: list[Fill] = []
        others: list[Fill] = []
        with collector_paused():
            for fill in fills:
                (copies if only_copies(fill[0], self._peers) else others).append(fill)
            if not copies:
                return others
            last = self._last_schedules[len(self._schedules) :][:1]
            self._schedules.append(last[0] if last and last[0].is_for(copies) else KeptSchedule(copies))
            rounds = self._schedules[-1].rounds(copies)
        with executor.reading(()) as reader:
            self._fetch(rounds, {target.device for _, target in copies}, executor, reader)
        return others

    def run(self, tasks: Sequence[Task], executor: Executor) -> None:
        read = [tensor for task in tasks for tensor in task.sources()]
        if not self._peers.issuperset(t.storage for t in read if isinstance(t.storage, PeerMemory)):
            raise ConfigError(
                "the senders' tensors have changed since this source was opened: pass the Receiver itself"
            )
        with collector_paused():
            rounds, local = rounds_of(tasks)
        with executor.reading(read) as reader, torch.inference_mode():
            if rounds:
                self._fetch(rounds, {device for task in tasks for device in destinations(task)}, executor, reader)
            if local:
                executor.perform(local, reader)

    def _fetch(self, rounds: Sequence[Round], devices: set[torch.device], executor: Executor, reader: Reader) -> None:
        if self._ending is None:
            raise not_on_offer()
        with self._fetching_turns, torch.inference_mode():
            try:
                self._fetching.fetch(rounds, devices, executor, reader)
            finally:
                self.bytes_received = self._fetching.bytes_received

    def __reduce__(self) -> NoReturn:
        raise ConfigError("a Receiver belongs to its process, so it cannot be pickled or copied")

    @contextlib.contextmanager
    def _transferring(self) -> Iterator[None]:
        link, last_succeeded = self._link, self._last_succeeded
        self._last_succeeded, self.bytes_received = False, 0
        self._schedules, self._last_schedules = [], self._schedules
        with link.together(), at_resource_limits():
            catalogs = link.gather("open")
            self._catalogs |= {rank: catalogs[rank] for rank in link.senders if catalogs[rank]}
            if self._catalogs != self._assembled_from or not self._peers:
                self._assemble()
            self._fetching.start_transfer(last_succeeded)
            yield
            self._fetching.sit_out(is_done=True)
        self._last_succeeded = True

    def _assemble(self) -> None:
        link, catalogs = self._link, {}
        self._peers = set()
        with collector_paused():
            for rank in link.senders:
                try:
                    catalogs[PeerMemory(self, rank)] = Catalog.model_validate_json(self._catalogs.get(rank, b""))
                except ValidationError:
                    raise link.malformed(rank, "a list of tensors") from None
            self._peers = set(catalogs)
            self._assembled_from = {}
            self._fetching = Fetching(link, {peer.rank for peer, catalog in catalogs.items() if catalog.delta})
            self._fetching.start_transfer(last_succeeded=False)
            self._checkpoint = Assembly(catalogs, link.receivers.index(link.rank), link.name).checkpoint()
        self._assembled_from = dict(self._catalogs)
