"""The static input scales of all experts. Kernels reduce over them, and an EP rank's tensors hold only its own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from weightlib.checkpoint import StoredTensor
from weightlib.options import LoadConfig
from weightlib.planner.binding import Bound
from weightlib.planner.outputs import Output, PackedModule
from weightlib.runtime.scalars import read_scalars
from weightlib.weights.contents import Packed
from weightlib.weights.names import any_of, module_of

_MAXIMUM = ("input_scale_max",)
#: The parameters that each component gives. A global scale divides, so its minimum is the widest range.
_PARAMS = {
    "input_scale": _MAXIMUM,
    "activation_scale": _MAXIMUM,
    "qscale_act": _MAXIMUM,
    "_weight_act_quant_scale": _MAXIMUM,
    "input_scale_2": ("input_scale_2_max",),
    "input_global_scale": ("input_global_scale_max", "input_global_scale_min"),
}
OVER_EXPERTS = frozenset(param for params in _PARAMS.values() for param in params)


class ScaleGroup(NamedTuple):
    """Modules of the result, and for each of their parameters the stored tensors that it is reduced over."""

    modules: list[str]
    stored: dict[str, list[str]]


@dataclass(frozen=True)
class InputScales:
    groups: tuple[ScaleGroup, ...] = ()
    #: By stored name. `None` where a reload has left a tensor's values unknown.
    values: dict[str, list[float] | None] = field(default_factory=dict)

    @classmethod
    def of(cls, weights: Iterable[Bound], options: LoadConfig) -> Self:
        """Which scales there are, with none read yet."""
        if options.ep_size == 1:
            return cls()
        is_ignored, groups = any_of(options.ignore), []
        for weight in (weight for weight in weights if weight.first.stored.is_stack):
            is_fused = options.layout == "fused"
            for parts in [weight.modules] if is_fused else weight.parts:
                stored: dict[str, list[str]] = {}
                for part in parts:
                    for component in _PARAMS.keys() & part.content.tensors if isinstance(part.content, Packed) else ():
                        names = [name for name in part.stored.own_names(component) if not is_ignored(name)]
                        for param in _PARAMS[component] if names else ():
                            stored.setdefault(param, []).extend(names)
                if stored:
                    modules = [weight.name] if is_fused else [n for part in parts for n in part.stored.own_names()]
                    groups.append(ScaleGroup(list(map(module_of, modules)), stored))
        return cls(tuple(groups))

    def read(self, tensors: Mapping[str, StoredTensor]) -> dict[str, list[float] | None]:
        """The values of those of `tensors` that are such scales."""
        names = self.group_of.keys() & tensors.keys()
        return dict(read_scalars(tensors[name] for name in names)) if names else {}

    def restated(self, outputs: Mapping[str, Output], changed: Iterable[str]) -> dict[str, Output]:
        """The outputs whose parameters depend on the `changed` stored tensors, as `values` now has them."""
        reduced: dict[str, dict[str, float]] = {}
        for number in {self.group_of[name] for name in changed}:
            reduced |= dict.fromkeys(self.groups[number].modules, self._reduced(self.groups[number]))
        packed: dict[str, PackedModule] = {}
        found = {}
        for name, output in outputs.items() if reduced else ():
            if output.packed is not None and output.module in reduced:
                if output.module not in packed:
                    packed[output.module] = replace(output.packed, _over_experts=reduced[output.module])
                found[name] = output._replace(packed=packed[output.module])
        return found

    def copy(self) -> Self:
        return replace(self, values=dict(self.values))

    @cached_property
    def group_of(self) -> dict[str, int]:
        """For each stored scale, the number of its group."""
        return {name: n for n, group in enumerate(self.groups) for names in group.stored.values() for name in names}

    def _reduced(self, group: ScaleGroup) -> dict[str, float]:
        params = {}
        for param, names in sorted(group.stored.items()):
            scales = [self.values.get(name) for name in names]
            if None not in scales:
                reduce = min if param.endswith("_min") else max
                params[param] = reduce(value for values in scales for value in values or ())
        return params
