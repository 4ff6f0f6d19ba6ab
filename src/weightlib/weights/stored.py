"""A declared tensor as one checkpoint holds it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import torch

from weightlib.checkpoint import StoredTensor
from weightlib.errors import CheckpointError, WeightlibError
from weightlib.lazy.flags import holds
from weightlib.lazy.geometry import elementwise
from weightlib.lazy.steps import Box, Operand, Result, Step
from weightlib.lazy.storage import Pieces
from weightlib.lazy.tensor import Lazy, Shape, concat
from weightlib.options import LoadConfig, mesh_of
from weightlib.runtime.executor import stored_bytes
from weightlib.splits import Dim, Experts, Heads, Mesh
from weightlib.splits.fused import Axis, Reordered, segments
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.names import EXPERT, Names, module_of

Found = TypeVar("Found")


class UnevenExperts(Exception):
    """The experts are not all stored alike, so each must be read on its own."""


@dataclass(frozen=True)
class StoredModule:
    """The tensors under one `CkptWeightInfo`: a weight, and the components that may stand in for it.

    Experts that are stored one by one appear as a stack, so variants need not tell the two apart.

    Public: `has`, `header`, `label`, `require`, `read_now`, `allow_zeros`, `by_name`, `options`, `info`, `axes`,
    `dims`, `mesh`, `is_stack`, `experts`.
    """

    names: Names
    options: LoadConfig
    info: CkptWeightInfo
    #: The float weight's name, whether or not it is stored. It holds `{expert_id}` if `experts` is set.
    template: str
    #: How each logical axis is split. `None` if the declaration does not say.
    axes: tuple[Axis, ...] | None
    #: The name of its rows within the fused weight, unless they hold several segments.
    segment: str = ""
    #: The experts covered, where they are stored one by one.
    experts: range | None = None
    #: The tied tensor that is read in place of an absent one.
    borrowed_from: str | None = None
    layer: int | None = None

    @cached_property
    def shape(self) -> tuple[int | None, ...] | None:
        """The declared logical shape, with `None` for sizes that are left to the checkpoint."""
        if self.axes is None:
            return None
        sizes = tuple(axis.size if isinstance(axis, Dim) else axis.extent for axis in self.axes)
        return sizes if self.experts is None else (len(self.experts), *sizes[1:])

    @property
    def is_stack(self) -> bool:
        """Whether there is a leading expert axis."""
        return self.experts is not None or bool(self.axes and isinstance(self.axes[0], Experts))

    @property
    def dims(self) -> list[Dim]:
        """The dimensions on its axes. A load's options bear on it only through these."""
        axes = self.axes or ()
        return [dim for axis in axes for dim in ([axis] if isinstance(axis, Dim) else (s.dim for s in segments(axis)))]

    @property
    def mesh(self) -> Mesh:
        """The rank's place in the load."""
        return mesh_of(self.options)

    def by_name(self, look_up: Callable[[str], Found]) -> Found:
        """What `look_up` says of the module's name. Experts for which it differs are asked about again, one by one."""
        names = [self.label()] if self.experts is None else self.own_names()
        first, *others = (look_up(module_of(name)) for name in names)
        if any(other != first for other in others):
            raise UnevenExperts
        return first

    def own_names(self, component: str = "weight") -> list[str]:
        """The component's name, or its name for each expert, whether or not it is stored."""
        return self._expand(self.names.companion(self.template, component))

    def label(self, component: str = "weight") -> str:
        """A name to use in messages."""
        name = self.names.companion(self.borrowed_from or self.template, component)
        return name if self.experts is None else name.replace(EXPERT, str(self.experts[0]))

    def header(self, component: str = "weight") -> StoredTensor | None:
        """The component's dtype and shape (the first expert's), or `None` if it is not stored."""
        return self.names.tensors.get(self.label(component))

    def has(self, component: str) -> bool:
        """Whether the component is stored."""
        return self.header(component) is not None

    def require(self, component: str) -> Lazy:
        """The component as stored, which now counts as used."""
        if self.experts is None:
            return self._single(self.label(component))
        names = self.own_names(component)
        found = list(map(self.names.tensors.get, names))
        first = found[0]
        if len(names) == 1:
            return self._single(names[0]).unsqueeze(0)
        if first is None or isinstance(first.storage, Pieces):
            raise UnevenExperts
        dtype, shape = first.dtype, first.shape
        alike = [t for t in found if t is not None and t.shape == shape and t.dtype is dtype]
        if len(alike) != len(names):
            raise UnevenExperts
        self.names.claimed.update(names)
        return Lazy.stacked(alike)

    def pieces(self) -> list[Lazy]:
        """The weight's piece in each file that has one."""
        tensor = self.names.claim(self.label())
        return list(map(Lazy.stored, tensor.storage.tensors if isinstance(tensor.storage, Pieces) else [tensor]))

    def read_now(self, component: str) -> bytes:
        """A component's data, for a format that keeps its own description in a small tensor."""
        names = self.own_names(component)
        contents = []
        for tensor in map(self.names.claim, names):
            contents.append(stored_bytes(tensor))
            data = torch.tensor(list(contents[-1]), dtype=torch.uint8, device="cpu")
            self.names.read_early[tensor.name] = data.view(tensor.dtype).view(tensor.shape)
        return b"".join(contents)

    def allow_zeros(self, component: str) -> None:
        """Accept this tensor even if no declaration uses it, provided that it is all zeros."""
        if self.has(component):
            self.names.zeros_allowed.update(self.own_names(component))

    def oriented(self, values: Lazy) -> Lazy:
        """Float values in stored order, checked against the declared shape and turned to [out, in]."""
        expected = self.shape
        if expected == () and values.shape == (1,):
            return values
        if self.info.transposed and expected is not None:
            expected = (*expected[:-2], expected[-1], expected[-2])
        if expected is not None and not matches(values.shape, expected):
            raise self.misshapen("weight", values.shape, expected)
        if self.info.transposed and len(values.shape) < 2:
            raise self.misshapen("weight", values.shape, (None, None))
        return values.transposed() if self.info.transposed else values

    def misshapen(self, component: str, found: Shape, expected: Sequence[int | None]) -> CheckpointError:
        """Both shapes include the expert axis, if there is one."""
        skip = self.experts is not None
        wanted = ", ".join("any" if size is None else str(size) for size in expected[skip:])
        return CheckpointError(
            f"{self.label(component)} has shape {list(found[skip:])}, but the config implies [{wanted}]: "
            "check that the config belongs to these files, and that they are not already sharded for some ranks"
        )

    def each_expert(self) -> Iterator["StoredModule"]:
        return (replace(self, experts=range(expert, expert + 1)) for expert in self.experts or ())

    def _expand(self, template: str) -> list[str]:
        if self.experts is None:
            return [template]
        before, _, after = template.partition(EXPERT)
        return [f"{before}{expert}{after}" for expert in self.experts]

    def _single(self, name: str) -> Lazy:
        tensor = self.names.claim(name)
        if not (self.info.in_pieces and isinstance(tensor.storage, Pieces)):
            return Lazy.stored(tensor)
        self.names.joined[name] = self._joined(name, [Lazy.stored(piece) for piece in tensor.storage.tensors])
        return self.names.joined[name]

    def _joined(self, name: str, pieces: list[Lazy]) -> Lazy:
        """Equal pieces can make up the declared shape in only one way, so this is no guess."""
        shape = pieces[0].shape
        expected = (self.shape or ())[self.experts is not None :]
        if self.info.transposed:
            expected = expected[::-1]
        if len(shape) == len(expected) and expected.count(None) <= 1 and all(p.shape == shape for p in pieces):
            differ = f"the copies of {name} in different files differ: use the files of one model"
            if shape == expected:
                return all_equal(pieces, differ)
            if (copies := self._copies_of_each_head(pieces)) > 1:
                pieces = [all_equal(pieces[n : n + copies], differ) for n in range(0, len(pieces), copies)]
            for axis in range(len(shape)):
                if matches((joined := concat(pieces, axis)).shape, expected):
                    return joined
        raise CheckpointError(
            f"the pieces of {name}, of shapes {[list(piece.shape) for piece in pieces]}, "
            f"do not make up {list(expected)}: check that every file of the model is there"
        )

    def _copies_of_each_head(self, pieces: list[Lazy]) -> int:
        """Files that outnumber the KV heads hold one each, and neighbours hold the same one."""
        rows = self.axes[0] if self.axes and not self.info.transposed else None
        heads = rows.dim if isinstance(rows, Reordered) else rows
        if isinstance(heads, Heads) and heads.replicate and pieces[0].shape[0] == heads.width:
            return 1 if len(pieces) % heads.count else len(pieces) // heads.count
        return 1


def matches(shape: Shape, expected: Sequence[int | None]) -> bool:
    return len(shape) == len(expected) and all(e in (None, s) for s, e in zip(shape, expected, strict=True))


def all_equal(values: Sequence[Lazy], problem: str, error: type[WeightlibError] = CheckpointError) -> Lazy:
    """The first of `values`. Reading it raises `problem` unless they are all the same."""
    first = values[0]
    if len(values) == 1:
        return first
    if any(value.shape != first.shape or value.dtype != first.dtype for value in values):
        raise error(problem)
    geometry = elementwise(len(first.shape))
    operands = [Operand(value, geometry) for value in values]
    compare = partial(_first_if_equal, error, problem)
    results = [Result(first.dtype, geometry)]
    return Step("compare", first.shape, operands, results, compare, any_device=True, only_checks=True).outputs()[0]


def _first_if_equal(
    error: type[WeightlibError], problem: str, _: Box, tensor: torch.Tensor, *others: torch.Tensor
) -> torch.Tensor:
    if not all(same_bits(tensor, other) for other in others):
        raise error(problem)
    return tensor


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    first, second = (tensor.reshape(-1).view(torch.uint8) for tensor in (first, second))
    return torch.equal(first, second) if first.is_cpu else holds((first == second).all())
