"""A rank's share of an adapter's factors, kept apart from the weights, for serving many adapters at once."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from weightlib.checkpoint import Checkpoint
from weightlib.errors import AdapterError, Problems, UnknownNameError, did_you_mean
from weightlib.lazy.tensor import Lazy
from weightlib.lora.factors import check_finite
from weightlib.lora.keys import TOKENS
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.option import as_adapter, open_adapter
from weightlib.lora.replacements import replacements
from weightlib.lora.targets import find_targets, tied_target
from weightlib.planner import layouts
from weightlib.planner.binding import Bound, Held
from weightlib.planner.blueprint import Blueprint
from weightlib.planner.callables import Opaque
from weightlib.planner.lora_factors import PlannedFactors, cut_factors
from weightlib.planner.planner import Planner
from weightlib.runtime.executor import Executor
from weightlib.splits import Mesh


@dataclass(frozen=True)
class LoraFactors:
    """Adds `scale * b @ a` to the `rows` of this rank's [out, in] weight. Stacked experts lead each tensor."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    rows: slice
    #: With `lora_bias`, `scale * bias` is added to the same outputs, wherever the module's own bias would be.
    bias: torch.Tensor | None = None


@dataclass(frozen=True, eq=False, repr=False)
class LoraShare(Mapping[str, Mapping[str, LoraFactors]]):
    """One rank's factors by module, then by segment: "q", "gate" and so on, or "" for all of a module's rows."""

    _modules: Mapping[str, Mapping[str, LoraFactors]]
    #: By name, the tensors that take the place of the base's while this adapter is in use.
    replaced: Mapping[str, torch.Tensor]
    #: This rank's token ids in the adapter's vocabulary, which a replaced embedding may have resized.
    vocab: range = range(0)

    def __getitem__(self, module: str) -> Mapping[str, LoraFactors]:
        if module not in self._modules:
            raise UnknownNameError(
                f"the adapter has no factors for {module} on this rank{did_you_mean(str(module), self._modules)}"
            )
        return self._modules[module]

    def __contains__(self, module: object) -> bool:
        return module in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def __repr__(self) -> str:
        return f"<LoraShare: factors for {len(self)} modules, {len(self.replaced)} replaced tensors>"


class UnmergedPlan:
    """What one rank reads of one adapter."""

    def __init__(self, adapter: OpenAdapter, planner: Planner) -> None:
        """`planner` has had every weight added, with `adapter` among its wrappers."""
        planner.check_splits()
        self._adapter, self._options = adapter, planner.options
        self._factors: list[PlannedFactors] = []
        self._replaced = Blueprint(self._options)
        problems = Problems()
        for weight in planner.kept:
            with problems.collect():
                if isinstance(weight, Opaque):
                    self._refuse_opaque(weight)
                else:
                    mesh = planner.mesh(weight.layer)
                    self._factors += cut_factors(adapter, weight, mesh, self._options)
                    self._add_replaced(weight, mesh)
        problems.raise_any()

    def run(self, executor: Executor, vocab: range = range(0)) -> LoraShare:
        values = [value.to(self._options.dtype or value.dtype) for pair in self._factors for value in pair.values]
        tensors = iter(executor.tensors(values, self._options.device))
        modules: dict[str, dict[str, LoraFactors]] = {}
        for pair in self._factors:
            a, b, *bias = own = [next(tensors) for _ in pair.values]
            if not a.is_meta:
                check_finite(pair.target.origin, *own)
            modules.setdefault(pair.module, {})[pair.segment] = LoraFactors(a, b, pair.scale, pair.rows, *bias)
        return LoraShare(modules, self._replaced.run(executor).tensors, vocab)

    def _add_replaced(self, bound: Bound, mesh: Mesh) -> None:
        parts = bound.held
        fractions = [self._fraction_replaced(bound, part) for part in parts]
        if not any(fractions):
            return
        is_fused, is_patchy = self._options.layout == "fused", any(0 < fraction < 1 for fraction in fractions)
        replaced = [part for part, fraction in zip(parts, fractions, strict=True) if fraction]
        if is_patchy or (is_fused and not all(fractions)):
            remedy = "Merge the adapter with lora=" + ", or pass layout='checkpoint'" * (not is_patchy)
            raise AdapterError(
                f"{self._adapter.name} replaces only a part of {bound.name}, in {replaced[0].stored.label()}, "
                f"so it cannot be returned without the base. {remedy}"
            )
        if is_fused:
            share = layouts.fused(bound, mesh, self._options)
        else:
            share = layouts.as_stored(bound._replace(parts=[[part] for part in replaced]), mesh, self._options)
        self._replaced.outputs.update((output.name, output) for output in share.outputs)

    def _fraction_replaced(self, bound: Bound, part: Held) -> float:
        targets = find_targets(self._adapter, part.stored, bound.declaration)
        replaced = replacements(targets, tied_target(self._adapter, part.stored))
        whole = Lazy.zeros(part.content.shape, torch.uint8)
        return sum(target.block(whole).nbytes for target, _ in replaced) / max(whole.nbytes, 1)

    def _refuse_opaque(self, weight: Opaque) -> None:
        if any(find_targets(self._adapter, stored, weight.declaration) for stored, _ in weight.inputs):
            raise AdapterError(
                f"{self._adapter.name} adapts {weight.name}, whose merge_fun, process_fun or split_func needs whole "
                "weights and cannot be applied to factors. Declare its `split` instead, or merge with lora="
            )


def open_unmerged(checkpoint: Checkpoint, named: object) -> OpenAdapter:
    """The adapter of this name in the checkpoint; or `named` as a source."""
    if isinstance(named, str):
        if named in checkpoint.adapters:
            named = checkpoint.adapters[named]
        elif "/" not in named and not os.path.exists(named):
            raise AdapterError(
                f"{checkpoint.name} has no adapter named {named!r}{did_you_mean(named, checkpoint.adapters)}. "
                "Register it with checkpoint.add_adapter(name, source), or pass its path"
            )
    adapter = open_adapter(as_adapter(named))
    adapter.merges = False
    refused = list(adapter.config.special)
    if any(TOKENS in entry.parts for entry in adapter.entries):
        refused.append("trainable_token_indices")
    if refused:
        raise AdapterError(
            f"{adapter.name} has {' and '.join(refused)}, which A, B and a scale cannot express without the base "
            "weights. Merge it with lora="
        )
    return adapter
