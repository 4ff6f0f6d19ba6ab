"""What a `Weights` remembers, so that it can be brought to a new plan in place."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch

from weightlib.checkpoint import ModelConfig
from weightlib.errors import ConfigError, running
from weightlib.loading.base import Base
from weightlib.loading.destination import Destination, Region
from weightlib.lora.option import Adapter
from weightlib.options import LoadConfig
from weightlib.planner.input_scales import InputScales
from weightlib.planner.outputs import Output, PackedModule, packed_modules
from weightlib.planner.share import Share
from weightlib.weights.module import PostProcess


class PostProcessHook:
    """A `post_process` function. One that cannot be pickled is left behind, and only a reload misses it."""

    def __init__(self, function: PostProcess | None) -> None:
        self._function = function

    def check(self) -> None:
        if self._function is None:
            raise ConfigError(
                "these weights were pickled without their post_process, which a reload must run again: "
                "load them afresh, or pass a module-level function as post_process"
            )

    def __call__(self, module: str, tensors: dict[str, torch.Tensor]) -> object:
        assert self._function is not None
        with running("post_process", module):
            return self._function(module, tensors)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self._function)
        except (pickle.PicklingError, AttributeError, TypeError):
            return PostProcessHook, (None,)
        return PostProcessHook, (self._function,)


@dataclass(kw_only=True)
class Resident:
    destination: Destination
    #: The loaded outputs. Only their descriptions count, not their sources.
    outputs: dict[str, Output]
    #: Outputs that share the memory of the output named.
    shared: dict[str, str]
    post_process: PostProcessHook | None
    #: By module: the names that `post_process` returned.
    repacked: dict[str, set[str]]
    options: LoadConfig
    share: Share
    model_config: ModelConfig | None
    #: What the stored names of the text model begin with.
    root: str
    #: `None` after a pre-sharded load, whose files hold only this rank's finished tensors.
    base: Base | None
    #: The merged adapters, pinned to the versions that were read.
    adapters: list[Adapter] | None = None
    #: By tensor: the parts that hold an adapter.
    adapted: dict[str, set[Region]] = field(default_factory=dict)
    #: Of all experts, under expert parallelism.
    input_scales: InputScales = field(default_factory=InputScales)
    #: The plan for the base and these options, so that a bucket or a source of the same shapes is not planned again.
    cached_plan: Any = None
    #: How many reloads and commits have succeeded. An update that was staged before the last is void.
    updates: int = 0

    @cached_property
    def quant(self) -> dict[str, PackedModule]:
        return packed_modules(self.outputs.values())

    def describe_as(self, outputs: Mapping[str, Output]) -> None:
        """Take over the parameters of these outputs' modules."""
        for name, new in outputs.items():
            old = self.outputs.get(name)
            if old and old.packed and new.packed and old.packed._over_experts != new.packed._over_experts:
                self.outputs[name] = old._replace(packed=new.packed)
                self.quant[old.module] = new.packed

    def __getstate__(self) -> dict[str, Any]:
        outputs = {name: output.without_source() for name, output in self.outputs.items()}
        return vars(self) | {"outputs": outputs, "cached_plan": None}
