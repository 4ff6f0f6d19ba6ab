"""Everything that one rank will load, and carrying it out."""

import traceback
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from weightlib.collector import collector_paused
from weightlib.errors import ConfigError, DeclarationError
from weightlib.lazy.tensor import Lazy
from weightlib.options import LoadConfig
from weightlib.planner.callables import Opaque
from weightlib.planner.outputs import Output
from weightlib.planner.ties import Ties
from weightlib.runtime.executor import Executor
from weightlib.runtime.memory import allocate
from weightlib.runtime.staging import wait_for
from weightlib.runtime.tasks import Fill
from weightlib.splits import Mesh
from weightlib.weights.module import PostProcess

_CPU = torch.device("cpu")


class Loaded(NamedTuple):
    tensors: dict[str, torch.Tensor]
    #: The blueprint's outputs, and those of its opaque weights, whose shapes were not known before.
    outputs: dict[str, Output]
    #: Outputs that share the memory of the output named.
    shared: dict[str, str]
    #: By module: the names that `post_process` returned.
    repacked: dict[str, set[str]]


@dataclass
class Blueprint:
    options: LoadConfig
    outputs: dict[str, Output] = field(default_factory=dict)
    #: Computed only for the errors that they raise.
    checks: list[Lazy] = field(default_factory=list)
    opaque: list[tuple[Opaque, Mesh]] = field(default_factory=list)
    ties: Ties = field(default_factory=Ties)

    @property
    def nbytes(self) -> int:
        """An opaque weight counts at the size of its stored tensors."""
        planned = sum(output.nbytes for name, output in self.outputs.items() if name not in self.ties.same)
        return planned + sum(value.nbytes for weight, _ in self.opaque for value in weight.values)

    def fills(self, targets: Mapping[str, torch.Tensor]) -> list[Fill]:
        """The writes that put the named outputs in `targets`."""
        return [fill_of(self.outputs[name], target) for name, target in targets.items()]

    def check_fills(self) -> list[Fill]:
        checks = [] if self.options.device.type == "meta" else self.checks
        return [(check, allocate(check.shape, check.dtype, _CPU)) for check in checks]

    def run(self, executor: Executor, post_process: PostProcess | None = None) -> Loaded:
        if post_process is not None and not callable(post_process):
            raise ConfigError(f"post_process must be a function, not a {type(post_process).__name__}")
        tensors: dict[str, torch.Tensor] = {}
        try:
            tensors = self.materialize(executor)
            tensors = {name: tensors[self.ties.same.get(name, name)] for name in self.outputs}
            shared = self.ties.share(tensors)
            # Ranks differ in their opaque weights, so they cannot share the reading of them.
            outputs, alone = dict(self.outputs), Executor(self.options.reader)
            for weight, mesh in self.opaque:
                output = self.resolve(weight, mesh, alone)
                tensors[output.name] = alone.tensors([output.value], self.options.device)[0]
                outputs[output.name] = output._replace(source=Lazy.zeros(output.shape, output.dtype))
            executor.bytes_read += alone.bytes_read
            if post_process is None:
                return Loaded(tensors, outputs, shared, {})
            kept, repacked = _post_processed(tensors, outputs, post_process)
            wait_for(self.options.device)
            return Loaded(kept, outputs, shared, repacked)
        except BaseException as error:
            # A kept error must not keep the outputs alive through its frames.
            tensors.clear()
            traceback.clear_frames(error.__traceback__)
            raise

    def materialize(self, executor: Executor) -> dict[str, torch.Tensor]:
        """A tensor for each output that is no alias."""
        own = (output for name, output in self.outputs.items() if name not in self.ties.same)
        with collector_paused():
            tensors = {output.name: allocate(output.shape, output.dtype, self.options.device) for output in own}
            fills = [*self.check_fills(), *self.fills(tensors)]
        executor.fill(fills)
        return tensors

    def resolve(self, weight: Opaque, mesh: Mesh, executor: Executor) -> Output:
        """Read an opaque weight's whole tensors and run its callables. The output holds on to the result."""
        return weight.finish(executor.tensors(weight.values, _CPU), mesh, self.options)


def fill_of(output: Output, target: torch.Tensor) -> Fill:
    value = output.value
    return value, target if value.shape == output.shape else target.view(value.shape)


def _post_processed(
    tensors: dict[str, torch.Tensor], outputs: Mapping[str, Output], hook: PostProcess
) -> tuple[dict[str, torch.Tensor], dict[str, set[str]]]:
    """Empties `tensors` as it goes, so that a repacked module's old memory is freed at once."""
    modules = defaultdict(list)
    for name in tensors:
        modules[outputs[name].module].append(name)
    kept: dict[str, torch.Tensor] = {}
    repacked = {}
    for module, names in modules.items():
        returned = hook(module, {name: tensors.pop(name) for name in names})
        is_valid = isinstance(returned, Mapping) and all(isinstance(t, torch.Tensor) for t in returned.values())
        if not is_valid or kept.keys() & returned.keys():
            raise DeclarationError(f"post_process must return {module}'s tensors, under names that no other has")
        kept.update(returned)
        repacked[module] = set(returned)
    return kept, repacked
