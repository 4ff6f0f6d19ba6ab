"""The layout that most formats share: a matrix of narrow numbers, and a grid of scales to multiply it by."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from weightlib.lazy import Shape
from weightlib.quant import FLOATS, IN, OUT, Along, Component, Grid, QuantFormat, StoredModule
from weightlib.quant.codes import EXPONENTS, widen, widen_fp4, widen_scales
from weightlib.quant.common import Parts

#: The dtypes in which a byte holds two E2M1 values.
FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
ANY_SCALE = (*FLOATS, *EXPONENTS)
MX_GRID = Grid(1, 32)
#: Each of these holds a factor to multiply by. The last two are DeepSeek's and Mistral's own names.
_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight")


def matrix(dtypes: Sequence[torch.dtype], name: str = "weight") -> Component:
    return Component(name, (Along(OUT), Along(IN)), dtypes)


def fp4_matrix(dtypes: Sequence[torch.dtype] = (torch.uint8,)) -> Component:
    return Component("weight", (Along(OUT), Along(IN, 2)), dtypes)


def scale_name(stored: StoredModule, usual: str = "weight_scale") -> str:
    """What a packed module calls its scales."""
    return next(filter(stored.has, (usual, *_SCALE_NAMES)), usual)


def scaled_format(
    name: str,
    params: Mapping[str, Any],
    grid: Grid,
    weight: Component,
    scale: Component,
    *,
    global_scale: str | None = None,
    zero_point: str | None = None,
    inputs: Sequence[Component] = (),
    keeps_axis_order: bool = True,
) -> QuantFormat:
    """`(weight - zero_point) * (scale * global_scale)`. `inputs` are components that the values do not depend on."""
    is_fp4 = weight.geometry[IN] != Along(IN)

    def decode(parts: Parts, shape: Shape) -> torch.Tensor:
        values = widen_fp4(parts[weight.name], shape[IN]) if is_fp4 else widen(parts[weight.name])
        scales = widen_scales(parts[scale.name]).flatten(1)
        if global_scale:
            scales.mul_(parts[global_scale])
        return grid.scale(values, scales, parts[zero_point] if zero_point else None)

    components = [weight, scale]
    if global_scale:
        components.append(Component(global_scale, ()))
    if zero_point:
        components.append(Component(zero_point, scale.geometry, (torch.int8, torch.int32)))
    components += inputs
    return QuantFormat(name, params, components, decode, keeps_axis_order=keeps_axis_order, any_device=True)
