"""How a tensor's axes follow those of the matrix that it helps to describe."""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

from weightlib.lazy.tensor import Shape
from weightlib.splits import Run, Selection

#: The axes of a linear weight, counted from the end so that a leading expert axis changes nothing.
OUT, IN = -2, -1


class Along(NamedTuple):
    """An axis with `cells` cells for every `elements` elements of the logical axis `axis`.

    Packed int4 is `Along(IN, 8)`, group scales are `Along(IN, 128)` and packed int3 is `Along(IN, 32, 3)`.
    The last cell may be partly used.
    """

    axis: int
    elements: int = 1
    cells: int = 1
    #: False keeps every cell, however the logical axis is sharded.
    cut: bool = True

    def count(self, elements: int) -> int:
        return -(-elements * self.cells // self.elements)


#: One entry for each axis of a tensor: what it follows, or its fixed size.
Geometry: TypeAlias = tuple[Along | int, ...]


def cell_shape(geometry: Geometry, shape: Shape) -> Shape:
    """The shape of a tensor with this geometry, for a logical `shape`."""
    return tuple([a.count(shape[a.axis]) if isinstance(a, Along) else a for a in geometry])


def following(geometry: Geometry) -> list[tuple[int, Along]]:
    """The axes that are sharded with a logical axis, each with its position counted from the end."""
    return [(n - len(geometry), a) for n, a in enumerate(geometry) if isinstance(a, Along) and a.cut]


def elementwise(ndim: int) -> Geometry:
    return tuple(Along(axis) for axis in range(-ndim, 0))


@lru_cache(maxsize=1024)  # Every layer asks the same.
def select_cells(along: Along, selection: Selection, size: int) -> Selection | None:
    """The cells of `selection`, on a logical axis of `size`; `None` if it would divide a cell."""
    if along.elements == along.cells == 1:
        return selection
    runs: list[Run] = []
    for position, run in selection.placed():
        if run.is_padding:
            runs.append(run._replace(length=along.count(position + run.size) - along.count(position)))
            continue
        partial = 0 if run.repeat == 1 and run.stop == size else run.length
        if any(value % along.elements for value in (position, run.start, run.stride, partial)):
            return None
        runs.append(Run(along.count(run.start), along.count(run.length), run.repeat, along.count(run.stride)))
    return Selection.from_runs(runs)
