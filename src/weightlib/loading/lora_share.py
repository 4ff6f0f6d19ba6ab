"""A rank's share of an adapter's factors, kept apart from the weights, for serving many adapters at once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from weightlib.errors import UnknownNameError, did_you_mean
from weightlib.loading.new_tensors import load_new
from weightlib.lora.factors import check_finite
from weightlib.planner.unmerged import UnmergedPlan
from weightlib.runtime.executor import Executor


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


def load_share(plan: UnmergedPlan, executor: Executor) -> LoraShare:
    options = plan.replaced.config
    for check in plan.identity_checks:
        check.run(executor)
    values = [value.to(options.dtype or value.dtype) for pair in plan.factors for value in pair.values]
    tensors = iter(executor.tensors(values, options.device))
    modules: dict[str, dict[str, LoraFactors]] = {}
    for pair in plan.factors:
        a, b, *bias = own = [next(tensors) for _ in pair.values]
        if not a.is_meta:
            check_finite(pair.target.origin, *own)
        modules.setdefault(pair.module, {})[pair.segment] = LoraFactors(a, b, pair.scale, pair.rows, *bias)
    for made in plan.callable_factors:
        a, b = executor.tensors(list(made.run(executor)), options.device)
        modules[made.module] = {"": LoraFactors(a, b, made.scale, slice(None))}
    return LoraShare(modules, load_new(plan.replaced, executor).tensors, plan.replaced.share.vocab)
