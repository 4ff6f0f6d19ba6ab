"""Recognizes MLX's quantized weights, which no format reads and no `quant_method` names."""

import torch

from weightlib.checkpoint import Checkpoint
from weightlib.errors import QuantError


def is_mlx(checkpoint: Checkpoint) -> bool:
    words = (name for name, tensor in checkpoint.tensors.items() if tensor.dtype == torch.uint32)
    return any(f"{name.removesuffix('weight')}scales" in checkpoint for name in words)


def mlx_refusal(source: str) -> QuantError:
    return QuantError(
        f"{source} holds weights that MLX has quantized, which weightlib does not decode. Use the model that they "
        "were converted from, or undo it with `mlx_lm.convert --dequantize`; family='none' loads them as stored"
    )
