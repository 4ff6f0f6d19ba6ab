"""LoRA and rsLoRA, which differ only in their scale: W + scale * B @ A."""

import torch

from weightlib.lazy.steps import Box
from weightlib.lazy.tensor import Lazy
from weightlib.lora.factors import Update
from weightlib.lora.variant import LoraWeight


class PlainLora(LoraWeight):
    # An adapter of trainable tokens alone is a LoRA with no factors.
    peft_types = ("LORA", "TRAINABLE_TOKENS")

    def merge(self, update: Update, values: Lazy, original: Lazy) -> Lazy:
        weight = self.quant.weight
        if not weight:
            return values

        def add(_: Box, tile: torch.Tensor, b: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
            return update.added(tile, b, a, weight)

        return update.step("merge LoRA", add, values)
