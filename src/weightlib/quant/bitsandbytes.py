"""bitsandbytes NF4 and FP4: a flattened matrix in blocks, described by JSON in a tensor.

Double quantization packs the blocks' scales across rows. So a module that is neither cut nor fused is kept as it is,
and any other gets its scales as the exact float32 values, in a state that bitsandbytes reads just the same.
"""

import json
from collections.abc import Mapping
from functools import partial
from math import gcd, prod
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from weightlib.checkpoint import parse_json
from weightlib.errors import QuantError
from weightlib.lazy.steps import Box, Operand, Result, Step, reshape
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.options import mesh_of
from weightlib.quant import IN, OUT, Along, Component, Grid, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.codes import look_up, pairs
from weightlib.quant.common import Parts, Size, Unused, is_packed
from weightlib.weights.contents import ShapedFormat
from weightlib.weights.stored import UnevenExperts

_STATE = "weight.quant_state.bitsandbytes__"
_ABSMAX, _MAP = "weight.absmax", "weight.quant_map"
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
_LONGEST_STATE = 1 << 16


class BnbSettings(Settings):
    load_in_8bit: Unused = None
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "fp4"
    bnb_4bit_quant_storage: Literal["uint8"] | None = None


class State(Settings):
    """The JSON beside each weight."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: Size
    dtype: Literal["float16", "bfloat16", "float32"]
    shape: tuple[Size, Size]
    nested_blocksize: Size | None = None
    nested_offset: Annotated[float, Field(allow_inf_nan=False)] | None = None

    @property
    def params(self) -> dict[str, Any]:
        return {"bits": 4, **self.model_dump(exclude={"dtype", "shape"}, exclude_none=True)}

    def tensors(self) -> dict[str, tuple[Shape, torch.dtype]]:
        """What is stored."""
        blocks = -(-prod(self.shape) // self.blocksize)
        found = {
            "weight": (((prod(self.shape) + 1) // 2, 1), torch.uint8),
            _ABSMAX: ((blocks,), torch.uint8 if self.nested_blocksize else torch.float32),
            _MAP: ((16,), torch.float32),
        }
        if self.nested_blocksize:
            found[_NESTED[0]] = ((-(-blocks // self.nested_blocksize),), torch.float32)
            found[_NESTED[1]] = ((256,), torch.float32)
        return found

    def scales(self, blocks: torch.Tensor, absmax: torch.Tensor, *nested: torch.Tensor) -> torch.Tensor:
        """The scales of the blocks with these numbers, from their stored `absmax`."""
        if not self.nested_blocksize:
            return absmax
        outer, table = nested
        factors = outer.index_select(0, blocks // self.nested_blocksize)
        return table.index_select(0, absmax.int()).mul_(factors).add_(self.nested_offset or 0.0)

    def decode(self, parts: Parts, shape: Shape) -> torch.Tensor:
        values = look_up(pairs(parts[_MAP], high_first=True), parts["weight"])[None, : prod(shape)]
        scales = parts[_ABSMAX].reshape(-1)
        if self.nested_blocksize:
            blocks = torch.arange(len(scales), device=scales.device)
            scales = self.scales(blocks, scales, *(parts[name] for name in _NESTED))
        return Grid(1, self.blocksize).scale(values, scales[None]).view(shape)

    def rewritten(self, shape: Shape) -> torch.Tensor:
        state = {"quant_type": self.quant_type, "blocksize": self.blocksize, "dtype": self.dtype, "shape": shape}
        return torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)


class BitsAndBytes(QuantWeight):
    methods = ("bitsandbytes",)
    schema = BnbSettings

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if not is_packed(stored, _ABSMAX):
            return None
        if stored.experts is not None and len(stored.experts) > 1:
            raise UnevenExperts  # Each has a state of its own.
        name = next(filter(stored.has, (f"{_STATE}nf4", f"{_STATE}fp4")), _STATE + self.settings.bnb_4bit_quant_type)
        state = _read_state(stored, name)
        options = stored.options
        is_cut = any(part.size > 1 for kind, part in mesh_of(options).parts.items() if kind.endswith("tp"))
        unpacks = bool(options.dequantize or options.quantize)
        if is_cut or unpacks or options.layout == "fused":
            return _by_rows(stored, state, name, unpacks)
        components = [Component(key, shape, [dtype]) for key, (shape, dtype) in state.tensors().items()]
        components.append(Component(name, stored.require(name).shape[-1:], [torch.uint8]))
        return ShapedFormat("bitsandbytes", state.params, components, state.decode, shape=state.shape, any_device=True)

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        # Only the names matter here, and `decode` is told the shape.
        state = State.parse({**params, "dtype": "float32", "shape": (1, 1)}, name)
        return QuantFormat(
            name, params, [Component(key, (1,)) for key in state.tensors()], state.decode, any_device=True
        )


def _read_state(stored: StoredModule, name: str) -> State:
    label, value = stored.label(name), stored.require(name)
    if value.dtype != torch.uint8 or value.nbytes > _LONGEST_STATE:
        raise QuantError(f"{label} is not a short JSON text: export the model again")
    state = State.parse(parse_json(stored.read_now(name), label, QuantError), label)
    if bool(state.nested_blocksize) != (state.nested_offset is not None):
        raise QuantError(f"{label} has only one of nested_blocksize and nested_offset: export the model again")
    batch = (1,) * stored.is_stack
    for component, (shape, dtype) in state.tensors().items():
        found = stored.require(component)
        if (found.shape, found.dtype) != (batch + shape, dtype):
            raise QuantError(
                f"{stored.label(component)} is {found.dtype} {list(found.shape[len(batch) :])}, but {label} "
                f"implies {dtype} {list(shape)}: export the model again, with bnb_4bit_quant_storage=uint8"
            )
    return state


def _by_rows(stored: StoredModule, state: State, name: str, unpacks: bool) -> QuantFormat:
    # Where blocks run on into the next row, each stretch of this many columns still lies in one block.
    width = gcd(state.shape[IN], state.blocksize)
    if width % 2 or (width != state.blocksize and not unpacks):
        raise QuantError(
            f"{stored.label()} cannot be cut or fused: its blocks of {state.blocksize} span rows of {state.shape[IN]}. "
            f"Load it whole with layout='checkpoint'{'' if width % 2 else ', or pass dequantize=True'}"
        )
    flat = state.model_copy(update={"blocksize": width, "nested_blocksize": None, "nested_offset": None})
    components = [
        Component("weight", (Along(OUT), Along(IN, 2)), [torch.uint8], flat=True),
        Component(_ABSMAX, Grid(1, width).geometry, flat=True, source=lambda stored: _row_scales(stored, state, width)),
        Component(_MAP, (16,)),
        Component(name, (), derive=state.rewritten, source=lambda _: None),
    ]
    return ShapedFormat("bitsandbytes", flat.params, components, flat.decode, shape=state.shape, any_device=True)


def _row_scales(stored: StoredModule, state: State, width: int) -> Lazy:
    """Float32 scales as [out, in / width]."""
    absmax, (rows, columns) = stored.require(_ABSMAX), state.shape
    batch, geometry, aligned = absmax.shape[:-1], Grid(1, width).geometry, width == state.blocksize
    if aligned:
        absmax = reshape(absmax, (*batch, rows, columns // width))
        if not state.nested_blocksize:
            return absmax

    expand = partial(_expand_scales, state, width)
    operands = [Operand(absmax, geometry if aligned else ())]
    operands += [Operand(stored.require(name)) for name in _NESTED if state.nested_blocksize]
    return Step(
        "expand absmax", state.shape, operands, [Result(torch.float32, geometry)], expand, batch=batch, any_device=True
    ).outputs()[0]


def _expand_scales(state: State, width: int, box: Box, codes: torch.Tensor, *nested: torch.Tensor) -> torch.Tensor:
    columns = state.shape[IN]
    down = torch.arange(box[OUT].start * columns, box[OUT].stop * columns, columns, device=codes.device)
    across = torch.arange(box[IN].start, box[IN].stop, width, device=codes.device)
    blocks = (down[:, None] + across).view(-1) // state.blocksize
    absmax = codes.view(-1) if width == state.blocksize else codes[blocks]
    return state.scales(blocks, absmax, *nested).view(len(down), -1)
