"""Takes a rank's share of plain or packed contents. One set of splits serves every format."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from weightlib.errors import Problems, SplitError
from weightlib.lazy.geometry import following, select_cells
from weightlib.lazy.tensor import Lazy, covering
from weightlib.planner.binding import BoundModule
from weightlib.splits import Dim, Mesh, Selection
from weightlib.splits.fused import Axis, segments
from weightlib.weights.contents import Packed, Plain
from weightlib.weights.names import module_of


class Dimensions:
    """Every dimension in a plan, and the alignment that all its users need together."""

    def __init__(self, parts: Iterable[BoundModule]) -> None:
        self.alignment: dict[Dim, int] = {}
        self._users: dict[Dim, str] = {}
        for part in parts:
            for axis, multiple in zip(part.axes, _multiples(part.content), strict=True):
                for dim in dims_of(axis):
                    known = self.alignment.get(dim, 0)
                    if not known or known % multiple:
                        self.alignment[dim] = math.lcm(known or 1, multiple)
                        self._users[dim] = module_of(part.stored.label())

    def check(self, mesh: Mesh, problems: Problems) -> None:
        """Report each dimension that cannot be sharded once, rather than for every weight that has it."""
        for dim, user in self._users.items():
            try:
                dim.select(mesh)
            except SplitError as error:
                problems.add(SplitError(*(f"{user}: {problem}" for problem in error.problems)))

    def allow(self, mesh: Mesh) -> bool:
        mesh = replace(mesh, alignment=self.alignment)
        return all(dim.divides(mesh, mesh.part(dim).size) for dim in self.alignment)


def shard_of(content: Plain | Packed, selections: Sequence[Selection], is_stack: bool, name: str) -> Plain | Packed:
    """The part of `content` at one selection for each logical axis."""
    if [selection.runs for selection in selections] == [(run,) for run in covering(content.shape)[0]]:
        return content
    checks = tuple(check.take(0, selections[0]) for check in content.checks) if is_stack else content.checks
    if isinstance(content, Plain):
        return Plain(take(content.values, selections), content.dtype, checks)
    tensors = {}
    for component in content.format.components:
        if component.name not in content.tensors:
            continue
        value = content.tensors[component.name]
        if is_stack:
            value = value.take(0, selections[0])
        for position, along in following(component.geometry):
            cells = select_cells(along, selections[along.axis], content.shape[along.axis])
            if cells is None:
                raise SplitError(
                    f"{name} cannot be cut or reordered exactly: its {component.name} covers {along.elements} "
                    "elements at a time, and a segment's edge falls inside such a group. "
                    "Pass dequantize=True, or layout='checkpoint' with fewer ranks"
                )
            value = value.take(position, cells)
        tensors[component.name] = value
    return content._replace(shape=tuple(map(len, selections)), tensors=tensors, checks=checks)


def take(value: Lazy, selections: Sequence[Selection]) -> Lazy:
    for axis, selection in enumerate(selections):
        value = value.take(axis, selection)
    return value


def _multiples(content: Plain | Packed) -> list[int]:
    multiples = [1] * len(content.shape)
    if isinstance(content, Packed):
        multiples[-2:] = content.format.multiple
        for component in content.format.components:
            for _, along in following(component.geometry):
                multiples[along.axis] = math.lcm(multiples[along.axis], along.elements)
    return multiples


def dims_of(axis: Axis) -> Iterator[Dim]:
    if isinstance(axis, Dim):
        yield axis
    else:
        yield from (segment.dim for segment in segments(axis))
