"""One code path for a rank that loads alone, and for ranks that share the reading."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from weightlib.checkpoint import Checkpoint
from weightlib.planner.model import PlannedModel
from weightlib.runtime.executor import Executor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from weightlib.cluster import Team


class Teamwork:
    def __init__(self, group: "ProcessGroup | None") -> None:
        self._team: Team | None = None
        if group is not None:
            from weightlib import cluster

            self._team = cluster.Team(group)

    def together(self) -> AbstractContextManager[object]:
        """An error in the block, on any rank, is raised on all."""
        return self._team.together() if self._team else nullcontext()

    def executor(self, checkpoint: Checkpoint, model: PlannedModel) -> Executor:
        """Raises unless all ranks are loading the same thing. Each must then run it the same number of times."""
        options = model.blueprint.options
        if self._team is None:
            return Executor(options.reader, options.progress)
        from weightlib.planner.presharded import RankFiles

        adapters = [(a.checkpoint, [a.settings, a.weight]) for a in model.adapters]
        listing = checkpoint.listing if isinstance(checkpoint, RankFiles) else None
        self._team.agree(checkpoint, options, adapters, listing)
        return self._team.executor(options)
