"""A rank's load, worked out from headers alone."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from weightlib.checkpoint import Checkpoint
from weightlib.loading.base import pinned, remembered
from weightlib.loading.group import Teamwork
from weightlib.loading.resident import Resident, writes_for
from weightlib.loading.result import LoadStats, Weights
from weightlib.loading.update import adapted_spots
from weightlib.options import LoadConfig
from weightlib.planner.explain import explain
from weightlib.planner.model import PlannedModel, Share
from weightlib.planner.outputs import PackedModule, packed_modules
from weightlib.weights.module import PostProcess

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Plan:
    """What `load` would do. Making one finds every problem that headers can show, and it can be run many times."""

    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, model: PlannedModel) -> None:
        self.checkpoint = checkpoint
        self._model = model

    @property
    def config(self) -> LoadConfig:
        """The options, with those that a pre-sharded source filled in."""
        return self._model.blueprint.options

    @property
    def share(self) -> Share:
        """This rank's layers, heads, real vocabulary range and global expert ids."""
        return self._model.share

    @property
    def quant(self) -> Mapping[str, PackedModule]:
        """The format and parameters of each module that will be packed."""
        return packed_modules(self._model.blueprint.outputs.values())

    @property
    def nbytes(self) -> int:
        """The memory that the outputs will take, counting tied ones once."""
        return self._model.blueprint.nbytes

    @property
    def names(self) -> list[str]:
        """The outputs' names."""
        blueprint = self._model.blueprint
        return [*blueprint.outputs, *(weight.name for weight, _ in blueprint.opaque)]

    def explain(self, name: str) -> str:
        """Which stored elements an output is made from, and how."""
        return explain(self._model.blueprint, name)

    def run(self, *, group: "ProcessGroup | None" = None, post_process: PostProcess | None = None) -> Weights:
        """Read the tensors. The arguments are those of `load`."""
        return self._run(Teamwork(group), post_process, time.perf_counter())

    def _run(self, team: Teamwork, post_process: PostProcess | None, started: float) -> Weights:
        executor = team.executor(self.checkpoint, self._model)
        with team.together():
            loaded = self._model.blueprint.run(executor, post_process)
        kept = sum({id(tensor): tensor.nbytes for tensor in loaded.tensors.values()}.values())
        base = remembered(self.checkpoint, hold=True) if self._model.planner else None
        resident = Resident(
            *loaded, self.config, self.share, base, self.checkpoint.config, self._model.root, post_process
        )
        if self._model.adapters:
            resident.adapters = pinned(self._model.adapters)
            resident.adapted = adapted_spots(writes_for(resident, self._model), self.checkpoint)
        return Weights(resident, LoadStats(executor.bytes_read, kept, time.perf_counter() - started))

    def __repr__(self) -> str:
        return f"<Plan of {len(self.names)} tensors, {self.nbytes:,} bytes, from {self.checkpoint.name}>"
