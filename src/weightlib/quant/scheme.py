"""The layouts of compressed-tensors, which are both read from disk and written by `quantize`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal, Self

import torch
from pydantic import BeforeValidator, StrictBool, model_validator

from weightlib.lazy import Shape
from weightlib.quant import FLOATS, IN, OUT, Along, Component, Grid, QuantFormat, Settings, unpack
from weightlib.quant.codes import EXPONENTS, FP8, in_words, widen, widen_fp4, widen_scales
from weightlib.quant.common import GroupSize, Parts, Size, group_index, scale_by_index

_Block = Annotated[tuple[Size, Size], BeforeValidator(lambda v: [*map(int, v.split("x"))] if isinstance(v, str) else v)]


class Scheme(Settings):
    """The `weights` of a config group, with compressed-tensors' defaults."""

    num_bits: Literal[2, 3, 4, 5, 6, 7, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: StrictBool = True
    strategy: Literal["tensor", "channel", "group", "block", "tensor_group"] | None = None
    group_size: GroupSize | None = None
    block_structure: _Block | None = None
    actorder: Literal["group", "dynamic", "weight", "static"] | StrictBool | None = None
    dynamic: Literal[False] | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.kind in ("group", "tensor_group") and (self.group_size or 0) < 1:
            raise ValueError(f"the strategy {self.kind} needs a positive group_size")
        if self.kind == "block" and not self.block_structure:
            raise ValueError("the strategy block needs a block_structure")
        if self.type == "float" and (self.num_bits not in (4, 8) or not self.symmetric):
            raise ValueError("floats must be symmetric, and of 4 or 8 bits")
        if self.is_fp4 and self.kind not in ("group", "tensor_group"):
            raise ValueError("4-bit floats need the strategy group or tensor_group")
        return self

    @property
    def kind(self) -> str:
        """The strategy, stated or implied."""
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def is_fp4(self) -> bool:
        return self.type == "float" and self.num_bits == 4

    @property
    def grid(self) -> Grid:
        if self.kind == "block" and self.block_structure:
            return Grid(*self.block_structure)
        return {"tensor": Grid(), "channel": Grid(1)}.get(self.kind, Grid(1, self.group_size))

    def layout(
        self,
        *,
        in_int32: bool,
        zero_point: torch.dtype | None = None,
        scattered: bool = False,
        activations: object = None,
        extras: Sequence[Component] = (),
    ) -> QuantFormat:
        """The format, with integers packed if `in_int32`, and with a `weight_g_idx` if `scattered`."""
        bits, grid, is_fp4 = self.num_bits, self.grid, self.is_fp4
        name, weight = self._weight(in_int32)
        cells = (Along(OUT), Along(IN, grid.columns or 1, cut=False)) if scattered else grid.geometry
        components = [weight, Component("weight_scale", cells, self._scale_dtypes)]
        if zero_point == torch.int32 and in_int32 and grid.rows == 1:
            components.append(Component("weight_zero_point", (in_words(OUT, bits), cells[IN]), [torch.int32]))
        elif zero_point is not None:
            components.append(Component("weight_zero_point", cells, (torch.int8, *FP8)))
        if scattered:
            components.append(group_index("weight_g_idx", grid.columns or 1))
        if self.kind == "tensor_group":
            components.append(Component("weight_global_scale", ()))
        if in_int32:
            components.append(Component("weight_shape", (2,), (torch.int64, torch.int32), derive=_sizes))

        def signed(words: torch.Tensor, count: int) -> torch.Tensor:
            return unpack(words, bits, count).sub_(1 << bits - 1).view(torch.int8).float()

        def decode(parts: Parts, shape: Shape) -> torch.Tensor:
            codes, zeros = parts[weight.name], parts.get("weight_zero_point")
            values = signed(codes, shape[IN]) if in_int32 else widen_fp4(codes, shape[IN]) if is_fp4 else widen(codes)
            if zeros is not None:
                zeros = signed(zeros.T, shape[OUT]).T if zeros.dtype == torch.int32 else widen(zeros)
            scales = widen_scales(parts["weight_scale"])
            if "weight_global_scale" in parts:
                scales /= parts["weight_global_scale"]
            if scattered:
                return scale_by_index(values, parts["weight_g_idx"], scales, zeros)
            return grid.scale(values, scales, zeros)

        params = {
            "format": name,
            "bits": bits,
            "type": self.type,
            "symmetric": zero_point is None,
            "strategy": self.kind,
            "group_size": grid.columns if grid.rows == 1 else None,
            "block_structure": list(grid) if self.kind == "block" else None,
            "actorder": "group" if scattered else None,
            "input_activations": activations,
        }
        components += extras
        return QuantFormat(
            "compressed-tensors", params, components, decode, keeps_axis_order=weight.name == "weight", any_device=True
        )

    @property
    def _scale_dtypes(self) -> tuple[torch.dtype, ...]:
        if self.type == "int":
            return FLOATS
        # Bytes in place of NVFP4's scales would be the bits of FP8 values, not exponents.
        return (*FLOATS, *FP8, *(() if self.kind == "tensor_group" else EXPONENTS))

    def _weight(self, in_int32: bool) -> tuple[str, Component]:
        if in_int32:
            geometry = (Along(OUT), in_words(IN, self.num_bits))
            return "pack-quantized", Component("weight_packed", geometry, [torch.int32])
        if self.is_fp4:
            name = "nvfp4-pack-quantized" if self.kind == "tensor_group" else "mxfp4-pack-quantized"
            return name, Component("weight_packed", (Along(OUT), Along(IN, 2)), [torch.uint8])
        dtypes = [torch.int8] if self.type == "int" else FP8
        return f"{self.type}-quantized", Component("weight", (Along(OUT), Along(IN)), dtypes)


@lru_cache(maxsize=64)
def _sizes(shape: Shape) -> torch.Tensor:
    return torch.tensor(shape, dtype=torch.int64, device="cpu")
