"""LoRA and rsLoRA, which differ only in their scale: W + scale * B @ A."""

from functools import partial

import torch

from weightlib import LoraWeight
from weightlib.lazy import Lazy
from weightlib.lora import BlockUpdate


class PlainLora(LoraWeight):
    # An adapter of trainable tokens alone is a LoRA with no factors.
    peft_types = ("LORA", "TRAINABLE_TOKENS")

    def merge(self, update: BlockUpdate, values: Lazy, original: Lazy) -> Lazy:
        if not self.quant.weight:
            return values
        return update.step("merge LoRA", partial(_add, update, self.quant.weight), values, any_device=True)


def _add(update: BlockUpdate, weight: float, _: object, *tiles: torch.Tensor) -> torch.Tensor:
    tile, b, a = tiles
    return update.added(tile, b, a, weight)
