"""Finds a format's components in a stored module, and checks them against their geometry."""

from functools import partial
from math import prod

import torch

from weightlib.errors import CheckpointError, Problems, QuantError
from weightlib.lazy.geometry import Along, cell_shape, following
from weightlib.lazy.steps import check, reshape
from weightlib.lazy.tensor import Lazy, Shape, stack
from weightlib.weights.contents import Component, Packed, QuantFormat
from weightlib.weights.stored import StoredModule, matches


def read_packed(stored: StoredModule, found: QuantFormat) -> Packed:
    problems = Problems()
    raw: dict[str, Lazy | None] = {}
    for component in found.components:
        with problems.collect():
            raw[component.name] = component.source(stored) if component.source else _required(stored, component)
    problems.raise_any()
    if found.keeps_axis_order and stored.info.transposed:
        for component in found.components:
            value = raw[component.name]
            if value is not None and len(component.geometry) == len(value.shape) - stored.is_stack == 2:
                raw[component.name] = value.transposed()

    shape = _logical_shape(stored, found.components[0], raw[found.components[0].name], found.shape)
    batch = shape[:-2]
    tensors: dict[str, Lazy] = {}
    stored_shapes: dict[str, Shape] = {}
    checks: list[Lazy] = []
    for component in found.components:
        if (value := raw[component.name]) is None:
            continue
        with problems.collect():
            if component.derive:
                checks.append(_check_derived(stored, component, value, component.derive(shape[-2:]), shape))
                continue
            tensors[component.name] = _in_geometry(stored, component, value, shape)
            if component.check:
                checks.append(component.check(stored, tensors[component.name], shape))
            if tensors[component.name].shape != value.shape:
                stored_shapes[component.name] = value.shape[len(batch) :]
            elif component.flat:
                stored_shapes[component.name] = (prod(value.shape[len(batch) :]),)
    problems.raise_any()
    return Packed(found, shape, tensors, tuple(checks), stored_shapes)


def _required(stored: StoredModule, component: Component) -> Lazy:
    value = stored.require(component.name)
    if value.dtype not in component.dtypes:
        allowed = " or ".join(map(str, component.dtypes))
        raise QuantError(
            f"{stored.label(component.name)} is stored as {value.dtype}, but its format needs {allowed}: "
            "check that the quantization_config belongs to these files"
        )
    return value


def _logical_shape(stored: StoredModule, main: Component, value: Lazy | None, stated: Shape | None) -> Shape:
    """The declared shape, completed from the packed weight's."""
    sizes = list(stored.shape or [None] * (2 + stored.is_stack))
    if stated is not None:
        if not matches(stated, sizes[-2:]):
            raise stored.misshapen(main.name, (*[n or 1 for n in sizes[:-2]], *stated), sizes)
        sizes[-2:] = stated
    if value is not None and not main.flat and len(value.shape) == len(main.geometry) + stored.is_stack:
        for position, along in following(main.geometry):
            sizes[along.axis] = sizes[along.axis] or value.shape[position] * along.elements // along.cells
        sizes[0] = sizes[0] or value.shape[0]
    shape = tuple(size for size in sizes if size is not None)
    if len(shape) != len(sizes):
        raise QuantError(f"the shape of {stored.label()} is not known: declare its sizes in `split`")
    return shape


def _in_geometry(stored: StoredModule, component: Component, value: Lazy, shape: Shape) -> Lazy:
    """`value` in the shape of its geometry. Only reshapes that cannot be misread are made."""
    batch, cells = shape[:-2], cell_shape(component.geometry, shape)
    if value.shape == batch + cells:
        return value
    if batch and not cells and value.shape in ((), (1,)):
        return stack([reshape(value, ())] * batch[0])
    own = value.shape[len(batch) :]
    is_vector = sum(isinstance(axis, Along) for axis in component.geometry) <= 1
    is_flat = len(own) <= 2 and all(size == 1 for size in own[1:]) and prod(own) == prod(cells)
    if matches(value.shape[: len(batch)], batch) and is_flat and (is_vector or component.flat):
        return reshape(value, batch + cells)
    raise stored.misshapen(component.name, value.shape, batch + cells)


def _check_derived(
    stored: StoredModule, component: Component, value: Lazy, expected: torch.Tensor, shape: Shape
) -> Lazy:
    batch = shape[:-2]
    if value.shape != (wanted := (*batch, *expected.shape)):
        raise stored.misshapen(component.name, value.shape, wanted)
    if component.check:
        return component.check(stored, value, shape)
    name = stored.names.companion(stored.template, component.name)
    return check(f"check {component.name}", [value], partial(_require_derived, name, expected), batch)


def _require_derived(name: str, expected: torch.Tensor, tensor: torch.Tensor) -> None:
    if not torch.equal(tensor.to(expected.dtype), expected):
        raise CheckpointError(
            f"{name} does not hold what the config implies: "
            "check that the quantization_config, and its act-order setting above all, belongs to these files"
        )
