"""DoRA: each output of V = W + scale * B @ A is rescaled to a trained length."""

from functools import partial

import torch

from weightlib.errors import AdapterError
from weightlib.lazy.flags import holds
from weightlib.lazy.geometry import IN, OUT, Along, elementwise
from weightlib.lazy.steps import Box, Operand
from weightlib.lazy.tensor import Lazy
from weightlib.lora.factors import Update, add_product, check_finite
from weightlib.lora.targets import Origin
from weightlib.lora.variant import LoraWeight

_MAGNITUDE = "lora_magnitude_vector"


class Dora(LoraWeight):
    peft_types = ("LORA",)
    options = ("use_dora",)
    tensors = (_MAGNITUDE,)

    def merge(self, update: Update, values: Lazy, original: Lazy) -> Lazy:
        target, weight = update.target, self.quant.weight
        outputs, inputs = (IN, OUT) if update.turned else (OUT, IN)
        magnitude = target.part(_MAGNITUDE)
        if magnitude.shape != (expected := (*values.shape[:-2], values.shape[outputs])):
            raise target.misfit(_MAGNITUDE, expected[-1:])
        if not weight:
            return values
        rescale = partial(_rescale, target.origin, update.scale, weight, inputs)
        more = [Operand(magnitude if update.turned else target.in_block(magnitude), (Along(outputs),))]
        if original is not values:
            more.append(Operand(original, elementwise(2)))
        return update.step("merge DoRA", rescale, values, *more, reduces=(inputs,), any_device=True)


def _rescale(origin: Origin, scale: float, weight: float, inputs: int, _: Box, *tiles: torch.Tensor) -> torch.Tensor:
    tile, b, a, lengths, *before = tiles
    check_finite(origin, lengths)
    merged = add_product(origin, scale, tile, b, a)
    # As in PEFT, earlier adapters take no part in the norm.
    direction = add_product(origin, scale, before[0], b, a) if before else merged
    norms = torch.linalg.vector_norm(direction, dim=inputs, keepdim=True)
    if not holds(norms.all()):
        raise AdapterError(
            f"{origin.adapter} leaves an output of {origin.module} all zero, which DoRA cannot "
            "rescale. Check that the adapter was trained on this model"
        )
    merged *= lengths.unsqueeze(inputs) / norms
    return merged if weight == 1 else torch.lerp(tile.to(merged.dtype), merged, weight)
