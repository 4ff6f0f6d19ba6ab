"""Writes a plan's outputs straight into a module's tensors."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from weightlib.checkpoint import ModelConfig, Source
from weightlib.conversions.transformers_models import kept_in_float32, model_in
from weightlib.errors import CheckpointError, ConfigError, Problems, warn
from weightlib.lazy.sources import sources
from weightlib.lazy.tensor import Lazy
from weightlib.loading.destination import Write, is_plain
from weightlib.loading.group import LoadGroup, lone_executor
from weightlib.loading.live_module import LiveModule
from weightlib.loading.matching import Matcher
from weightlib.loading.parameters import Slot
from weightlib.loading.result import LoadStats
from weightlib.options import LoadConfig
from weightlib.planner.outputs import Output, PackedModule, packed_modules
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.resolving import plan_of, resolve
from weightlib.planner.share import Share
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


def plan_for_module(module: nn.Module, source: Source, options: LoadConfig) -> RankPlan:
    """The module's own config serves a source that has none."""
    to_dict = getattr(getattr(module, "config", None), "to_dict", None)
    own = ModelConfig.from_dict(to_dict()) if to_dict else None
    plan = plan_of(resolve(source, options, own), options)
    heads = {config.num_attention_heads for config in (plan.checkpoint.config, own) if config} - {None}
    if len(heads) > 1 and plan.config.tp_size == 1:
        raise ConfigError(
            f"the module's config and that of {plan.checkpoint.name} differ in num_attention_heads, "
            "which no shape shows: build the module from the checkpoint's config"
        )
    return plan


class ModuleFill:
    """Matches, checks and allocates on creation. Tensors on the meta device are replaced only once all is read."""

    def __init__(self, live: LiveModule, plan: RankPlan, rename: Callable[[str], str] | None) -> None:
        self._live, self._plan = live, plan
        if lazy := next((name for name, slot in live.slots.items() if nn.parameter.is_lazy(slot.tensor)), None):
            raise ConfigError(f"{lazy} is a lazy parameter with no shape yet: run the module once first")
        self._lone_executor = lone_executor(plan.config)
        outputs = {output.name: output for output in plan.each_output(self._lone_executor)}
        model = model_in(live.module)
        self._matched, self._unused = Matcher(live.module, live.slots, rename, plan, model).match(outputs)
        self._in_float32 = set() if model is None else self._float32_slots(model)
        #: The names of those of them that are allocated in a half precision that their values may not fit.
        self._too_narrow: list[str] = []
        self._writes: list[Write] = []
        self._new_fills: list[Fill] = []
        #: For each slot, its tensor, then those of tied names for which the checkpoint has a value of its own.
        self._targets: dict[Slot, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, value in self._values().items():
            self._place(live.slots[name], name, value)

    def run(self, group: LoadGroup, started: float) -> FillReport:
        executor, destination = group.executor(self._plan), self._live.destination
        values = [*(write.value for write in self._writes), *(value for value, _ in self._new_fills)]
        with group.transfer(), group.together():
            destination.check(self._plan.data_checks, values, executor)
            destination.write(self._writes, executor, self._new_fills)
        self._install()
        self._warn_of_float32()
        kept = sum(target.nbytes for targets in self._targets.values() for target in targets.values())
        bytes_read = executor.bytes_read + self._lone_executor.bytes_read
        stats = LoadStats(bytes_read, kept, time.perf_counter() - started, group.bytes_received)
        unused = (*self._unused, *self._plan.ignored_outputs)
        return FillReport(stats, self._plan.share, packed_modules(self._matched.values()), unused)

    def _float32_slots(self, model: Any) -> set[Slot]:
        """The tensors that `from_pretrained` holds in float32 when the rest of the model is in half precision."""
        slots = {name: slot for name, slot in self._live.slots.items() if is_ordinary_float(slot.tensor.dtype)}
        counts = Counter(slot.tensor.dtype for slot in slots.values() if isinstance(slot.tensor, nn.Parameter))
        built_in = max(counts, key=counts.__getitem__, default=torch.float32)
        dtype = self._plan.config.dtype or built_in
        if dtype.itemsize > 2:
            return set()
        is_listed = kept_in_float32(model, dtype)
        return {
            slot
            for name, slot in slots.items()
            if is_listed(name) or (slot.tensor.dtype == torch.float32 and built_in.itemsize == 2)
        }

    def _values(self) -> dict[str, Lazy]:
        """What to write under each name. A tied name has an entry only if the checkpoint gives it its own value."""
        values = {}
        first: dict[Slot, Output] = {}
        problems = Problems()
        for name, output in self._matched.items():
            slot = self._live.slots[name]
            if slot not in first or first[slot].value != output.value:
                first.setdefault(slot, output)
                with problems.collect():
                    values[name] = self._value(slot, name, output)
        problems.raise_any()
        return values

    def _place(self, slot: Slot, name: str, value: Lazy) -> None:
        target = slot.local
        if target.is_meta or self._targets[slot] or target.dtype != value.dtype:
            target = allocate(
                tuple(target.shape), value.dtype, self._plan.config.device if target.is_meta else target.device
            )
            self._new_fills.append((value, target))
        else:
            self._writes.append(Write(name, value))
        self._targets[slot][name] = target

    def _warn_of_float32(self) -> None:
        """Either outcome breaks a promise: that addresses stay, or that the values are those of `from_pretrained`."""
        outcomes = {
            False: "They now have new float32 memory, so capture any CUDA graph again",
            True: "They are DTensors, which keep their memory, so their values were rounded",
        }
        for is_distributed, outcome in outcomes.items():
            if names := [name for name in self._too_narrow if self._live.slots[name].is_distributed == is_distributed]:
                others = f" and {len(names) - 1} more" if len(names) > 1 else ""
                warn(
                    f"tensors that from_pretrained keeps in float32 are in half precision in the module ({names[0]}"
                    f"{others}). {outcome}. To avoid this, make them float32 first"
                )

    def _install(self) -> None:
        for slot, targets in self._targets.items():
            (first_name, first), *others = targets.items()
            if slot.local.is_meta:
                slot.install(first, slot.places)
            elif first.dtype != slot.tensor.dtype:
                # As `Module.to` does, so that an optimizer still holds the parameter.
                slot.tensor.data = first
                if slot.tensor.grad is not None:
                    slot.tensor.grad = slot.tensor.grad.to(first.dtype)
            for name, other in others:
                if same_bits(first, other):
                    del targets[name]
                    continue
                message = f"the module ties {name} to {first_name}, but the checkpoint gives them different values"
                warn(f"{message}; they are now separate")
                slot.install(other, [place for place in slot.places if place.name == name])

    def _value(self, slot: Slot, name: str, output: Output) -> Lazy:
        if not is_plain(slot.local):
            raise ConfigError(
                f"{name} is a {type(slot.local).__name__} that keeps its values in another form: fill the module "
                "before it is converted, or list the name in ignore= and fill it yourself"
            )
        if 0 in slot.local.stride() and slot.local.numel() > 1 and not slot.local.is_contiguous():
            raise ConfigError(f"{name} is an expanded tensor, whose elements share memory: make it contiguous")
        shape, dtype = tuple(slot.tensor.shape), slot.tensor.dtype
        if shape != output.shape and {shape, output.shape} != {(), (1,)}:
            unpacking = ", or pass dequantize=True, since it is packed" if output.packed else ""
            raise CheckpointError(
                f"{name} has shape {list(shape)} in the module, but this rank's share of {output.name} is "
                f"{list(output.shape)}: build the module for the same config, mesh and layout{unpacking}"
            )
        asked = self._plan.config.dtype
        if slot in self._in_float32 and output.packed is None:
            rounds = dtype.itemsize == 2 and any(
                tensor.dtype != dtype and is_ordinary_float(tensor.dtype) for tensor in sources(output.value)
            )
            if rounds and not slot.local.is_meta:
                self._too_narrow.append(name)
            # Memory is replaced only to spare the values a rounding, and never under FSDP, which holds views of it.
            if slot.local.is_meta or (rounds and not slot.is_distributed):
                dtype = torch.float32
        elif asked is not None and is_ordinary_float(dtype) and output.packed is None:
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
