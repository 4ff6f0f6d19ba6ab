"""What a stored module holds: plain values, or the components of a quantization format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from weightlib.lazy.geometry import IN, OUT, Geometry, elementwise, following
from weightlib.lazy.steps import Box, Operand, Result, Step
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.weights.stored import StoredModule

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_ordinary_float(dtype: torch.dtype) -> bool:
    return dtype in FLOATS


def can_cast(dtype: torch.dtype, to: torch.dtype) -> bool:
    """Any other cast would change what the values mean."""
    return dtype == to or (dtype in FLOATS and to in FLOATS)


@dataclass(frozen=True)
class Component:
    """One tensor of a quantized module. Its geometry decides how it is sharded, and how segments fuse:

    joined if it follows `OUT`, one value per segment if it is a scalar, and otherwise required to be equal.
    """

    name: str
    #: `()` is a scalar.
    geometry: Geometry
    #: The dtypes that it may be stored in.
    dtypes: Sequence[torch.dtype] = FLOATS
    _: KW_ONLY
    #: Stored flattened, as [n] or [n, 1].
    flat: bool = False
    #: Makes it from the [out, in] shape alone. It is rewritten for each share, and the stored one is checked.
    derive: Callable[[Shape], torch.Tensor] | None = field(default=None, compare=False)
    #: Supplies it in place of the stored tensor. With `derive`, returns `None` to say that it has been checked.
    source: Callable[[StoredModule], Lazy | None] | None = field(default=None, compare=False)
    #: From the stored tensor and the logical shape, makes a check of its data. It replaces that of `derive`.
    check: Callable[[StoredModule, Lazy, Shape], Lazy] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class QuantFormat:
    """How one module is quantized: geometry, and a dequantizer."""

    name: str
    #: What a kernel needs to know, as JSON values.
    params: Mapping[str, Any]
    #: The packed weight comes first.
    components: Sequence[Component]
    #: Gives float32 values of the given [out, in] shape from matching tiles of the components.
    #: Scalars arrive as [1, 1] or [out, 1], and derived components do not arrive.
    decode: Callable[[Mapping[str, torch.Tensor], Shape], torch.Tensor] = field(compare=False)
    _: KW_ONLY
    #: What splits of [out, in] must be multiples of, beyond what the components need.
    multiple: tuple[int, int] = (1, 1)
    #: The components keep the float weight's axis order, so they are [in, out] where the family's weights are.
    keeps_axis_order: bool = False
    #: A load may call `decode` with tensors on its device. Otherwise it passes CPU tensors.
    any_device: bool = field(default=False, compare=False)
    #: The module's [out, in], for a format whose packed weight does not show it.
    #: With the experts' axis before them, it marks a stack that no family declares.
    shape: Shape | None = field(default=None, compare=False)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Plain(NamedTuple):
    """Ordinary values, as [out, in] for a linear, with a leading axis for experts."""

    values: Lazy
    #: What to round to when no dtype is asked for. Steps compute in float32, so that rounding happens once.
    dtype: torch.dtype
    #: Values to compute only for the errors that they raise. They have the expert axis, if there is one.
    checks: tuple[Lazy, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.values.shape


class Packed(NamedTuple):
    """A quantized matrix, or a stack of experts' matrices."""

    format: QuantFormat
    #: The logical shape.
    shape: Shape
    #: By component, in the shape of its geometry, after the expert axis. Derived components are absent.
    tensors: Mapping[str, Lazy]
    checks: tuple[Lazy, ...] = ()
    #: The shapes on disk, after the expert axis, of components that are stored in another than their geometry's.
    stored_shapes: Mapping[str, Shape] = {}

    def dequantized(self, fallback: torch.dtype) -> Plain:
        """The float values. They round to the dtype of the scales if that is 16 bits wide, else to `fallback`."""
        components = [component for component in self.format.components if component.name in self.tensors]
        decode = partial(_decode, self.format, {component.name: not component.geometry for component in components})
        step = Step(
            f"dequantize {self.format.name}",
            self.shape[-2:],
            [Operand(self.tensors[component.name], component.geometry) for component in components],
            [Result(torch.float32, elementwise(2))],
            decode,
            # A weight that is stored flat can only be decoded whole.
            reduces=() if following(components[0].geometry) else (OUT, IN),
            batch=self.shape[:-2],
            any_device=self.format.any_device,
        )
        halves = (t.dtype for t in self.tensors.values() if t.dtype in (torch.float16, torch.bfloat16))
        return Plain(step.outputs()[0], next(halves, fallback), self.checks)


def _decode(found: QuantFormat, is_scalar: Mapping[str, bool], box: Box, *tiles: torch.Tensor) -> torch.Tensor:
    parts = {name: tile.view(1, 1) if is_scalar[name] else tile for name, tile in zip(is_scalar, tiles, strict=True)}
    return found.decode(parts, tuple(map(len, box)))
