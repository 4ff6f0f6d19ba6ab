"""What several formats need when they look at a stored module."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from weightlib import QuantError
from weightlib.lazy import Lazy, Operand, Result, Step, holds
from weightlib.quant import FLOATS, IN, Along, Component, StoredModule
from weightlib.splits import Even

Parts = Mapping[str, torch.Tensor]


def _group_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("expected a positive number, or -1 for whole rows")
    return size


def _unused(value: object) -> None:
    if value:
        raise ValueError("it changes the arithmetic in a way that is not implemented")


#: A script that divides writes 128.0.
_WHOLE = BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
Size = Annotated[StrictInt, Field(gt=0, le=1 << 24), _WHOLE]
GroupSize = Annotated[StrictInt, Field(le=1 << 24), AfterValidator(_group_size), _WHOLE]
#: A setting that must be absent, empty or false.
Unused = Annotated[Any, AfterValidator(_unused)]


def is_packed(stored: StoredModule, *companions: str) -> bool:
    """Any one sign is enough, so that a module that has lost a tensor is reported rather than read as plain."""
    weight = stored.header()
    narrow = weight is not None and weight.dtype.itemsize == 1 and weight.dtype not in FLOATS
    return narrow or any(map(stored.has, companions))


def unpacks(stored: StoredModule) -> bool:
    """Whether the load wants the module's values, rather than its packed tensors."""
    return bool(stored.options.dequantize or stored.options.quantize)


def is_padded(stored: StoredModule) -> bool:
    return stored.options.pad and any(isinstance(dim, Even) and dim.paddable for dim in stored.dims)


def refuse_padding(stored: StoredModule) -> None:
    """For a module whose rows share scales and have an offset."""
    if is_padded(stored) and not unpacks(stored):
        raise QuantError(
            f"{stored.label()} cannot be padded: its rows share scales, and zero bits do not stand for zero "
            "in its format. Leave pad off, or pass dequantize=True"
        )


def scalars(stored: StoredModule, required: Iterable[str], optional: Iterable[str] = ()) -> list[Component]:
    """Scalars that the weight's values do not depend on, such as the scales of its input."""
    names = dict.fromkeys([*required, *filter(stored.has, optional)])
    return [Component(name, (), (*FLOATS, torch.int8, torch.float8_e4m3fn)) for name in names]


def group_index(name: str, group_size: int) -> Component:
    """Each column's group, under act-order. A kernel would read out of bounds on a bad one, so it is checked."""

    def checked(stored: StoredModule) -> Lazy:
        value, label = stored.require(name), stored.label(name)
        if value.dtype not in (torch.int32, torch.int64) or len(value.shape) != 1 + stored.is_stack:
            raise QuantError(f"{label} is not a vector of integers: export the model again")
        verify = partial(_in_range, label, -(-value.shape[-1] // group_size))
        along = (Along(IN),)
        operands, results = [Operand(value, along)], [Result(value.dtype, along)]
        shape, batch = value.shape[-1:], value.shape[:-1]
        step = Step(f"check {name}", shape, operands, results, verify, batch=batch, any_device=True, only_checks=True)
        return step.outputs()[0]

    return Component(name, (Along(IN),), source=checked)


def _in_range(label: str, groups: int, _: tuple[range, ...], index: torch.Tensor) -> torch.Tensor:
    # On a device the verdict comes later, and by then a bad index would have brought down the whole context.
    safe = index.clamp(0, groups - 1)
    if not holds((safe == index).all()):
        raise QuantError(
            f"{label} names a group outside 0 to {groups - 1}: "
            "check that the group_size belongs to these files, and that they are not damaged"
        )
    return safe


def scale_by_index(
    values: torch.Tensor, index: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
) -> torch.Tensor:
    """`(values - zeros) * scales` in place, where `index` gives each column's group."""
    if zeros is not None:
        values.sub_(zeros.float().index_select(1, index))
    return values.mul_(scales.float().index_select(1, index))
