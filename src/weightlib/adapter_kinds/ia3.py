"""IA3: a trained factor for each output of a module, or for each input of a feed-forward one."""

from functools import partial

import torch

from weightlib import LoraWeight
from weightlib.lazy import Lazy
from weightlib.lora import BlockUpdate
from weightlib.quant import IN, OUT

_FACTORS = "ia3_l"


class Ia3(LoraWeight):
    peft_types = ("IA3",)
    accepted_options = ("feedforward_modules", "init_ia3_weights")
    has_a_and_b = False
    tensor_names = (_FACTORS,)

    def merge(self, update: BlockUpdate, values: Lazy, original: Lazy) -> Lazy:
        factors = update.operand(_FACTORS, *((1, IN) if _scales_inputs(update) else (OUT, 1)))
        if not self.quant.weight:
            return values
        return update.step("merge IA3", partial(_multiply, self.quant.weight), values, factors, any_device=True)

    def merge_bias(self, update: BlockUpdate, values: Lazy) -> Lazy:
        return values if _scales_inputs(update) else self.merge(update, values, values)


def _scales_inputs(update: BlockUpdate) -> bool:
    """The factors' shape shows which modules `feedforward_modules` named."""
    return (update.stored_shape(_FACTORS) or ())[1:] != (1,)


def _multiply(weight: float, _: object, tile: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    factors = factors.to(torch.promote_types(tile.dtype, torch.float32))
    return tile * (factors if weight == 1 else 1 + weight * (factors - 1))
