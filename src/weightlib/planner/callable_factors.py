"""Unmerged factors for a weight with callables: made by its `lora_` functions, or shown to need none."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from weightlib.checkpoint import ModelConfig
from weightlib.errors import AdapterError
from weightlib.lazy.geometry import IN, OUT
from weightlib.lazy.steps import scaled
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.lora.factors import check_finite, update_of
from weightlib.lora.keys import BASE, SAVED, A, B
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.targets import Origin, find_targets
from weightlib.lora.variant import factor_targets
from weightlib.options import LoadConfig
from weightlib.planner.binding import Bound, BoundModule, bound_module, sized_axes
from weightlib.planner.callables import CallableInput, CallableWeight, split_share, tensor_from
from weightlib.planner.lora_factors import padded_to_rank
from weightlib.planner.slicing import dims_of
from weightlib.runtime.executor import Executor
from weightlib.splits import Mesh
from weightlib.weights.contents import Plain
from weightlib.weights.declaration import Declaration
from weightlib.weights.names import module_of
from weightlib.weights.split_functions import in_either_style
from weightlib.weights.stored import StoredModule, same_bits

_CPU = torch.device("cpu")
_FACTORS = ("a", "b")
_STEPS = ("process", "split")


class IdentityCheck(NamedTuple):
    """A function that moves no row of B and no column of A does nothing that the factors must follow."""

    function: Callable[[torch.Tensor], object]
    factors: Sequence[Lazy]
    problem: str

    def run(self, executor: Executor) -> None:
        for factor in executor.tensors(self.factors, _CPU):
            try:
                returned = self.function(factor.clone())
            except Exception as error:
                raise AdapterError(self.problem) from error
            if not isinstance(returned, torch.Tensor) or not same_bits(returned, factor):
                raise AdapterError(self.problem)


class CallableFactors(NamedTuple):
    """One pair for a whole weight, at one rank and one scale."""

    name: str
    declaration: Declaration
    #: A's and B's, in the order of a `process_fun`'s list.
    factors: tuple[Sequence[Lazy], Sequence[Lazy]]
    experts: int | None
    scale: float
    origin: Origin
    checks: Sequence[IdentityCheck]
    options: LoadConfig
    config: ModelConfig | None

    @property
    def module(self) -> str:
        return module_of(self.name)

    def run(self, executor: Executor) -> Iterator[Lazy]:
        for check in self.checks:
            check.run(executor)
        for factor, values in zip(_FACTORS, self.factors, strict=True):
            tensors = executor.tensors(values, _CPU)
            check_finite(self.origin, *tensors)
            process, split = (f"lora_{factor}_{step}_func" for step in _STEPS)
            if function := getattr(self.declaration, process):
                made = tensor_from(process, self.name, function, tensors)
            else:
                made = _joined(tensors, factor, self.experts)
            if function := getattr(self.declaration, split):
                splitter = in_either_style(function, f"the {split} of {self.name}")
                made = split_share(splitter, made, self.options, self.config, split, self.name)
            dtype = self.declaration.output_dtype(self.options, made.dtype)
            yield Lazy.constant(made, self.name).to(dtype or made.dtype)


def as_bound(weight: CallableWeight, adapter: OpenAdapter) -> Bound | None:
    """The weight's stored modules, with their shapes and no values. `None` if the adapter leaves them alone."""
    declaration = weight.declaration
    if not any(find_targets(adapter, stored, declaration) for stored, _ in weight.inputs):
        return None
    shapes = [_stored_shape(stored, each[0], adapter, declaration) for stored, each in weight.inputs]
    columns = next((shape[IN] for shape in shapes if shape and shape[IN]), None)
    parts = []
    for (stored, _), shape in zip(weight.inputs, shapes, strict=True):
        sizes = tuple(size for size in (*shape[:-1], (shape and shape[-1]) or columns) if size)
        if not shape or len(sizes) < len(shape):
            raise AdapterError(
                f"{adapter.name} adapts {weight.name}, but only its merge_fun can tell the shape of {stored.label()}. "
                "Declare its sizes in `split`, or merge the adapter with lora="
            )
        parts.append([bound_module(stored, Plain(Lazy.zeros(sizes, torch.float32), torch.float32))])
    return Bound(weight.name, declaration, weight.layer, parts, weight.stack)


def with_declared_axes(bound: Bound) -> Bound:
    """A `process_fun` that changes nothing leaves `split` to describe the stored tensor."""
    first, axes = bound.first, bound.declaration.axes
    if not bound.declaration.process_fun or axes is None or len(axes) != len(first.axes):
        return bound
    described = StoredModule(first.stored.names, first.stored.options, first.stored.info, bound.name, axes)
    return bound._replace(parts=[[first._replace(axes=sized_axes(described, first.content.shape))]])


def identity_checks(
    adapter: OpenAdapter, bound: Bound, options: LoadConfig, config: ModelConfig | None, steps: Collection[str] = _STEPS
) -> Iterator[IdentityCheck]:
    """For each of the weight's functions in these `steps`, where no `lora_` function stands in for it."""
    declaration, name = bound.declaration, bound.name

    def problem(function: str, step: str) -> str:
        return (
            f"{adapter.name} adapts {name}, and its factors cannot follow the {function} by themselves. Declare "
            f"lora_a_{step}_func and lora_b_{step}_func, declare `split` in place of it, or merge with lora="
        )

    for part in bound.modules:
        stored = part.stored
        updates = [update_of(t, part.content.shape) for t in factor_targets(adapter, stored, declaration)]
        if not (factors := [factor for update in updates for factor in (update.a, update.b)]):
            continue
        if "process" in steps and stored.info.merge_fun and stored.label() not in stored.names.checkpoint.pieces:
            each = factors if stored.experts is None else [factor.element(0) for factor in factors]
            yield IdentityCheck(partial(_on_one, stored.info.merge_fun), each, problem("merge_fun", "process"))
        if "process" in steps and declaration.process_fun:
            if len(bound.parts) > 1 or stored.experts is not None:
                raise AdapterError(problem("process_fun", "process"))
            yield IdentityCheck(partial(_on_one, declaration.process_fun), factors, problem("process_fun", "process"))
        if "split" in steps and (splitter := declaration.splitter):
            if len(bound.parts) > 1:
                raise AdapterError(problem("split_func", "split"))
            split = partial(split_share, splitter, options=options, config=config, function="split_func", name=name)
            yield IdentityCheck(split, factors, problem("split_func", "split"))


def plan_callable_factors(
    adapter: OpenAdapter, bound: Bound, mesh: Mesh, options: LoadConfig, config: ModelConfig | None
) -> Iterator[CallableFactors]:
    declaration = bound.declaration
    found = [
        [update_of(target, part.content.shape) for target in factor_targets(adapter, part.stored, declaration)]
        for part in bound.modules
    ]
    if not (updates := [update for own in found for update in own]):
        return
    if adapter.config.lora_bias or any(update.target.rows for update in updates):
        what = "has lora_bias for" if adapter.config.lora_bias else "has separate factors for the segments of"
        raise AdapterError(
            f"{adapter.name} {what} {bound.name}, for which its lora_ functions have no place. "
            "Declare its `split` and leave them out, or merge the adapter with lora="
        )
    lacking = [s for s in _STEPS if not all(getattr(declaration, f"lora_{f}_{s}_func") for f in _FACTORS)]
    if "split" in lacking and _is_sharded(declaration, mesh):
        raise AdapterError(
            f"{bound.name} is sharded by its `split`, which cannot tell how its lora_ functions lay factors out. "
            "Declare both lora_a_split_func and lora_b_split_func"
        )
    checks = list(identity_checks(adapter, bound, options, config, lacking))

    rank = max(update.target.entry.rank for update in updates)
    lead = max(updates, key=lambda update: abs(update.scale))
    a_list: list[Lazy] = []
    b_list: list[Lazy] = []
    for part, own in zip(bound.modules, found, strict=True):
        pairs = _zeros(part, rank, lead.a.dtype)
        for update in own:
            b = update.b if update.scale == lead.scale else scaled(update.b, update.scale / lead.scale)
            a, b = padded_to_rank(update.a, OUT, rank), padded_to_rank(b, IN, rank)
            if part.stored.experts is None and update.target.experts is None:
                pairs = [(a, b)]
            else:
                for n, expert in enumerate(update.target.experts or range(len(pairs))):
                    pairs[expert] = a.element(n), b.element(n)
        a_list += [a for a, _ in pairs]
        b_list += [b for _, b in pairs]
    experts = len(a_list) // len(bound.parts) if bound.first.stored.experts is not None else None
    scale, origin = adapter.weight * lead.scale, lead.target.origin
    yield CallableFactors(bound.name, declaration, (a_list, b_list), experts, scale, origin, checks, options, config)


def _zeros(part: BoundModule, rank: int, dtype: torch.dtype) -> list[tuple[Lazy, Lazy]]:
    """The factors of a module that is not adapted, or of each of its experts."""
    *batch, rows, columns = part.content.shape
    count, batch = (1, batch) if part.stored.experts is None else (len(part.stored.experts), [])
    return [(Lazy.zeros((*batch, rank, columns), dtype), Lazy.zeros((*batch, rows, rank), dtype))] * count


def _joined(tensors: list[torch.Tensor], factor: str, experts: int | None) -> torch.Tensor:
    """For a weight whose rows are joined: the A's one after another, and the B's along a diagonal."""
    if experts is not None:
        tensors = [torch.stack(tensors[start : start + experts]) for start in range(0, len(tensors), experts)]
    if factor == "b":
        rank, last = tensors[0].shape[IN], len(tensors) - 1
        tensors = [torch.nn.functional.pad(b, (n * rank, (last - n) * rank)) for n, b in enumerate(tensors)]
    return torch.cat(tensors, OUT)


def _is_sharded(declaration: Declaration, mesh: Mesh) -> bool:
    axes = declaration.axes or ()
    dims = [dim for axis in axes for dim in dims_of(axis)]
    return any(mesh.part(dim).size > 1 for dim in dims)


def _stored_shape(
    stored: StoredModule, first: CallableInput, adapter: OpenAdapter, declaration: Declaration
) -> tuple[int | None, ...]:
    """As [out, in], with `None` for a size that only the `merge_fun` of several pieces can tell."""
    batch: Shape = () if stored.experts is None else (len(stored.experts),)
    if len(first.pieces) == 1:
        turn = stored.info.merge_fun and stored.info.transposed
        return (*batch, *(first.pieces[0].transposed() if turn else first.pieces[0]).shape)
    known: Sequence[int | None] = [None] * len(first.pieces[0].shape)
    for target in find_targets(adapter, stored, declaration):
        parts = target.entry.parts
        if target.rows is None and target.window is None and A in parts and len(known) == 2:
            known = parts[B].shape[0], parts[A].shape[-1]
            known = known[::-1] if target.entry.is_embedding else known
        elif whole := parts.get(SAVED) or parts.get(BASE):
            known = whole.shape[::-1] if target.transposed else whole.shape
    declared = stored.shape or (*batch, *known)
    return tuple(size or other for size, other in zip(declared, (*batch, *known), strict=False))


def _on_one(function: Callable[[list[torch.Tensor]], torch.Tensor], tensor: torch.Tensor) -> object:
    return function([tensor])
