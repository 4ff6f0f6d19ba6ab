"""Regroups a weight's segments as a plugin's layout asks. Only indices change, so formats and adapters follow."""

from collections.abc import Mapping

from weightlib.errors import DeclarationError
from weightlib.output_layout import BUILT_IN_LAYOUTS, find_layout
from weightlib.planner.binding import Bound, BoundModule
from weightlib.registry import blaming
from weightlib.splits import Reordered
from weightlib.splits.fused import segments


def arranged(bound: Bound, layout: str) -> list[Bound]:
    """The weights that `bound` becomes in this layout, each to be fused."""
    if layout in BUILT_IN_LAYOUTS:
        return [bound]
    kind = find_layout(layout)
    by_segment = _by_segment(bound)
    own = tuple(by_segment)
    is_matrix = len(bound.first.axes) - bound.first.row_axis == 2
    with blaming(kind, f"on {bound.name}"):
        instance = kind()
        outputs = instance.arrange(bound.name, own)
        transposed = is_matrix and bool(instance.is_transposed(bound.name))
        is_valid = isinstance(outputs, Mapping) and all(isinstance(n, str) and found for n, found in outputs.items())
        is_valid = is_valid and sorted(segment for found in outputs.values() for segment in found) == sorted(own)
    if not is_valid:
        raise DeclarationError(
            f"{kind.__name__}.arrange returned {outputs!r:.200} for {bound.name}: return a mapping from names to "
            f"lists of segments that uses each of {list(own)} once"
        )
    parts = {name: [by_segment[s] for s in found] for name, found in outputs.items() if tuple(found) != own}
    return [bound._replace(name=name, parts=parts.get(name, bound.parts), transposed=transposed) for name in outputs]


def _by_segment(bound: Bound) -> dict[str, list[BoundModule]]:
    """For each segment: the modules that hold it, as if they had no other rows."""
    found: dict[str, list[BoundModule]] = {}
    for number, experts in enumerate(bound.parts):
        first, at = experts[0], experts[0].row_axis
        if len(first.axes) <= at:
            return {"": list(experts)}
        for name, dim, positions in segments(first.axes[at], first.segment_name(len(bound.parts))):
            name = f"{name}{number}" if name in found else name
            axes = (*first.axes[:at], Reordered(dim, positions), *first.axes[at + 1 :])
            found[name] = [expert._replace(axes=axes, segment=name) for expert in experts]
    return found
