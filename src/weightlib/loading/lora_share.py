"""A rank's share of an adapter's factors, kept apart from the weights, for serving many adapters at once."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch

from weightlib.errors import UnknownNameError, WeightlibError, did_you_mean
from weightlib.loading.new_tensors import load_new
from weightlib.lora.factors import check_finite
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.unmerged import UnmergedPlan
from weightlib.runtime.executor import Executor
from weightlib.weights.stored import same_bits


@dataclass(frozen=True)
class LoraFactors:
    """Adds `scale * b @ a` to the `rows` of this rank's [out, in] weight. Stacked experts lead each tensor.

    Where a declaration's `lora_` functions make the factors, they are as those return them.
    """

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


#: By module, then by segment.
Factors: TypeAlias = dict[str, dict[str, LoraFactors]]


def read_factors(plan: UnmergedPlan, executor: Executor) -> Factors:
    options = plan.replaced.config
    for check in plan.identity_checks:
        check.run(executor)
    values = [value.to(options.dtype or value.dtype) for pair in plan.factors for value in pair.values]
    tensors = iter(executor.tensors(values, options.device))
    modules: Factors = {}
    for pair in plan.factors:
        a, b, *bias = own = [next(tensors) for _ in pair.values]
        if not a.is_meta:
            check_finite(pair.target.origin, *own)
        modules.setdefault(pair.module, {})[pair.segment] = LoraFactors(a, b, pair.scale, pair.rows, *bias)
    for made in plan.callable_factors:
        a, b = executor.tensors(list(made.run(executor)), options.device)
        modules[made.module] = {"": LoraFactors(a, b, made.scale, slice(None))}
    return modules


def read_replacements(plan: UnmergedPlan, base: Callable[[], RankPlan], executor: Executor) -> dict[str, torch.Tensor]:
    """The tensors that the adapter replaces, less those that equal the base's: PEFT saves embeddings just in case."""
    replaced = load_new(plan.replaced, executor).tensors
    if not replaced or plan.replaced.config.device.type == "meta":
        return replaced
    try:
        changed = _changed(replaced, base(), executor)
    except WeightlibError:
        # Nothing else needs the base's data, which a server may no longer have. A spare replacement does no harm.
        return replaced
    return {name: tensor for name, tensor in replaced.items() if name in changed}


def _changed(replaced: Mapping[str, torch.Tensor], base: RankPlan, executor: Executor) -> set[str]:
    changed = set()
    for name, tensor in replaced.items():
        stored = base.outputs.get(base.ties.aliases.get(name, name))
        # A packed module's components only make sense together.
        is_alike = stored and not stored.packed and (stored.shape, stored.dtype) == (tensor.shape, tensor.dtype)
        if not (stored and is_alike and same_bits(executor.tensors([stored.value], tensor.device)[0], tensor)):
            changed.add(name)
    # A server that is given only one of a tied pair would use it for both.
    for tied in (*base.ties.aliases.items(), *base.ties.copies.items()):
        if changed.intersection(tied):
            changed.update(tied)
    return changed
