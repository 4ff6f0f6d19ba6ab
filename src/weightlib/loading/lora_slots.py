"""Puts adapters into the slots of a server's preallocated, stacked A and B buffers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from weightlib.errors import AdapterError, ConfigError, Problems, did_you_mean
from weightlib.lazy.steps import scaled
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.loading.destination import Destination, Write, is_plain
from weightlib.loading.lora_share import Factors, LoraFactors
from weightlib.lora.factors import check_finite
from weightlib.planner.lora_factors import RANK_AXES, PlannedFactors, padded_to_rank
from weightlib.planner.unmerged import UnmergedPlan
from weightlib.runtime.executor import Executor
from weightlib.runtime.memory import allocate
from weightlib.weights.contents import is_ordinary_float

#: By module, then by segment unless the module has only one: A, B and perhaps B's bias, each with slots first.
LoraBuffers: TypeAlias = Mapping[str, Sequence[torch.Tensor] | Mapping[str, Sequence[torch.Tensor]]]

_PARTS = ("A", "B", "bias")


class _BufferSlot(NamedTuple):
    """One slot of one buffer."""

    module: str
    segment: str
    part: str
    slot: int

    def __str__(self) -> str:
        return f"{self.part}[{self.slot}] of {self.module} {self.segment}".rstrip()


def fill_slots(
    plans: Mapping[str, UnmergedPlan], into: LoraBuffers | None, slots: Mapping[str, int] | None, executor: Executor
) -> dict[str, Factors]:
    """Write each adapter's slot of every buffer. Returns each adapter's factors, as views of its slot."""
    if not isinstance(slots, Mapping) or slots.keys() != plans.keys() or len(set(slots.values())) < len(slots):
        example = {name: n for n, name in enumerate(plans)}
        raise ConfigError(f"slots={slots!r} must give each adapter a slot of its own, such as slots={example}")
    views = {place: view for slot in slots.values() for place, view in _views(into, slot)}
    addresses = [(view.device, view.data_ptr()) for view in views.values() if view.numel()]
    if len(set(addresses)) < len(addresses):
        raise ConfigError("two of the buffers in into= are the same memory: give each segment an A and a B of its own")

    problems = Problems()
    wanted: dict[_BufferSlot, tuple[PlannedFactors, Lazy]] = {}
    for name, plan in plans.items():
        if plan.callable_factors:
            raise AdapterError(
                f"a declaration's lora_ functions make the factors of {plan.callable_factors[0].module}, in a layout "
                f"of their own. Load the adapter {name!r} without into="
            )
        for check in plan.identity_checks:
            check.run(executor)
        for pair in plan.factors:
            with problems.collect():
                wanted |= {place: (pair, value) for place, value in _fitted(name, pair, views, slots[name])}
    problems.raise_any()
    # The factors are small, so they are read aside first, where a NaN or an overflow harms nothing.
    read = {place: allocate(value.shape, value.dtype, views[place].device) for place, (_, value) in wanted.items()}
    executor.fill([(value, read[place]) for place, (_, value) in wanted.items()])
    for place, (pair, _) in wanted.items():
        check_finite(pair.target.origin, read[place])

    values = {place: Lazy.zeros(tuple(view.shape), view.dtype) for place, view in views.items()}
    values |= {place: _padded(Lazy.constant(tensor), place, views[place]) for place, tensor in read.items()}
    destination = Destination({str(place): view for place, view in views.items()})
    with destination.updating():
        destination.write([Write(str(place), value) for place, value in values.items()], executor)

    filled: dict[str, Factors] = {name: {} for name in plans}
    for name, plan in plans.items():
        for pair in plan.factors:
            a, b, *bias = (views[place].view(values[place].shape) for place in _places_of(pair, slots[name]))
            filled[name].setdefault(pair.module, {})[pair.segment] = LoraFactors(a, b, 1.0, pair.rows, *bias)
    return filled


def _views(into: LoraBuffers | None, slot: int) -> Iterator[tuple[_BufferSlot, torch.Tensor]]:
    if not isinstance(into, Mapping):
        raise ConfigError(f"into= must map module names to their (A, B) buffers, not be a {type(into).__name__}")
    for module, found in into.items():
        for segment, buffers in (found if isinstance(found, Mapping) else {"": found}).items():
            if not (isinstance(buffers, list | tuple) and len(buffers) in (2, 3) and all(map(_is_buffer, buffers))):
                raise ConfigError(
                    f"into[{module!r}] must be (A, B) or (A, B, bias), or a mapping from segments to such. "
                    "Each is an allocated float tensor of 16 bits or more, with the slots on its first axis"
                )
            for part, buffer in zip(_PARTS, buffers, strict=False):
                if type(slot) is not int or not 0 <= slot < len(buffer):
                    raise ConfigError(f"{part} of {module} has no slot {slot!r}: choose from 0 to {len(buffer) - 1}")
                yield _BufferSlot(module, segment, part, slot), buffer.detach()[slot]


def _is_buffer(buffer: object) -> bool:
    if not isinstance(buffer, torch.Tensor):
        return False
    return is_plain(buffer) and is_ordinary_float(buffer.dtype) and buffer.ndim > 1 and not buffer.is_meta


def _places_of(pair: PlannedFactors, slot: int) -> list[_BufferSlot]:
    return [_BufferSlot(pair.module, pair.segment, part, slot) for part in _PARTS[: len(pair.values)]]


def _fitted(
    name: str, pair: PlannedFactors, views: Mapping[_BufferSlot, torch.Tensor], slot: int
) -> Iterator[tuple[_BufferSlot, Lazy]]:
    """The pair's values in their buffers' dtypes, with the scale folded into B and its bias."""
    for place, value, rank_axis in zip(_places_of(pair, slot), pair.values, RANK_AXES, strict=False):
        label = f"{pair.module} {pair.segment}".rstrip()
        if place not in views:
            modules = {other.module for other in views}
            hint = "" if pair.module in modules else did_you_mean(pair.module, modules)
            raise AdapterError(
                f"the adapter {name!r} has a {place.part} for {label}, for which into= has no buffer{hint}. "
                "Allocate one, or merge the adapter with lora="
            )
        view, needed = views[place], list(value.shape)
        room = _without_leading_ones(tuple(view.shape), len(needed))
        if rank_axis is not None and len(room) == len(needed):
            if needed[rank_axis] > room[rank_axis]:
                raise AdapterError(
                    f"the adapter {name!r} has rank {needed[rank_axis]} for {label}, but its buffers hold up to "
                    f"{room[rank_axis]}. Allocate larger ones, or merge the adapter with lora="
                )
            needed[rank_axis] = room[rank_axis]
        if tuple(needed) != room:
            raise AdapterError(
                f"{place} has the shape {list(view.shape)}, but this rank's share of the adapter {name!r} needs "
                f"{needed}. Pass the options with which the buffers were sized"
            )
        yield place, (value if place.part == "A" else scaled(value, pair.scale)).to(view.dtype)


def _without_leading_ones(shape: Shape, axes: int) -> Shape:
    """vLLM's buffers have an axis of size 1 after the slots."""
    extra = max(len(shape) - axes, 0)
    return shape[extra:] if set(shape[:extra]) <= {1} else shape


def _padded(value: Lazy, place: _BufferSlot, view: torch.Tensor) -> Lazy:
    axis = RANK_AXES[_PARTS.index(place.part)]
    return value if axis is None else padded_to_rank(value, axis, view.shape[axis])
