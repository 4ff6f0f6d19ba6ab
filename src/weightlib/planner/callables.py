"""Weights with a `merge_fun`, `process_fun` or `split_func`: whole tensors are read, and cut afterwards."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightlib.errors import DeclarationError, Problems, QuantError
from weightlib.lazy.tensor import Lazy, stack
from weightlib.options import LoadConfig
from weightlib.planner import layouts
from weightlib.planner.binding import Bound, bound_module, locate
from weightlib.planner.outputs import Output
from weightlib.runtime.executor import Executor
from weightlib.splits import Mesh
from weightlib.weights.contents import Plain
from weightlib.weights.declaration import CkptWeightInfo, Declaration
from weightlib.weights.module import Leaf
from weightlib.weights.names import Names, fill_layer
from weightlib.weights.stored import StoredModule, matches


class CallableWeight(NamedTuple):
    name: str
    declaration: Declaration
    layer: int | None
    #: For each stored module, for each of its experts (or just once): its value, or its pieces.
    inputs: Sequence[tuple[StoredModule, Sequence[Sequence[Lazy]]]]
    checks: Sequence[Lazy]
    options: LoadConfig
    stack: str
    #: Set by the planner, once every dimension's alignment is known.
    mesh: Mesh = Mesh()

    @property
    def values(self) -> list[Lazy]:
        return [piece for _, experts in self.inputs for pieces in experts for piece in pieces]

    def run(self, values: Sequence[Lazy], executor: Executor) -> Output:
        """Read `values` whole, run the callables on them, and describe the rank's share of what they return."""
        declaration, options = self.declaration, self.options
        remaining = iter(executor.tensors(values, torch.device("cpu")))
        wholes = [
            (stored, [self._merge(stored, [next(remaining) for _ in pieces]) for pieces in experts])
            for stored, experts in self.inputs
        ]
        whole: torch.Tensor | None = None
        if declaration.process_fun:
            whole = _tensor(declaration.process_fun([t for _, ts in wholes for t in ts]), "process_fun", self.name)
        if declaration.split_func:
            if whole is None:
                stacks = [ts[0] if stored.experts is None else torch.stack(ts) for stored, ts in wholes]
                whole = stacks[0] if len(stacks) == 1 else torch.cat(stacks, int(wholes[0][0].is_stack))
            whole = _tensor(declaration.split_func(whole, options), "split_func", self.name)
        if whole is not None:
            first = wholes[0][0]
            axes = declaration.axes
            wholes = [(StoredModule(first.names, options, CkptWeightInfo(self.name), self.name, axes), [whole])]

        parts = []
        for stored, experts in wholes:
            constants = [Lazy.constant(tensor, self.name) for tensor in experts]
            value = constants[0] if stored.experts is None else stack(constants)
            if stored.shape and not matches(value.shape, stored.shape):
                raise stored.misshapen("weight", value.shape, stored.shape)
            parts.append([bound_module(stored, Plain(value, value.dtype))])
        return layouts.fused(Bound(self.name, declaration, self.layer, parts, self.stack), self.mesh, options).outputs[
            0
        ]

    def _merge(self, stored: StoredModule, pieces: list[torch.Tensor]) -> torch.Tensor:
        if stored.info.merge_fun is None:
            return pieces[0]
        merged = _tensor(stored.info.merge_fun(pieces), "merge_fun", self.name)
        return merged.mT if stored.info.transposed else merged


def bind_callables(
    leaf: Leaf, names: Names, options: LoadConfig, layer: int | None, stack: str
) -> CallableWeight | None:
    """`None` if the weight is optional and absent."""
    name = fill_layer(leaf.name, layer)
    inputs: list[tuple[StoredModule, Sequence[Sequence[Lazy]]]] = []
    checks: list[Lazy] = []
    problems = Problems()
    for stored in locate(leaf, names, options, layer):
        with problems.collect():
            experts = []
            for one in stored.each_expert() if stored.experts else [stored]:
                if one.info.merge_fun:
                    experts.append(leaf.pieces(one))
                    continue
                content = leaf.read(one)
                if not isinstance(content, Plain):
                    raise QuantError(
                        f"{name} has a process_fun or split_func, which cannot work on packed data: "
                        "pass dequantize=True, or declare its `split`"
                    )
                value = content.values.to(content.dtype)
                experts.append([value if one.experts is None else value.element(0)])
                checks += content.checks
            inputs.append((stored, experts))
    problems.raise_any()
    return CallableWeight(name, leaf.declaration, layer, inputs, checks, options, stack) if inputs else None


def _tensor(value: object, function: str, name: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise DeclarationError(f"the {function} of {name} returned a {type(value).__name__}, not a tensor")
    return value.detach()
