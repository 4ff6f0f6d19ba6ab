"""What a load returns."""

import functools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import torch
from typing_extensions import Unpack

from weightlib.checkpoint import ModelConfig, Source
from weightlib.errors import CheckpointError, QuantError, UnknownNameError, did_you_mean
from weightlib.keywords import ReloadOptions
from weightlib.loading.group import LoadGroup
from weightlib.loading.incoming_stream import Stream
from weightlib.loading.reload import reload, stage
from weightlib.loading.resident import Resident
from weightlib.loading.staging import StagedUpdate
from weightlib.options import LoadConfig
from weightlib.planner.hooks import REPACKED
from weightlib.planner.outputs import PackedModule
from weightlib.planner.share import Share
from weightlib.runtime.convert import refuse_overflow
from weightlib.weights.family import find_family

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class LoadStats:
    """What a load read and kept, and how long it took."""

    #: Tensor data asked of files and servers. The operating system may fetch whole pages around it.
    bytes_read: int
    #: The memory of the outputs, counting tied ones once.
    bytes_kept: int
    seconds: float
    #: Tensor data that came from a `Receiver`'s senders, as values or as deltas.
    bytes_received: int = 0


class Weights(Mapping[str, torch.Tensor]):
    """One rank's tensors by name, and what a server cannot see in them."""

    #: Of the load, or of the last reload.
    stats: LoadStats

    def __init__(self, resident: Resident, stats: LoadStats) -> None:
        self.stats = stats
        self._resident = resident
        self._tensors, self._outputs = resident.destination.tensors, resident.outputs

    @property
    def config(self) -> LoadConfig:
        """The options of the load, as the last reload left them."""
        return self._resident.options

    @property
    def share(self) -> Share:
        """This rank's layers, heads, real vocabulary range and global expert ids."""
        return self._resident.share

    @property
    def model_config(self) -> ModelConfig | None:
        """The model's config, completed from its family's defaults. `None` if the source had none."""
        stated = self._resident.model_config
        family = find_family(stated, self.config.family) if stated is not None else None
        if stated is None or family is None:
            return stated
        return family(stated).config.model_copy(update={"quantization_config": stated.quantization_config})

    @cached_property
    def segments(self) -> Mapping[str, Mapping[str, slice]]:
        """For each fused module: the rows of "q", "k", "gate" and so on in this rank's [out, in] weight."""
        found = {}
        for output in self._outputs.values():
            if output.segments is None:
                raise CheckpointError("release 0.1.0 recorded no segments in a pre-sharded folder: shard it again")
            if output.segments:
                stops = accumulate(size for _, size in output.segments)
                rows = {
                    name: slice(stop - size, stop) for (name, size), stop in zip(output.segments, stops, strict=True)
                }
                found[output.module] = MappingProxyType(rows)
        return MappingProxyType(found)

    @cached_property
    def quant(self) -> Mapping[str, PackedModule]:
        """The format and parameters of each module that is packed."""
        return MappingProxyType(self._resident.quant)

    def dequantize(self, module: str, dtype: torch.dtype | str = torch.float32) -> torch.Tensor:
        """This rank's share of a module's weight as a new [out, in] tensor, or [experts, out, in].

        A module that is not packed is only converted, so a model with both kinds needs no special case.
        """
        outputs = [self._outputs[name] for name in self._by_module.get(module, ())]
        if not outputs:
            raise UnknownNameError(f"{module} is not among this rank's modules{did_you_mean(module, self._by_module)}")
        if self._resident.post_process is not None or any(o.component == REPACKED for o in outputs):
            raise QuantError(f"{module} went through post_process, so its layout is unknown: load without the hook")
        tensors = {o.component: self[o.name].mT if o.transposed else self[o.name] for o in outputs}
        packed = outputs[0].packed
        values = tensors["weight"] if packed is None else packed._dequantize(tensors)
        asked = LoadConfig(dtype=dtype).dtype or values.dtype
        refuse_overflow(values, asked, f"{module}.weight")
        return values.to(asked, memory_format=torch.contiguous_format, copy=packed is None).contiguous()

    def reload(
        self,
        source: Source | Stream | None = None,
        *,
        partial: bool = False,
        group: "ProcessGroup | None" = None,
        **changes: Unpack[ReloadOptions],
    ) -> Self:
        """Put new values at the same addresses.

        `source` is anything that `load` takes, or a stream of (name, full tensor) pairs; with `partial`, it may
        hold only some tensors. `changes` may set `lora` (`None` removes the adapter), `expert_placement`,
        `revision`, `family` and `ignore`. Without a source, only what they affect is read again. A failure
        after the first write raises `StaleWeightsError`, and any later reload that succeeds mends those tensors.
        """
        started, ranks = time.perf_counter(), LoadGroup(group, self._resident.options.device, source)
        bytes_read = reload(self._resident, source, partial, changes, ranks)
        self._record(ranks, bytes_read, time.perf_counter() - started)
        return self

    def stage(
        self,
        source: Source | Stream | None = None,
        *,
        partial: bool = False,
        group: "ProcessGroup | None" = None,
        **changes: Unpack[ReloadOptions],
    ) -> StagedUpdate:
        """Read and check what `reload` would, into copies of the tensors that it would write.

        The live tensors stay whole and in use, whatever fails, until the result's `commit`.
        """
        ranks = LoadGroup(group, self._resident.options.device, source)
        return stage(self._resident, source, partial, changes, ranks, functools.partial(self._record, ranks))

    def _record(self, ranks: LoadGroup, bytes_read: int, seconds: float) -> None:
        self.stats = LoadStats(bytes_read, self.stats.bytes_kept, seconds, ranks.bytes_received)

    @cached_property
    def _by_module(self) -> dict[str, list[str]]:
        modules: dict[str, list[str]] = {}
        for name, output in self._outputs.items():
            if not name.endswith(".bias"):
                modules.setdefault(output.module, []).append(name)
        return modules

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            raise UnknownNameError(f"{name} is not among this rank's tensors{did_you_mean(str(name), self._tensors)}")
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __getstate__(self) -> dict[str, Any]:
        return {"resident": self._resident, "stats": self.stats}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Weights.__init__(self, **state)

    def __repr__(self) -> str:
        return f"<Weights: {len(self)} tensors, {self.stats.bytes_kept:,} bytes on {self.config.device}>"
