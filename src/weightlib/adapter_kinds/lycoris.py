"""LoHa and LoKr, which add an elementwise product or a Kronecker product of two matrices."""

from functools import partial, reduce

import torch

from weightlib import LoraWeight
from weightlib.lazy import Lazy
from weightlib.lora import BlockUpdate
from weightlib.quant import IN, OUT

#: Besides alpha, these only bear on training and on convolutions.
_OPTIONS = ("alpha", "rank_dropout", "rank_dropout_scale", "module_dropout", "use_effective_conv2d")


class LoHa(LoraWeight):
    peft_types = ("LOHA",)
    accepted_options = _OPTIONS
    has_a_and_b = False
    tensor_names = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")

    def merge(self, update: BlockUpdate, values: Lazy, original: Lazy) -> Lazy:
        axes = [(OUT, update.rank), (update.rank, IN)] * 2
        factors = [update.operand(name, *own) for name, own in zip(self.tensor_names, axes, strict=True)]
        if not self.quant.weight:
            return values
        add = partial(_add_hadamard, self.quant.weight * update.scale)
        return update.step("merge LoHa", add, values, *factors, any_device=True)


class LoKr(LoraWeight):
    peft_types = ("LOKR",)
    # The tensors show how a module was decomposed.
    accepted_options = (*_OPTIONS, "decompose_both", "decompose_factor")
    has_a_and_b = False
    tensor_names = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b")

    def merge(self, update: BlockUpdate, values: Lazy, original: Lazy) -> Lazy:
        (rows, columns), (outputs, inputs) = _outer_shape(update), update.shape
        update.require(
            rows > 0 < columns and outputs % rows == inputs % columns == 0,
            f"its lokr_w1 is missing, or does not divide a module of shape {[outputs, inputs]}. "
            "Check that it is complete, and was trained on this model",
        )
        outer = _factors(update, "lokr_w1", rows, columns)
        inner = _factors(update, "lokr_w2", outputs // rows, inputs // columns)
        factors = [update.operand(name, *shape) for name, shape in (outer | inner).items()]
        if not self.quant.weight:
            return values
        add = partial(_add_kronecker, self.quant.weight * update.scale, len(outer))
        return update.step(
            "merge LoKr", add, values, update.indices(OUT), update.indices(IN), *factors, any_device=True
        )


def _outer_shape(update: BlockUpdate) -> tuple[int, int]:
    whole = update.stored_shape("lokr_w1")
    left, right = (whole or update.stored_shape(f"lokr_w1_{half}") or (0,) for half in "ab")
    return left[0], right[-1]


def _factors(update: BlockUpdate, name: str, rows: int, columns: int) -> dict[str, tuple[int, int]]:
    """Either side of the product is stored whole, or as a pair of low rank."""
    if update.stored_shape(name) is not None:
        return {name: (rows, columns)}
    return {f"{name}_a": (rows, update.rank), f"{name}_b": (update.rank, columns)}


def _add_hadamard(scale: float, _: object, tile: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
    b1, a1, b2, a2 = _widened(tile, factors)
    return (b1 @ a1).mul_(b2 @ a2).mul_(scale).add_(tile)


def _add_kronecker(scale: float, split: int, _: object, *tiles: torch.Tensor) -> torch.Tensor:
    tile, rows, columns, *factors = tiles
    wide = _widened(tile, tuple(factors))
    outer, inner = reduce(torch.matmul, wide[:split]), reduce(torch.matmul, wide[split:])
    height, width = inner.shape
    product = outer.index_select(1, columns // width).index_select(0, rows // height)
    return product.mul_(inner.index_select(1, columns % width).index_select(0, rows % height)).mul_(scale).add_(tile)


def _widened(tile: torch.Tensor, factors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    return [factor.to(torch.promote_types(tile.dtype, torch.float32)) for factor in factors]
