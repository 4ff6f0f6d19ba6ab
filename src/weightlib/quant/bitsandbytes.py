"""bitsandbytes: int8 rows, or NF4 and FP4 as a flattened matrix in blocks, described by JSON in a tensor.

Double quantization packs the blocks' scales across rows. To be sharded or fused, a module gets its scales as the exact
float32 values, in a state that bitsandbytes reads just the same.
"""

import json
from collections.abc import Mapping
from functools import partial
from math import gcd, prod
from typing import Annotated, Any, Literal

import torch
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from weightlib import QuantError
from weightlib.lazy import Lazy, Operand, Result, Shape, Step, check, reshape
from weightlib.quant import IN, OUT, Along, Component, Grid, QuantFormat, QuantWeight, Settings, StoredModule
from weightlib.quant.codes import look_up, pairs
from weightlib.quant.common import Parts, Size, is_packed, is_padded, unpacks
from weightlib.quant.scaled import matrix
from weightlib.splits import Dim, Experts, Vocab

_STATE = "weight.quant_state.bitsandbytes__"
_ABSMAX, _MAP = "weight.absmax", "weight.quant_map"
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
_LONGEST_STATE = 1 << 16
_JSON_OBJECT = TypeAdapter(dict[str, Any], config=ConfigDict(defer_build=True))


class BnbSettings(Settings):
    #: Only names the state of a module that has lost it.
    bnb_4bit_quant_type: Any = "fp4"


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
        if not is_packed(stored, _ABSMAX, "SCB"):
            return None
        weight = stored.header()
        if stored.has("SCB") or (weight and weight.dtype == torch.int8 and not stored.has(_ABSMAX)):
            return _int8_format(has_order=stored.has("weight_format"))
        stored.by_name(str)  # Each expert has a state of its own, so they are read one by one.
        name = next(
            filter(stored.has, (f"{_STATE}nf4", f"{_STATE}fp4")), f"{_STATE}{self.settings.bnb_4bit_quant_type}"
        )
        state = _read_state(stored, name)
        if _goes_by_rows(stored, state, is_joined=len(self.declaration.weights) > 1):
            return _by_rows(stored, state, name)
        components = [Component(key, shape, [dtype]) for key, (shape, dtype) in state.tensors().items()]
        components.append(Component(name, stored.require(name).shape[-1:], [torch.uint8]))
        return QuantFormat("bitsandbytes", state.params, components, state.decode, shape=state.shape, any_device=True)

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        if params["bits"] == 8:
            return _int8_format(has_order=False)
        # Only the names matter here, and `decode` is told the shape.
        state = State.parse({**params, "dtype": "float32", "shape": (1, 1)}, name)
        return QuantFormat(
            name, params, [Component(key, (1,)) for key in state.tensors()], state.decode, any_device=True
        )


def _int8_format(has_order: bool) -> QuantFormat:
    """LLM.int8: `SCB` is each row's largest magnitude."""
    components = [matrix([torch.int8]), Component("SCB", (Along(OUT),))]
    if has_order:
        components.append(Component("weight_format", (), [torch.uint8], derive=_row_major, check=_order_check))
    return QuantFormat("bitsandbytes", {"bits": 8, "quant_type": "int8"}, components, _decode_int8, any_device=True)


def _decode_int8(parts: Parts, _: Shape) -> torch.Tensor:
    return parts["weight"].float().mul_(parts["SCB"][:, None]).mul_(1 / 127)


def _row_major(_: Shape) -> torch.Tensor:
    return torch.zeros((), dtype=torch.uint8, device="cpu")


def _order_check(stored: StoredModule, order: Lazy, shape: Shape) -> Lazy:
    return check("check weight_format", [order], partial(_require_row_major, stored.label("weight_format")), shape[:-2])


def _require_row_major(label: str, order: torch.Tensor) -> None:
    if order.any():
        raise QuantError(f"{label} says that the weight is in tiles for one GPU's kernel: quantize the model again")


def _read_state(stored: StoredModule, name: str) -> State:
    label, value = stored.label(name), stored.require(name)
    if value.dtype != torch.uint8 or value.nbytes > _LONGEST_STATE:
        raise QuantError(f"{label} is not a short JSON text: export the model again")
    try:
        state = State.parse(_JSON_OBJECT.validate_json(stored.read_now(name)), label)
    except ValidationError:
        raise QuantError(f"{label} is not valid JSON, or holds no object: export the model again") from None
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


def _goes_by_rows(stored: StoredModule, state: State, is_joined: bool) -> bool:
    """Otherwise it stays as it is stored, which only suits a module that is kept whole or decoded whole."""
    if unpacks(stored):
        return state.shape[IN] % 2 == 0
    mesh, fuses = stored.mesh, stored.options.layout == "fused"
    if not fuses and all(part.size == 1 for kind, part in mesh.parts.items() if kind.endswith("tp")):
        return False
    if fuses and (is_joined or stored.is_stack or not all(isinstance(axis, Dim) for axis in stored.axes or ())):
        return True
    own = [dim for dim in stored.dims if not isinstance(dim, Experts)]
    if is_padded(stored) or any(mesh.part(dim).size > 1 or (fuses and isinstance(dim, Vocab)) for dim in own):
        return True
    # So that a kernel finds one layout in all declared modules that allow it.
    return bool(own) and state.shape[IN] % state.blocksize == 0


def _by_rows(stored: StoredModule, state: State, name: str) -> QuantFormat:
    # Where blocks run on into the next row, each stretch of this many columns still lies in one block.
    width = gcd(state.shape[IN], state.blocksize)
    if width % 2 or (width != state.blocksize and not unpacks(stored)):
        raise QuantError(
            f"{stored.label()} cannot be cut or fused: its blocks of {state.blocksize} span rows of {state.shape[IN]}. "
            "Load it whole with layout='checkpoint', or pass dequantize=True"
        )
    flat = state.model_copy(update={"blocksize": width, "nested_blocksize": None, "nested_offset": None})
    components = [
        Component("weight", (Along(OUT), Along(IN, 2)), [torch.uint8], flat=True),
        Component(_ABSMAX, Grid(1, width).geometry, flat=True, source=lambda stored: _row_scales(stored, state, width)),
        Component(_MAP, (16,)),
        Component(name, (), derive=state.rewritten, source=lambda _: None),
    ]
    return QuantFormat("bitsandbytes", flat.params, components, flat.decode, shape=state.shape, any_device=True)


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


def _expand_scales(
    state: State, width: int, box: tuple[range, ...], codes: torch.Tensor, *nested: torch.Tensor
) -> torch.Tensor:
    columns = state.shape[IN]
    down = torch.arange(box[OUT].start * columns, box[OUT].stop * columns, columns, device=codes.device)
    across = torch.arange(box[IN].start, box[IN].stop, width, device=codes.device)
    blocks = (down[:, None] + across).view(-1) // state.blocksize
    absmax = codes.view(-1) if width == state.blocksize else codes[blocks]
    return state.scales(blocks, absmax, *nested).view(len(down), -1)
