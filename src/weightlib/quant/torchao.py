"""torchao's tensor subclasses, as it flattens them for safetensors: `_weight_qdata`, `_weight_scale` and so on.

Their dtypes and shapes show the layout, so a state dict or a stream reads as a file does.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from weightlib import QuantError
from weightlib.lazy import Shape
from weightlib.quant import FLOATS, IN, OUT, Along, Component, Grid, QuantFormat, QuantWeight, StoredModule, unpack
from weightlib.quant.codes import FP8
from weightlib.quant.common import Parts, refuse_padding, scalars
from weightlib.quant.scaled import matrix, scaled_format

_DATA, _SCALE, _ZERO = "_weight_qdata", "_weight_scale", "_weight_zero_point"
_INPUTS = ("_weight_act_quant_scale", "_weight_act_quant_zero_point")
_BLOCK = 128
_REMEDY = "Quantize the model again to float8, int8, intx or int4 in the plain packing format"


class TorchAo(QuantWeight):
    methods = ("torchao",)
    packed_names = (_DATA,)

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if not any(map(stored.has, (_DATA, _SCALE, _ZERO))):
            return None
        if stored.has("_weight_act_pre_scale"):
            raise QuantError(f"{stored.label()} scales its input first, as AWQ and SmoothQuant do. {_REMEDY}")
        data = stored.require(_DATA)
        if data.dtype.itemsize > 1:
            raise QuantError(f"{stored.label(_DATA)} is {data.dtype}, in tiles for one device's kernel. {_REMEDY}")
        scale, zero = stored.require(_SCALE), stored.header(_ZERO)
        if scale.dtype not in FLOATS:
            raise QuantError(
                f"{stored.label(_SCALE)} is {scale.dtype}, as MX and NVFP4 scales are, which may be swizzled. {_REMEDY}"
            )
        if data.dtype not in FP8 and zero is None and not _is_per_row(data.shape, scale.shape):
            stored.require(_ZERO)  # Groups always have one, and only its dtype tells int4 from int8.
        if zero is not None and prod(stored.require(_ZERO).shape) != prod(scale.shape):
            raise QuantError(f"{stored.label(_ZERO)} and {stored.label(_SCALE)} differ in size: export the model again")
        is_int4 = data.dtype not in FP8 and zero is not None and zero.dtype.is_floating_point
        cells = (*scale.shape[stored.is_stack :], 1, 1)[:2]
        rows, columns = (1, 1, *data.shape)[-2:]
        if is_int4:
            grid = Grid(1, _cell(stored, 2 * columns, cells[0]))
        else:
            grid = _grid(stored, (rows, columns), cells)
            grid = Grid(*grid[::-1]) if stored.info.transposed else grid
        if zero is not None and grid.rows != 1:
            refuse_padding(stored)
        params = {
            "dtype": "int4" if is_int4 else str(data.dtype).removeprefix("torch.") if data.dtype in FP8 else "int8",
            "block_size": list(grid),
            "zero_point": zero is not None,
        }
        return _format(params, scalars(stored, [], _INPUTS))

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        return _format(params, [])


def _is_per_row(data: Shape, scale: Shape) -> bool:
    return scale[-1:] in ((), (1,)) or scale == data[:-1]


def _grid(stored: StoredModule, shape: Shape, cells: Shape) -> Grid:
    """torchao's own rule: the scales divide the matrix evenly."""
    if cells == (1, 1):
        return Grid()
    block = [_cell(stored, size, count) for size, count in zip(shape, cells, strict=True)]
    if block == [_BLOCK, _BLOCK]:
        return Grid(*block)
    if 1 not in block:
        raise QuantError(
            f"{stored.label(_SCALE)} implies blocks of {block} in {stored.label(_DATA)}, "
            "which torchao does not make: export the model again"
        )
    return Grid(*(size if count > 1 else None for size, count in zip(block, cells, strict=True)))


def _cell(stored: StoredModule, size: int, count: int) -> int:
    if not count or not size or size % count:
        raise QuantError(
            f"{stored.label(_SCALE)} has {count} scales for {size} values of {stored.label(_DATA)}, "
            "which do not divide: export the model again"
        )
    return size // count


def _format(params: Mapping[str, Any], inputs: list[Component]) -> QuantFormat:
    grid = Grid(*params["block_size"])
    if params["dtype"] == "int4":
        return _int4_format(params, grid, inputs)
    weight = matrix([torch.int8] if params["dtype"] == "int8" else FP8, _DATA)
    zero = _ZERO if params["zero_point"] else None
    return scaled_format(
        "torchao", params, grid, weight, Component(_SCALE, grid.geometry), zero_point=zero, inputs=inputs
    )


def _int4_format(params: Mapping[str, Any], grid: Grid, inputs: list[Component]) -> QuantFormat:
    """Two signed values to a byte, the low half first. The zero point is a float, which is added."""

    def decode(parts: Parts, shape: Shape) -> torch.Tensor:
        values = unpack(parts[_DATA], 4, shape[IN]).bitwise_xor_(8).float().sub_(8)
        grid.scale(values, parts[_SCALE].T)
        values.unflatten(1, (len(parts[_ZERO]), -1)).add_(parts[_ZERO].T[..., None])
        return values

    groups = (grid.geometry[IN], Along(OUT))
    weight = Component(_DATA, (Along(OUT), Along(IN, 2)), [torch.int8, torch.uint8])
    components = [weight, Component(_SCALE, groups), Component(_ZERO, groups), *inputs]
    return QuantFormat("torchao", params, components, decode, any_device=True)
