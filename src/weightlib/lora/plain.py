"""LoRA and rsLoRA, which differ only in their scale: W + scale * B @ A."""

import torch

from weightlib.planning.geometry import elementwise
from weightlib.planning.lazy import Lazy
from weightlib.planning.steps import Box, Result, Step
from weightlib.weights.adapter_factors import Update, accumulator
from weightlib.weights.lora import LoraWeight


class PlainLora(LoraWeight):
    # An adapter of trainable tokens alone is a LoRA with no factors.
    peft_types = ("LORA", "TRAINABLE_TOKENS")

    def merge(self, update: Update, values: Lazy, original: Lazy) -> Lazy:
        weight = self.quant.weight
        if not weight:
            return values

        def add(_: Box, tile: torch.Tensor, b: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
            return update.added(tile, b, a, weight)

        results = [Result(accumulator(values.dtype), elementwise(2))]
        step = Step("merge LoRA", values.shape[-2:], update.operands(values), results, add, batch=values.shape[:-2])
        return step.outputs()[0]
