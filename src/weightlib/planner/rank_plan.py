"""Everything that one rank will load, worked out from headers alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch

from weightlib.checkpoint import Checkpoint, ModelConfig
from weightlib.lazy.tensor import Lazy
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.options import LoadConfig
from weightlib.planner.hooks import LateWeight
from weightlib.planner.input_scales import InputScales
from weightlib.planner.outputs import Output, declared_twice
from weightlib.planner.share import Share
from weightlib.planner.ties import Ties
from weightlib.runtime.executor import Executor


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RankPlan:
    """What every destination is written from. It holds no reference to the planner, and it pickles."""

    checkpoint: Checkpoint
    #: The options, with those that a pre-sharded source filled in.
    config: LoadConfig
    #: The outputs whose shapes headers show.
    outputs: Mapping[str, Output]
    #: This rank's layers, heads, real vocabulary range and global expert ids.
    share: Share = field(default_factory=Share)
    ties: Ties = field(default_factory=Ties)
    #: Computed only for the errors that they raise.
    checks: tuple[Lazy, ...] = ()
    #: The outputs that a declaration's own functions make. `run_callables` is the one way to run them.
    callables: tuple[LateWeight, ...] = ()
    adapters: tuple[OpenAdapter, ...] = ()
    #: What the stored names of the text model begin with.
    root: str = ""
    #: What else they may begin with. Empty for a model that is loaded with no family.
    family_roots: tuple[str, ...] = ()
    #: The stored tensors that no rank loads, and the outputs that `ignore` leaves out.
    left_out: tuple[str, ...] = ()
    ignored_outputs: tuple[str, ...] = ()
    #: The checkpoint's config, with the quantization settings that its side files hold.
    model_config: ModelConfig | None = None
    #: The stored tensors that were put together from their pieces, and those whose data went into the plan itself.
    joined: Mapping[str, Lazy] = field(default_factory=dict)
    read_early: Mapping[str, torch.Tensor] = field(default_factory=dict)
    input_scales: InputScales = field(default_factory=InputScales)
    #: For a pre-sharded source: the size and SHA-256 of every rank's files, by name.
    rank_files: Mapping[str, tuple[int, str | None]] | None = None

    @property
    def names(self) -> list[str]:
        """The outputs' names."""
        return [*self.outputs, *(name for weight in self.callables for name in weight.names)]

    @property
    def nbytes(self) -> int:
        """The memory that the outputs will take, counting tied ones once."""
        planned = sum(output.nbytes for name, output in self.outputs.items() if name not in self.ties.aliases)
        # Until its functions have run, a weight counts at the size of its stored tensors.
        return planned + sum(value.nbytes for weight in self.callables for value in weight.values)

    @property
    def data_checks(self) -> Sequence[Lazy]:
        """The checks to run, of which a load onto the meta device has none."""
        return () if self.config.device.type == "meta" else self.checks

    def run_callables(self, executor: Executor) -> Iterator[Output]:
        """Only a declaration's functions can tell these outputs' shapes. Each holds on to their result."""
        names = set(self.outputs)
        for weight in self.callables:
            for output in weight.run(weight.values, executor):
                if output.name in names:
                    raise declared_twice(output.name)
                names.add(output.name)
                yield output

    def each_output(self, executor: Executor) -> Iterator[Output]:
        """Every output, in the order of `names`."""
        return chain(self.outputs.values(), self.run_callables(executor))
