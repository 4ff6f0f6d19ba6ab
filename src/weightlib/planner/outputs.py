"""The records of a plan: each output, and how the packed ones are laid out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from weightlib.errors import DeclarationError
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.weights.contents import QuantFormat


@dataclass(frozen=True, eq=False)
class PackedModule:
    """What a server needs to know about a quantized module that the tensors do not show."""

    #: This rank's logical [out, in], after the expert axis if there is one.
    shape: Shape
    #: The rows of each segment of a fused weight, in order. Any other weight has the one segment "".
    segments: Mapping[str, int]
    _format: QuantFormat = field(repr=False)
    #: Each component's shape in its geometry, where the output's may differ.
    _cells: Mapping[str, Shape] = field(repr=False)
    #: The parameters that come from all experts' input scales, and so change when those do.
    _over_experts: Mapping[str, float] = field(default_factory=dict, repr=False)

    @property
    def format(self) -> str:
        """Its name, such as "gptq"."""
        return self._format.name

    @property
    def params(self) -> Mapping[str, Any]:
        """The format's settings for this module, such as `bits` and `group_size`."""
        return {**self._format.params, **self._over_experts} if self._over_experts else self._format.params

    def __eq__(self, other: object) -> bool:
        """A format that was restored from its name and parameters counts as the same."""
        facts = attrgetter("format", "params", "shape", "segments", "_cells")
        return isinstance(other, PackedModule) and facts(self) == facts(other)

    def _layout(self) -> "PackedModule":
        """What must stay the same in a reload."""
        return replace(self, _over_experts={}) if self._over_experts else self

    def _dequantize(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Float32 values from the components, each in its geometry's axis order."""
        parts = {name: tensors[name].reshape(shape) for name, shape in self._cells.items()}
        if len(self.shape) == 2:
            return self._decode(parts)
        return torch.stack([self._decode({n: t[e] for n, t in parts.items()}) for e in range(self.shape[0])])

    def _decode(self, parts: dict[str, torch.Tensor]) -> torch.Tensor:
        for component in self._format.components:
            if component.name in parts and not component.geometry:
                scalars = parts[component.name].reshape(-1, 1)
                if len(scalars) > 1:
                    rows = self.segments.values()
                    scalars = torch.cat([value.expand(n, 1) for value, n in zip(scalars, rows, strict=True)])
                parts[component.name] = scalars
        return self._format.decode(parts, self.shape[-2:])


class Output(NamedTuple):
    """One tensor of the result."""

    name: str
    module: str
    #: "weight" for every plain tensor.
    component: str
    shape: Shape
    #: Holds the output's elements in row-major order, though perhaps in another shape.
    source: Lazy
    #: Set if the output is one expert of `source`. Picking it late keeps planning quick.
    expert: int | None = None
    #: Stored order was kept, and that is [in, out].
    transposed: bool = False
    packed: PackedModule | None = None
    #: The name of the weight that it is, or is part of, in the fused layout.
    declared: str = ""
    #: Whether that weight is this very tensor under another name.
    same_when_fused: bool = False
    #: The layer, if the first axis holds its local experts.
    expert_layer: int | None = None
    #: The name of the weight whose callables or hook made it.
    made_by: str = ""
    #: The name and number of rows of each segment, if it holds several one after another. `None` if unknown.
    segments: tuple[tuple[str, int], ...] | None = ()

    @property
    def value(self) -> Lazy:
        return self.source if self.expert is None else self.source.element(self.expert)

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.source.dtype.itemsize

    def fill(self, target: torch.Tensor) -> tuple[Lazy, torch.Tensor]:
        """The write that puts it in a tensor of its shape."""
        value = self.value
        return value, target if value.shape == self.shape else target.view(value.shape)

    def without_source(self) -> "Output":
        """Its description alone, which keeps no source alive."""
        return self._replace(source=Lazy(self.shape, self.dtype, ()), expert=None)


def declared_twice(name: str) -> DeclarationError:
    return DeclarationError(f"two weights are declared with the output name {name}: rename one")


def packed_modules(outputs: Iterable[Output]) -> dict[str, PackedModule]:
    return {output.module: output.packed for output in outputs if output.packed is not None}
