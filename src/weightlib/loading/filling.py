"""Writes a plan's outputs straight into a module's tensors."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from weightlib.errors import CheckpointError, ConfigError, Problems, warn
from weightlib.lazy.sources import unaliased
from weightlib.lazy.tensor import Lazy
from weightlib.loading.parameters import Slot
from weightlib.loading.result import LoadStats
from weightlib.options import LoadConfig
from weightlib.planner.model import Share
from weightlib.planner.outputs import Output, PackedModule
from weightlib.runtime.memory import allocate
from weightlib.runtime.tasks import Fill
from weightlib.weights.contents import is_ordinary_float
from weightlib.weights.stored import same_bits


@dataclass(frozen=True)
class FillReport:
    """What `load_into` did."""

    stats: LoadStats
    share: Share
    #: The format and parameters of each module that is packed.
    quant: Mapping[str, PackedModule]
    #: Stored tensors that were knowingly left out, such as another task's head.
    unused: tuple[str, ...]


class Filling:
    """Checks and allocates on creation. Tensors that were on the meta device are replaced only by `finish`."""

    def __init__(self, slots: Mapping[str, Slot], matched: Mapping[str, Output], options: LoadConfig) -> None:
        self.fills: list[Fill] = []
        self._options = options
        #: For each slot, its tensor, then those of tied names for which the checkpoint has a value of its own.
        self._targets: dict[Slot, dict[str, torch.Tensor]] = defaultdict(dict)
        planned: list[tuple[Slot, str, Lazy]] = []
        first: dict[Slot, Output] = {}
        problems = Problems()
        for name, output in matched.items():
            slot = slots[name]
            if first.setdefault(slot, output) is output or first[slot].value != output.value:
                with problems.collect():
                    planned.append((slot, name, self._value(slot, name, output)))
        problems.raise_any()
        for slot, name, value in planned:
            if first[slot] is matched[name] and self._targets[slot]:
                continue
            target = slot.local
            if target.is_meta or self._targets[slot]:
                target = allocate(tuple(target.shape), value.dtype, options.device if target.is_meta else target.device)
            self._targets[slot][name] = target
            self.fills.append((value, target if target.shape == value.shape else target.view(value.shape)))
        own_copies = unaliased(target for _, target in self.fills)
        self.fills = [(own_copies(value), target) for value, target in self.fills]

    @property
    def bytes_kept(self) -> int:
        return sum(target.nbytes for targets in self._targets.values() for target in targets.values())

    def finish(self) -> None:
        for slot, targets in self._targets.items():
            (first_name, first), *others = targets.items()
            if slot.local.is_meta:
                slot.install(first, slot.places)
            for name, other in others:
                if same_bits(first, other):
                    del targets[name]
                    continue
                message = f"the module ties {name} to {first_name}, but the checkpoint gives them different values"
                warn(f"{message}; they are now separate")
                slot.install(other, [place for place in slot.places if place.name == name])

    def _value(self, slot: Slot, name: str, output: Output) -> Lazy:
        if 0 in slot.local.stride() and slot.local.numel() > 1 and not slot.local.is_contiguous():
            raise ConfigError(f"{name} is an expanded tensor, whose elements share memory: make it contiguous")
        shape, dtype = tuple(slot.tensor.shape), slot.tensor.dtype
        if shape != output.shape and {shape, output.shape} != {(), (1,)}:
            raise CheckpointError(
                f"{name} has shape {list(shape)} in the module, but this rank's share of {output.name} is "
                f"{list(output.shape)}: build the module for the same config, mesh and layout"
            )
        asked = self._options.dtype
        if asked is not None and is_ordinary_float(dtype) and output.packed is None:
            if slot.local.is_meta:
                dtype = output.dtype
            elif output.dtype == asked != dtype:
                raise ConfigError(
                    f"dtype={asked} was asked for, but {name} is already {dtype}: convert the module first"
                )
        both_float = is_ordinary_float(dtype) and is_ordinary_float(output.dtype)
        widens = both_float and torch.promote_types(dtype, output.dtype) == dtype
        if dtype != output.dtype and not (widens or (both_float and output.packed is None)):
            raise CheckpointError(
                f"{name} is {dtype} in the module, but {output.name} is {output.dtype}, and a cast would change it: "
                "build the module for this checkpoint's quantization, or pass dequantize=True"
            )
        return slot.local_share(output.value).to(dtype)
