"""A rank's load, worked out from headers alone."""

import time

from weightlib.checkpoint import Checkpoint
from weightlib.loading.explain import explain
from weightlib.loading.model import PlannedModel, Share
from weightlib.loading.result import LoadStats, Weights
from weightlib.options import LoadConfig
from weightlib.runtime.executor import Executor
from weightlib.weights.blueprint import PostProcess


class Plan:
    """What `load` would do. Making one finds every problem that headers can show, and it can be run many times."""

    def __init__(self, checkpoint: Checkpoint, model: PlannedModel) -> None:
        self.checkpoint = checkpoint
        self._model = model

    @property
    def config(self) -> LoadConfig:
        return self._model.blueprint.options

    @property
    def share(self) -> Share:
        return self._model.share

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

    def run(self, *, post_process: PostProcess | None = None) -> Weights:
        """Read the tensors. `post_process(module, tensors)` runs last, on the device, once for each module."""
        return self._run(
            Executor(self.config.reader, self.config.progress), post_process, time.perf_counter()
        )

    def _run(self, executor: Executor, post_process: PostProcess | None, started: float) -> Weights:
        loaded = self._model.blueprint.run(executor, post_process)
        kept = sum({id(tensor): tensor.nbytes for tensor in loaded.tensors.values()}.values())
        stats = LoadStats(executor.bytes_read, kept, time.perf_counter() - started)
        return Weights(self.checkpoint, self._model, loaded, stats, post_process)

    def __repr__(self) -> str:
        return f"<Plan of {len(self.names)} tensors, {self.nbytes:,} bytes, from {self.checkpoint.name}>"
