"""The quantized samples, and their producers' own values."""

import hashlib
import json

import torch
from safetensors.torch import load_file

from tests.support.samples import DATA, sample

#: Kept in the repository. To save room, the producer's values are kept as digests.
SMALL = sorted(f"quant/{path.parent.name}" for path in (DATA / "quant").glob("*/expected.json"))
FULL = [
    "awq-gemm-int4",
    "awq-gemm-int4-autoawq",
    "bnb-nf4-dq",
    "ct-fp8-dynamic",
    "ct-fp8-static",
    "ct-fp8-static-mixtral",
    "ct-mxfp4",
    "ct-nvfp4",
    "ct-w4a16-actorder",
    "ct-w4a16-asym",
    "ct-w4a16-sym",
    "ct-w8a8-int8",
    "fp8-block-autoround",
    "fp8-block-edge-autoround",
    "fp8-block-qwen3moe-autoround",
    "fp8-block-transformers",
    "gptq-int4-asym",
    "gptq-int4-asym-edge",
    "gptq-int4-descact",
    "gptq-int4-qwen3moe",
    "gptq-int4-sym",
    "gptq-int8",
    "gptq-v2-int4-asym",
]


def digest(tensor):
    """Of the values, whatever the sign of a zero."""
    return hashlib.sha256((tensor.float().contiguous() + 0.0).numpy().tobytes()).hexdigest()


def producer_values(name, weights):
    """The producer's values by module. `weights` is the whole model, whose values must match any digests."""
    if name in FULL:
        tensors = load_file(sample(f"_expected/{name}.safetensors"))
        return {key.removesuffix(".weight"): tensor for key, tensor in tensors.items()}
    expected = json.loads((sample(name) / "expected.json").read_text())
    values = {module: weights.dequantize(module, getattr(torch, expected["dtype"])) for module in expected["sha256"]}
    assert {module: digest(tensor) for module, tensor in values.items()} == expected["sha256"]
    return values


def parts_of(name):
    """A sample's tensors and config, to be changed and saved elsewhere."""
    folder = sample(name)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
