"""What a load returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

import torch

from weightlib.checkpoint import Checkpoint
from weightlib.errors import QuantError, UnknownNameError, did_you_mean
from weightlib.loading.model import PlannedModel, Share
from weightlib.options import LoadConfig
from weightlib.weights.blueprint import Loaded, PostProcess
from weightlib.weights.outputs import Output, PackedModule


@dataclass(frozen=True)
class LoadStats:
    #: Tensor data asked of files and servers. The operating system may fetch whole pages around it.
    bytes_read: int
    #: The memory of the outputs, counting tied ones once.
    bytes_kept: int
    seconds: float


class Weights(Mapping[str, torch.Tensor]):
    """One rank's tensors by name, and what a server cannot see in them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: PlannedModel,
        loaded: Loaded,
        stats: LoadStats,
        post_process: PostProcess | None,
    ) -> None:
        self.stats = stats
        self._checkpoint = checkpoint
        self._model = model
        self._tensors, self._outputs = loaded
        self._post_process = post_process

    @property
    def config(self) -> LoadConfig:
        return self._model.blueprint.options

    @property
    def share(self) -> Share:
        """This rank's layers, heads, real vocabulary range and global expert ids."""
        return self._model.share

    @cached_property
    def quant(self) -> Mapping[str, PackedModule]:
        """The format and parameters of each module that is packed."""
        return MappingProxyType({o.module: o.packed for o in self._outputs.values() if o.packed is not None})

    def dequantize(self, module: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """This rank's share of a module's weight as a new [out, in] tensor, or [experts, out, in].

        A module that is not packed is only converted, so a model with both kinds needs no special case.
        """
        outputs = self._by_module.get(module)
        if outputs is None:
            raise UnknownNameError(
                f"{module} is not among this rank's modules{did_you_mean(module, self._by_module)}"
            )
        if self._post_process is not None:
            raise QuantError(
                f"{module} went through post_process, so its layout is unknown: load without the hook"
            )
        tensors = {o.component: self[o.name].mT if o.transposed else self[o.name] for o in outputs}
        packed = outputs[0].packed
        values = tensors["weight"] if packed is None else packed._dequantize(tensors)
        return values.to(dtype, memory_format=torch.contiguous_format, copy=packed is None).contiguous()

    @cached_property
    def _by_module(self) -> dict[str, list[Output]]:
        modules: dict[str, list[Output]] = {}
        for output in self._outputs.values():
            if not output.name.endswith(".bias"):
                modules.setdefault(output.module, []).append(output)
        return modules

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            raise UnknownNameError(
                f"{name} is not among this rank's tensors{did_you_mean(str(name), self._tensors)}"
            )
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Weights: {len(self)} tensors, {self.stats.bytes_kept:,} bytes on {self.config.device}>"
