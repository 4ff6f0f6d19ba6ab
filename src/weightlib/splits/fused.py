"""Axes that hold several dimensions, or hold one in an unusual order."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from weightlib.errors import DeclarationError
from weightlib.splits.dims import Dim, Mesh
from weightlib.splits.selection import Run, Selection


class Segment(NamedTuple):
    """One dimension of an axis, such as the K of a fused QKV."""

    name: str
    dim: Dim
    #: Where each of the dimension's elements is on the stored axis.
    positions: Selection

    def select(self, mesh: Mesh) -> Selection:
        """This rank's elements, as indices on the stored axis."""
        return self.positions.take(mesh.share(self.dim))


class Fused:
    """Named segments on one axis, each split on its own: `Fused(q=heads, k=kv_heads, v=kv_heads)`.

    `repeat` describes interleaved storage: the axis is `repeat` groups, each with its part of every segment.
    Segments stored in separate tensors take one `CkptWeightInfo` each. Nest a `Fused` where one of several
    tensors holds more than one segment.

    Private: `fused_order`, `fused_as`.
    """

    repeat: int
    #: By segment, in order.
    parts: "dict[str, Axis]"
    #: The order of the segments in the fused layout, if it is not the stored one.
    fused_order: tuple[str, ...] = ()

    def __init__(self, repeat: int = 1, **parts: "Axis") -> None:
        self.repeat = repeat
        self.parts = parts
        if not parts or not all(isinstance(part, Axis) for part in parts.values()):
            raise DeclarationError(f"each segment of Fused({', '.join(parts)}) must be a dimension, such as Even(32)")
        if repeat > 1 and any(part.extent % repeat for part in parts.values()):
            raise DeclarationError(f"segments {list(parts)} do not all divide into {repeat} groups")

    @property
    def extent(self) -> int:
        """The size of all segments together."""
        return sum(part.extent for part in self.parts.values())

    def fused_as(self, *order: str) -> "Fused":
        """The same stored axis, whose segments the fused layout puts in another order."""
        axis = Fused(self.repeat, **self.parts)
        axis.fused_order = order
        return axis


class Reordered(NamedTuple):
    """A dimension whose element j is stored at `order[j]`. No element may leave its head."""

    dim: Dim
    order: Selection

    @property
    def extent(self) -> int:
        """The size of `dim`."""
        return self.dim.extent


Axis: TypeAlias = Dim | Fused | Reordered


def segments(axis: Axis, name: str = "") -> Iterator[Segment]:
    """The dimensions on a stored axis, in the order of the fused layout."""
    if isinstance(axis, Dim):
        yield Segment(name, axis, Selection.span(0, axis.extent))
    elif isinstance(axis, Reordered):
        yield Segment(name, axis.dim, axis.order)
    else:
        start, stride, places = 0, axis.extent // axis.repeat, {}
        for part_name, part in axis.parts.items():
            width = part.extent // axis.repeat
            places[part_name] = Selection.from_runs([Run(start, width, axis.repeat, stride)])
            start += width
        for part_name in axis.fused_order or axis.parts:
            for segment in segments(axis.parts[part_name], part_name):
                yield segment._replace(positions=places[part_name].take(segment.positions))


def in_fused_order(axis: Axis, mesh: Mesh) -> Selection:
    """This rank's indices on a stored axis, segment after segment."""
    if isinstance(axis, Dim):
        return mesh.share(axis)
    return Selection.join(segment.select(mesh) for segment in segments(axis))


def in_stored_order(axis: Axis, mesh: Mesh) -> Selection:
    """This rank's indices on a stored axis, with interleaving and reordering left as they are."""
    if isinstance(axis, Reordered):
        return axis.dim.select(mesh)
    if isinstance(axis, Dim):
        return mesh.share(axis)
    if axis.repeat == 1:
        return in_fused_order(axis.fused_as(), mesh)
    parts = list(segments(axis))
    shares = [part.dim.select(mesh) for part in parts]
    padding = Selection.padding(sum(len(share) - len(share.real) for share in shares))
    real = Selection.join(part.select(mesh).real for part in parts)
    if len(real) == len(real.hull):
        return Selection.span(real.hull.start, real.hull.stop) + padding
    blocks = (Run(run.start + n * run.stride, run.length) for run in real.runs for n in range(run.repeat))
    return Selection.from_runs(sorted(blocks)) + padding


@dataclass(frozen=True)
class Stretch(Dim):
    """The elements from `start` on of another axis, for a tensor that holds only some of them, or more.

    A rank takes those that it has of the whole axis, so shares may differ in size. Unsharded, nothing is left out.
    """

    _: KW_ONLY
    of: Axis
    start: int = 0

    @classmethod
    def pieces(cls, axis: Axis, sizes: Sequence[int]) -> Fused:
        """`axis`, stored as consecutive tensors of these sizes."""
        starts = accumulate(sizes, initial=0)
        return Fused(1, **{str(n): cls(size, of=axis, start=next(starts)) for n, size in enumerate(sizes)})

    def divides(self, mesh: Mesh, ways: int) -> bool:
        return all(part.dim.divides(mesh, mesh.part(part.dim).size) for part in segments(self.of))

    def select(self, mesh: Mesh) -> Selection:
        share = in_fused_order(self.of, mesh)
        if len(share) == self.of.extent:
            return Selection.span(0, self.extent)
        stop = self.start + self.extent
        return Selection.from_runs(part for run in share.real.runs for _, part in run.clipped(self.start, stop))
