"""LoRA and rsLoRA, which differ only in their scale: W + scale * B @ A."""

from functools import partial

import torch

from weightlib.lazy.steps import Box
from weightlib.lazy.tensor import Lazy
from weightlib.lora.factors import Update, add_product
from weightlib.lora.targets import Origin
from weightlib.lora.variant import LoraWeight


class PlainLora(LoraWeight):
    # An adapter of trainable tokens alone is a LoRA with no factors.
    peft_types = ("LORA", "TRAINABLE_TOKENS")

    def merge(self, update: Update, values: Lazy, original: Lazy) -> Lazy:
        if not self.quant.weight:
            return values
        add = partial(_add, update.target.origin, self.quant.weight * update.scale)
        return update.step("merge LoRA", add, values, any_device=True)


def _add(origin: Origin, scale: float, _: Box, tile: torch.Tensor, b: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    return add_product(origin, scale, tile, b, a)
