"""Shards factors as their weight is sharded: B follows its rows, and A its columns."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weightlib.errors import AdapterError
from weightlib.lazy.geometry import IN, OUT
from weightlib.lazy.steps import scaled
from weightlib.lazy.tensor import Lazy, concat
from weightlib.lora.factors import BlockUpdate, update_of
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.targets import Target
from weightlib.lora.variant import bias_of, factor_targets
from weightlib.options import LoadConfig
from weightlib.planner.binding import Bound, BoundModule
from weightlib.splits import Dim, Mesh, Selection
from weightlib.splits.fused import in_fused_order, in_stored_order, segments
from weightlib.weights.names import EXPERT, module_of

#: Where A, B and B's bias have the adapter's rank.
RANK_AXES = (OUT, IN, None)


class PlannedFactors(NamedTuple):
    module: str
    segment: str
    target: Target
    scale: float
    rows: slice
    #: A, B and perhaps B's bias.
    values: Sequence[Lazy]


class _Pair(NamedTuple):
    """An update's share of A, B and perhaps B's bias, and the global ids of the experts that lead them."""

    update: BlockUpdate
    experts: range
    values: Sequence[Lazy]


def shard_factors(adapter: OpenAdapter, bound: Bound, mesh: Mesh, options: LoadConfig) -> Iterator[PlannedFactors]:
    is_fused = options.layout != "checkpoint"
    in_order = in_fused_order if is_fused else in_stored_order
    if len(bound.first.axes) < 2:
        return
    own_names = part_names(bound) if is_fused else [""] * len(bound.parts)
    stop = 0
    for experts, own_name in zip(bound.parts, own_names, strict=True):
        first = experts[0]
        updates = [
            (part, update_of(target, part.content.shape))
            for part in experts
            for target in factor_targets(adapter, part.stored, bound.declaration)
        ]
        if not is_fused and any(update.target.rows and update.target.rows.step > 1 for _, update in updates):
            raise AdapterError(
                f"{adapter.name} adapts the segments of {first.stored.label()} apart, but their stored rows "
                "alternate: pass layout='fused'"
            )
        columns = first.axes[IN]
        drops_bias = options.bias_on_rank0 and isinstance(columns, Dim) and mesh.part(columns).rank > 0
        if is_fused or any(update.target.rows for _, update in updates):
            named = [(segment.name, segment.select(mesh)) for segment in segments(first.axes[OUT], own_name)]
        else:
            named = [("", in_order(first.axes[OUT], mesh))]
        if not is_fused:
            stop = 0
        for name, rows in named:
            place, stop = slice(stop, stop + len(rows)), stop + len(rows)
            pairs = [
                _sharded(part, update, rows, in_order(columns, mesh), drops_bias)
                for part, update in updates
                if update.target.rows is None or (rows.real and rows.hull.start in update.target.rows)
            ]
            for module, update, values in _outputs(bound, first, pairs, mesh, is_fused) if pairs else ():
                yield PlannedFactors(module, name, update.target, adapter.weight * update.scale, place, values)


def padded_to_rank(factor: Lazy, axis: int, rank: int) -> Lazy:
    """With zeros, which add nothing to the product."""
    return factor.take(axis, Selection.span(0, factor.shape[axis]) + Selection.padding(rank - factor.shape[axis]))


def part_names(bound: Bound) -> list[str]:
    """The segment of each stored module of a fused weight."""
    modules = [experts[0].stored for experts in bound.parts]
    names = [experts[0].segment_name(len(modules)) for experts in bound.parts]
    return names if len(set(names)) == len(names) else [module_of(stored.template) for stored in modules]


def _sharded(part: BoundModule, update: BlockUpdate, rows: Selection, columns: Selection, drops_bias: bool) -> _Pair:
    target = update.target
    if target.rows and target.rows.step > 1:
        rows = _among(rows, target.rows)
    elif target.rows:
        rows = Selection.from_runs(r if r.is_padding else r.shifted(-target.rows.start) for r in rows.runs)
    values = [update.a.take(IN, columns), update.b.take(OUT, rows)]
    if target.adapter.config.lora_bias:
        bias = bias_of(target, part.content.shape[:-1]).take(-1, rows)
        values.append(Lazy.zeros(bias.shape, bias.dtype) if drops_bias else bias)
    covered = part.stored.experts or range(part.content.shape[0])
    return _Pair(update, covered[target.experts.start : target.experts.stop] if target.experts else covered, values)


def _among(rows: Selection, span: range) -> Selection:
    """Where `rows` are in `span`. Padding follows them."""
    real = Selection.of(span.index(row) for row in rows if row is not None)
    return real + Selection.padding(len(rows) - len(real))


def _outputs(
    bound: Bound, part: BoundModule, pairs: Sequence[_Pair], mesh: Mesh, is_fused: bool
) -> Iterator[tuple[str, BlockUpdate, Sequence[Lazy]]]:
    """The modules that the pairs of one segment belong to, as the layout names them."""
    stored = part.stored
    module = module_of(bound.name if is_fused else stored.template)
    if not stored.is_stack:
        yield module, pairs[0].update, pairs[0].values
        return
    local = in_fused_order(part.axes[0], mesh)
    if is_fused or stored.experts is None:
        # The largest scale, as a scale of zero cannot stand for the others.
        lead = max((pair.update for pair in pairs), key=lambda update: abs(update.scale))
        yield module, lead, [value.take(0, local) for value in _stacked(pairs, part.axes[0].extent, lead.scale)]
        return
    for pair in pairs:
        for expert in sorted(set(pair.experts).intersection(local)):
            values = [value.element(expert - pair.experts.start) for value in pair.values]
            yield module.replace(EXPERT, str(expert)), pair.update, values


def _stacked(pairs: Sequence[_Pair], count: int, scale: float) -> Iterator[Lazy]:
    """Every expert at one rank and scale. Zeros fill lower ranks, and experts that are not adapted."""
    rank = max(pair.update.target.entry.rank for pair in pairs)
    for n, rank_axis in enumerate(RANK_AXES[: len(pairs[0].values)]):
        blocks = []
        for pair in pairs:
            value = pair.values[n]
            if n and pair.update.scale != scale:
                value = scaled(value, pair.update.scale / scale)
            blocks.append(value if rank_axis is None else padded_to_rank(value, rank_axis, rank))
        stops = [0, *(pair.experts.stop for pair in pairs)]
        starts = [*(pair.experts.start for pair in pairs), count]
        shape, dtype = blocks[0].shape[1:], blocks[0].dtype
        gaps = [Lazy.zeros((start - stop, *shape), dtype) for stop, start in zip(stops, starts, strict=True)]
        yield concat([*(value for both in zip(gaps, blocks, strict=False) for value in both), gaps[-1]])
