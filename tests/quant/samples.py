"""The quantized samples, and their producers' own values."""

import hashlib
import json

import torch
from safetensors.torch import load_file

from tests.support.samples import DATA, QUANTIZED, sample

#: Kept in the repository. To save room, the producer's values are kept as digests.
SMALL = sorted(f"quant/{path.parent.name}" for path in (DATA / "quant").glob("*/expected.json"))
FULL = QUANTIZED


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
