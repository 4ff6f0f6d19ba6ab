"""The ranks that load together."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch

from weightlib.checkpoint import Checkpoint, Storage
from weightlib.cluster.agreement import AdapterFacts, Listing, agree
from weightlib.cluster.channel import Channel
from weightlib.cluster.cooperative import CooperativeExecutor
from weightlib.options import LoadConfig
from weightlib.runtime.devices import CPU
from weightlib.runtime.executor import Executor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class CooperativeGroup:
    """Every rank of `group` must make the same calls in the same order, unless it fails inside `together`."""

    def __init__(self, group: "ProcessGroup", device: torch.device = CPU) -> None:
        self._channel = Channel(group, device)
        self._agreed: list[Storage | int] = []

    def together(self) -> AbstractContextManager[None]:
        """A block that succeeds on all ranks or raises on all. Blocks nest, and may make collective calls."""
        return self._channel.together()

    def most(self, number: int) -> int:
        """The largest of the ranks' numbers."""
        with self.together():
            return max(map(int, self._channel.gather_json("count", number)))

    def agree(
        self,
        checkpoint: Checkpoint,
        options: LoadConfig,
        adapters: Sequence[AdapterFacts],
        listing: Listing | None = None,
    ) -> None:
        """Check that all ranks load the same thing. Only the files agreed on last are read cooperatively."""
        self._agreed.clear()
        with self.together():
            self._agreed += agree(self._channel, checkpoint, options, adapters, listing)

    def executor(self, options: LoadConfig) -> Executor:
        """An executor whose `run`, and so `fill` and `tensors`, are collective."""
        return CooperativeExecutor(self._channel, self._agreed, options)
