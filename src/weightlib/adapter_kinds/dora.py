"""DoRA: each output of V = W + scale * B @ A is rescaled to a trained length."""

from functools import partial

import torch

from weightlib import LoraWeight
from weightlib.lazy import Lazy
from weightlib.lora import BlockUpdate
from weightlib.quant import IN, OUT

_MAGNITUDE = "lora_magnitude_vector"


class Dora(LoraWeight):
    peft_types = ("LORA",)
    options = ("use_dora",)
    tensor_names = (_MAGNITUDE,)

    def merge(self, update: BlockUpdate, values: Lazy, original: Lazy) -> Lazy:
        lengths = update.operand(_MAGNITUDE, OUT)
        if not self.quant.weight:
            return values
        rescale, before = partial(_rescale, update, self.quant.weight), [] if original is values else [original]
        return update.step("merge DoRA", rescale, values, lengths, *before, reduces=(IN,), any_device=True)


def _rescale(update: BlockUpdate, weight: float, _: object, *tiles: torch.Tensor) -> torch.Tensor:
    tile, b, a, lengths, *before = tiles
    merged = update.added(tile, b, a)
    # As in PEFT, earlier adapters take no part in the norm.
    direction = update.added(before[0], b, a) if before else merged
    norms = torch.linalg.vector_norm(direction, dim=IN, keepdim=True)
    update.require(
        norms.all(), "it leaves an output all zero, which DoRA cannot rescale. Check that it was trained on this model"
    )
    merged *= lengths.unsqueeze(IN) / norms
    return merged if weight == 1 else torch.lerp(tile.to(merged.dtype), merged, weight)
