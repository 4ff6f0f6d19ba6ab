"""The root of the adapter variants."""

from functools import partial
from typing import Any, ClassVar, TypeGuard

import torch

from weightlib.lazy.geometry import elementwise
from weightlib.lazy.steps import Box, Operand, Result, Step
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.lora.adapter_config import AdapterConfig
from weightlib.lora.factors import BlockUpdate, accumulator, bias_update, check_fits, update_of
from weightlib.lora.keys import B_BIAS, BASE, SAVED, TOKENS, A, B
from weightlib.lora.open_adapter import AdapterVariant, OpenAdapter
from weightlib.lora.replacements import HEAD, read_replaced, unpacked
from weightlib.lora.targets import Origin, Target, find_targets, tied_target
from weightlib.weights.contents import Packed, Plain
from weightlib.weights.declaration import Declaration
from weightlib.weights.module import Leaf
from weightlib.weights.stored import StoredModule


class LoraWeight(AdapterVariant):
    """A weight with an adapter merged in. A subclass names the `options` that it implements, and has a `merge`.

    Names, layouts, replaced modules and biases are dealt with here. Several adapters nest, the first innermost.

    Private: `read`, `pieces`, `applied_later`, `stored_as`.
    """

    #: The `peft_type` values that it reads.
    peft_types: ClassVar[tuple[str, ...]] = ()
    #: The options of adapter_config.json that select it. It serves adapters that set all of these and no other.
    options: ClassVar[tuple[str, ...]] = ()
    #: The options that it reads, or knows to be harmless, and that may or may not be set.
    accepted_options: ClassVar[tuple[str, ...]] = ()
    #: Whether each adapted module has a `lora_A` and a `lora_B`.
    has_a_and_b: ClassVar[bool] = True
    #: What its tensors for a module are called, other than `lora_A` and `lora_B`.
    tensor_names: ClassVar[tuple[str, ...]] = ()

    #: The adapter. A variant reads its `weight`, and the values of its `options` in `config.special`.
    quant: OpenAdapter

    @classmethod
    def support(cls, quant: Any, info: Leaf) -> bool:
        return isinstance(quant, OpenAdapter) and implements(cls, quant.config)

    def merge(self, update: BlockUpdate, values: Lazy, original: Lazy) -> Lazy:
        """`values` with `update` applied, in at least float32. `original` is the same block before any update."""
        raise NotImplementedError

    def merge_bias(self, update: BlockUpdate, values: Lazy) -> Lazy:
        """For a kind that changes an adapted module's bias. `values` is that bias, as a matrix of one column."""
        return values

    def read(self, stored: StoredModule) -> Plain | Packed:
        adapter: object = self.quant
        if not isinstance(adapter, OpenAdapter):
            return self.info.read(stored)  # A plugin's own object selected it, so there is nothing to merge.
        targets = factor_targets(adapter, stored, self.declaration)
        with adapter.reporting(target.entries for target in targets):
            is_first = not _is_merged(self.info)
            content = self._original(stored) if is_first else self.info.read(stored)
            original = self._original(stored) if targets and not is_first else content
            for target in targets:
                update = update_of(target, content.shape)
                if adapter.merges:
                    plain, before = unpacked(content, target), unpacked(original, target)
                    values = target.block(plain.values)
                    merged = self.merge(update, values, values if is_first else target.block(before.values))
                    content = plain._replace(values=target.pasted(plain.values, merged))
                elif adapter.config.lora_bias:
                    bias_of(target, content.shape[:-1])
        if adapter.merges and adapter.config.lora_bias and isinstance(content, Plain):
            for target in _bias_targets(adapter, stored, self.declaration):
                if B_BIAS not in target.entry.parts:
                    continue
                biased = _with_bias(target.block(content.values), bias_of(target, content.shape), target)
                content = content._replace(values=target.pasted(content.values, biased))
        if adapter.merges and type(self).merge_bias is not LoraWeight.merge_bias and isinstance(content, Plain):
            content = content._replace(values=self._merged_bias(stored, content.values))
        return content

    def applied_later(self, stored: StoredModule) -> list[Lazy]:
        adapter: object = self.quant
        targets = find_targets(adapter, stored, self.declaration) if isinstance(adapter, OpenAdapter) else []
        known = (*self.tensor_names, A, B, SAVED, BASE, TOKENS)
        own = [target.part(name) for target in targets for name in known if name in target.entry.parts]
        return [*self.info.applied_later(stored), *own]

    def _merged_bias(self, stored: StoredModule, values: Lazy) -> Lazy:
        last = len(values.shape)
        for target in _bias_targets(self.quant, stored, self.declaration):
            if target.entry.has_factors and last == 1 + target.per_expert:
                column = self.merge_bias(bias_update(target, values.shape), target.block(values).unsqueeze(last))
                values = target.pasted(values, column.permuted((last, *range(last))).element(0))
        return values

    def _original(self, stored: StoredModule) -> Plain | Packed:
        """Every adapter's replacements come before any adapter's factors, so their order does not matter."""
        if _is_merged(self.info):
            return self.info._original(stored)
        return read_replaced(self.info, stored, self.quant.peers)


def _is_merged(weight: Leaf) -> TypeGuard[LoraWeight]:
    return isinstance(weight, LoraWeight) and isinstance(weight.quant, OpenAdapter)


def implements(variant: type[LoraWeight], config: AdapterConfig) -> bool:
    selecting = config.special.keys() - variant.accepted_options
    return config.peft_type.upper() in variant.peft_types and selecting == set(variant.options)


def factor_targets(adapter: OpenAdapter, stored: StoredModule, declaration: Declaration) -> list[Target]:
    """The blocks of `stored` that the adapter has factors for."""
    kind = adapter.config.kind
    signs = {A} if kind.has_pair else set(kind.others)
    targets = [t for t in find_targets(adapter, stored, declaration) if not signs.isdisjoint(t.entry.parts)]
    if not targets and adapter.config.ensure_weight_tying and declaration.name == HEAD:
        tied = tied_target(adapter, stored)
        return [tied] if tied and not signs.isdisjoint(tied.entry.parts) else []
    return targets


def bias_of(target: Target, whole: Shape) -> Lazy:
    """The bias of the target's B, for a module whose own bias has the shape `whole`."""
    bias, expected = target.part(B_BIAS), target.entry_shape(whole)
    if bias.shape != expected:
        raise target.misfit(B_BIAS, expected[target.per_expert :])
    return target.in_block(bias)


def _bias_targets(adapter: OpenAdapter, stored: StoredModule, declaration: Declaration) -> list[Target]:
    if not stored.template.endswith((".bias", ".in_proj_bias")):
        return []
    return find_targets(adapter, stored, declaration, of_weight=True)


def _with_bias(values: Lazy, bias: Lazy, target: Target) -> Lazy:
    scale, dtype = target.adapter.weight * target.entry.scale, accumulator(values.dtype)
    add = partial(_add_bias, target.origin, scale)
    geometry = elementwise(len(values.shape))
    operands = [Operand(values, geometry), Operand(bias, geometry)]
    return Step("merge lora_bias", values.shape, operands, [Result(dtype, geometry)], add, any_device=True).outputs()[0]


def _add_bias(origin: Origin, scale: float, _: Box, base: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    check_fits(origin, scale, change)
    dtype = accumulator(base.dtype)
    return torch.add(base.to(dtype), change.to(dtype), alpha=scale)
