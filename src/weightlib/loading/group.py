"""One code path for a rank that loads alone, and for ranks that share the reading."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from weightlib.checkpoint import Checkpoint
from weightlib.errors import ConfigError
from weightlib.lazy.feed import Feed
from weightlib.options import LoadConfig
from weightlib.planner.rank_plan import RankPlan
from weightlib.runtime.devices import CPU
from weightlib.runtime.executor import Executor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from weightlib.cluster import CooperativeGroup


def lone_executor(options: LoadConfig, progress: bool = False) -> Executor:
    """For reading that no other rank takes part in."""
    return Executor(options.reader, progress, options.compute)


def asked_device(config: LoadConfig | None, options: Mapping[str, Any]) -> torch.device:
    """The `device` option, before it is known whether all are valid: a group needs it to share that error too."""
    try:
        return LoadConfig(device=options.get("device", getattr(config, "device", CPU))).device
    except ConfigError:
        return CPU


class LoadGroup:
    """The ranks of a process group, or with `None` this one alone."""

    def __init__(self, group: "ProcessGroup | None", device: torch.device = CPU, source: object = None) -> None:
        """`device` is where this rank loads to. A `source` that is a `Receiver` brings its own group."""
        self.bytes_received = 0
        self._feed = source if isinstance(source, Feed) else source.feed if isinstance(source, Checkpoint) else None
        self._ranks: CooperativeGroup | None = None
        if group is not None and self._feed is None:
            from weightlib import cluster

            self._ranks = cluster.CooperativeGroup(group, device)

    @property
    def is_alone(self) -> bool:
        return self._ranks is None and self._feed is None

    def most(self, number: int) -> int:
        """The largest of the ranks' numbers."""
        return self._ranks.most(number) if self._ranks else number

    @contextmanager
    def transfer(self) -> Iterator[None]:
        """`Feed.transfer`, if the source is a feed."""
        with self._feed.transfer() if self._feed else nullcontext():
            yield
            self.bytes_received = self._feed.bytes_received if self._feed else 0

    def together(self) -> AbstractContextManager[object]:
        """An error in the block, on any rank, is raised on all."""
        return self._ranks.together() if self._ranks else nullcontext()

    def executor(self, plan: RankPlan, source: Checkpoint | None = None) -> Executor:
        """Raises unless all ranks are loading the same thing. Each must then run it the same number of times.

        `source` is what will be read, if that is not the plan's own checkpoint.
        """
        options = plan.config
        if self._feed is not None:
            self._feed.wait_for_others()
            return Executor(options.reader, compute=options.compute, feed=self._feed)
        if self._ranks is None:
            return lone_executor(options, options.progress)
        checkpoint = plan.checkpoint if source is None else source
        adapters = [(a.checkpoint, [a.settings, a.weight]) for a in plan.adapters if plan.rank_files is None]
        self._ranks.agree(checkpoint, options, adapters, plan.rank_files)
        return self._ranks.executor(options)
