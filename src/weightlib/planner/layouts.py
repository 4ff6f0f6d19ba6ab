"""The built-in layouts: a weight's share fused under its declared name, or under its stored names."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from weightlib.errors import CheckpointError, QuantError
from weightlib.lazy.geometry import OUT, Along, following
from weightlib.lazy.tensor import Lazy, Shape, concat
from weightlib.options import LoadConfig
from weightlib.planner.arranging import arranged
from weightlib.planner.binding import Bound, BoundModule
from weightlib.planner.lora_factors import part_names
from weightlib.planner.outputs import Output, PackedModule
from weightlib.planner.slicing import shard_of
from weightlib.splits import Dim, Mesh, Selection
from weightlib.splits.fused import Fused, in_fused_order, in_stored_order, segments
from weightlib.weights.contents import Component, Packed, Plain, is_ordinary_float
from weightlib.weights.declaration import Declaration
from weightlib.weights.names import module_of
from weightlib.weights.stored import all_equal

_UNFUSED = "Pass dequantize=True, or layout='checkpoint' to keep them apart"


class LaidOut(NamedTuple):
    outputs: list[Output]
    checks: list[Lazy]


def lay_out(bound: Bound, mesh: Mesh, options: LoadConfig) -> LaidOut:
    """In the fused layout, or in a plugin's rearrangement of it."""
    each = [fused(one, mesh, options) for one in arranged(bound, options.layout)]
    return LaidOut([output for one in each for output in one.outputs], [check for one in each for check in one.checks])


def fused(bound: Bound, mesh: Mesh, options: LoadConfig) -> LaidOut:
    parts = [_one_stack(experts, bound.name) for experts in bound.parts]
    shares = [
        shard_of(part.content, [in_fused_order(axis, mesh) for axis in part.axes], part.stored.is_stack, bound.name)
        for part in parts
    ]
    checks = [check for share in shares for check in share.checks]
    module, at = module_of(bound.name), parts[0].row_axis
    if len({(*part.content.shape[:at], *part.content.shape[at + 1 :]) for part in parts}) > 1:
        shapes = ", ".join(f"{part.stored.label()} {list(part.content.shape)}" for part in parts)
        raise CheckpointError(f"{bound.name} cannot be fused from {shapes}: they must differ only in their rows")

    layer = bound.text_layer if at else None
    output = partial(
        Output, declared=bound.name, expert_layer=layer, segments=_segments(parts, part_names(bound), mesh)
    )
    plain = [_rounded(share, bound.declaration, mesh, options) for share in shares if isinstance(share, Plain)]
    if len(plain) == len(shares):
        value = concat(plain, at)
        value = value.transposed() if bound.transposed else value
        return LaidOut([output(bound.name, module, "weight", value.shape, value, transposed=bound.transposed)], checks)

    packed = _same_format(shares, [part.stored.label() for part in parts], bound.name)
    rows = [
        _segment_rows(part, mesh, part.segment or (part.stored.segment if len(parts) > 1 else "")) for part in parts
    ]
    first = packed[0]
    shape = (*first.shape[:-2], sum(share.shape[OUT] for share in packed), first.shape[-1])
    tensors = {
        component.name: _fuse(component, packed, [len(found) for found in rows], module)
        for component in first.format.components
        if component.name in first.tensors
    }
    share = first._replace(shape=shape, tensors=tensors)
    described = _describe(share, {name: size for found in rows for name, size in found.items()})
    outputs = []
    for component, value in _components(share):
        turn = bound.transposed and len(component.geometry) == 2 and not component.flat
        if bound.transposed and component is share.format.components[0] and not turn:
            raise QuantError(
                f"{module} cannot be transposed for layout={options.layout!r}: as {share.format.name}, its "
                f"{component.name} is not a matrix. Pass dequantize=True"
            )
        # Formats that pack [in, out], such as GPTQ, are already as asked.
        turn = turn and _is_out_major(share.format.components[0])
        value = value.transposed() if turn else value
        stored_shape = _stored_shape(share, component, value) if component.flat else value.shape
        name = f"{module}.{component.name}"
        outputs.append(output(name, module, component.name, stored_shape, value, transposed=turn, packed=described))
    return LaidOut(outputs, checks)


def as_stored(bound: Bound, mesh: Mesh, options: LoadConfig) -> LaidOut:
    outputs: list[Output] = []
    checks: list[Lazy] = []
    # One stored tensor may fill several segments, as where a model's values are its keys.
    for part in {(part.stored.template, part.stored.experts): part for part in bound.modules}.values():
        stored = part.stored
        selections = [in_stored_order(axis, mesh) for axis in part.axes]
        # Experts that are stored one by one stay so, under their global ids.
        picks: list[tuple[int | None, int]] = [(None, 0)]
        if stored.experts is not None:
            local = sorted({e - stored.experts.start for e in selections[0] if e is not None and e in stored.experts})
            selections[0], picks = Selection.of(local), list(enumerate(local))
        share = shard_of(part.content, selections, stored.is_stack, stored.label())
        checks += share.checks
        skip = stored.experts is not None
        modules = [module_of(name) for name in stored.own_names()]

        tensors: list[tuple[str, Lazy, Shape, bool]] = []
        described = None
        if isinstance(share, Plain):
            value = _rounded(share, bound.declaration, mesh, options)
            value = value.transposed() if stored.info.transposed else value
            tensors.append(("weight", value, value.shape, stored.info.transposed))
        else:
            described = _describe(share, _segment_rows(part, mesh, ""), skip)
            for component, value in _components(share):
                turn = stored.info.transposed and share.format.keeps_axis_order and len(component.geometry) == 2
                turn = turn and component.name not in share.stored_shapes
                value = value.transposed() if turn else value
                tensors.append((component.name, value, _stored_shape(share, component, value), turn))
        is_simple = len(bound.parts) == 1 and not skip and all(isinstance(axis, Dim) for axis in part.axes)
        layer = bound.text_layer if stored.is_stack and not skip else None
        rows = _fused_rows(part)
        in_blocks = _segments([part], [""], mesh) if rows is not None and _is_in_blocks(rows) else ()
        for name, value, shape, turn in tensors:
            names, shape = stored.own_names(name), shape[skip:]
            is_renamed = is_simple and not turn and described is None
            outputs += [
                Output(
                    name=names[n],
                    module=modules[n],
                    component=name,
                    shape=shape,
                    source=value,
                    expert=pick,
                    transposed=turn,
                    packed=described,
                    declared=bound.name,
                    same_when_fused=is_renamed,
                    expert_layer=layer,
                    segments=in_blocks,
                )
                for pick, n in picks
            ]
    return LaidOut(outputs, checks)


def _rounded(share: Plain, declaration: Declaration, mesh: Mesh, options: LoadConfig) -> Lazy:
    casts = is_ordinary_float(share.dtype) or declaration.data_type is not None
    dtype = (casts and declaration.output_dtype(options, share.dtype)) or share.dtype
    if options.bias_on_rank0 and declaration.summed_over is not None and mesh.part(declaration.summed_over).rank:
        return Lazy.zeros(share.shape, dtype)
    return share.values.to(dtype)


def _is_out_major(component: Component) -> bool:
    return isinstance(first := component.geometry[0], Along) and first.axis == OUT


def _one_stack(experts: Sequence[BoundModule], name: str) -> BoundModule:
    """Experts that had to be read one by one, as one stack."""
    if len(experts) == 1:
        return experts[0]
    contents = [expert.content for expert in experts]
    count = len(contents)
    checks = tuple(
        concat([Lazy.zeros((n,), check.dtype), check, Lazy.zeros((count - n - 1,), check.dtype)])
        for n, content in enumerate(contents)
        for check in content.checks
    )
    plain = [content for content in contents if isinstance(content, Plain)]
    if len(plain) == count:
        dtype = concat([content.values.to(content.dtype) for content in plain]).dtype
        return experts[0]._replace(content=Plain(concat([content.values for content in plain]), dtype, checks))
    packed = _same_format(contents, [expert.stored.label() for expert in experts], name)
    tensors = {key: _join([content.tensors[key] for content in packed], 0, name) for key in packed[0].tensors}
    whole = packed[0]._replace(shape=(count, *packed[0].shape[1:]), tensors=tensors, checks=checks)
    return experts[0]._replace(content=whole)


def _same_format(contents: Sequence[Plain | Packed], labels: Sequence[str], name: str) -> list[Packed]:
    formats = [content.format if isinstance(content, Packed) else None for content in contents]
    for label, found in zip(labels, formats, strict=True):
        if found != formats[0]:
            first, other = (f"{f.name} {dict(f.params)}" if f else "not quantized" for f in (formats[0], found))
            raise QuantError(
                f"{name} cannot be fused: {module_of(labels[0])} ({first}) and {module_of(label)} ({other}) "
                f"are not stored alike. {_UNFUSED}"
            )
    return [content for content in contents if isinstance(content, Packed)]


def _fuse(component: Component, shares: Sequence[Packed], segment_counts: Sequence[int], module: str) -> Lazy:
    values = [share.tensors[component.name] for share in shares]
    if not component.geometry:
        scalars = [value.unsqueeze(len(value.shape)) for value in values]
        return _join([s for s, count in zip(scalars, segment_counts, strict=True) for _ in range(count)], -1, module)
    for position, along in following(component.geometry):
        if along.axis == OUT:
            if any(share.shape[OUT] % along.elements for share in shares[:-1]):
                raise QuantError(
                    f"{module} cannot be fused: its parts have {[share.shape[OUT] for share in shares]} rows, but "
                    f"each {component.name} covers {along.elements}, so one would span two parts. {_UNFUSED}; "
                    "for an FFN, pad=True also works"
                )
            return _join(values, position, module)
    return all_equal(values, f"{module} cannot be fused: its parts differ in {component.name}. {_UNFUSED}")


def _join(values: Sequence[Lazy], axis: int, name: str) -> Lazy:
    dtypes = {value.dtype for value in values}
    if len(dtypes) > 1 and not all(map(is_ordinary_float, dtypes)):
        raise QuantError(f"{name} cannot be fused from {' and '.join(sorted(map(str, dtypes)))}. {_UNFUSED}")
    return concat(values, axis)


def _segments(parts: Sequence[BoundModule], names: Sequence[str], mesh: Mesh) -> tuple[tuple[str, int], ...]:
    if len(parts[0].axes) <= parts[0].row_axis or (len(parts) == 1 and _fused_rows(parts[0]) is None):
        return ()
    found = [item for part, name in zip(parts, names, strict=True) for item in _segment_rows(part, mesh, name).items()]
    return tuple(found) if len(found) > 1 else ()


def _fused_rows(part: BoundModule) -> Fused | None:
    rows = part.axes[part.row_axis] if len(part.axes) > part.row_axis else None
    return rows if isinstance(rows, Fused) else None


def _is_in_blocks(axis: Fused) -> bool:
    return axis.repeat == 1 and all(_is_in_blocks(part) for part in axis.parts.values() if isinstance(part, Fused))


def _segment_rows(part: BoundModule, mesh: Mesh, name: str) -> dict[str, int]:
    """`name` is for rows that are one segment."""
    return {segment.name: len(mesh.share(segment.dim)) for segment in segments(part.axes[part.row_axis], name)}


def _components(share: Packed) -> Iterator[tuple[Component, Lazy]]:
    for component in share.format.components:
        if component.derive is None:
            yield component, share.tensors[component.name]
        else:
            value, batch = component.derive(share.shape[-2:]), share.shape[:-2]
            yield component, Lazy.constant(value.expand(*batch, *value.shape) if batch else value, component.name)


def _stored_shape(share: Packed, component: Component, value: Lazy) -> Shape:
    """The share's shape, flattened or squeezed as the stored component was."""
    stored = share.stored_shapes.get(component.name)
    if stored is None:
        return value.shape
    batch = share.shape[:-2]
    return (*batch, prod(value.shape[len(batch) :]), *stored[1:]) if stored else batch


def _describe(share: Packed, rows: dict[str, int], skip: int = 0) -> PackedModule:
    cells = {name: value.shape[skip:] for name, value in share.tensors.items()}
    return PackedModule(share.shape[skip:], rows, share.format, cells)
