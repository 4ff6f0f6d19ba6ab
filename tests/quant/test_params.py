"""Servers choose kernels by these keys, and pre-sharded files store them, so they are kept for good."""

import pickle
import re
from pathlib import Path

import pytest

import weightlib as wl

ROOT = Path(__file__).parent.parent.parent
SAMPLES = sorted(path for path in (ROOT / "tests/data/quant").iterdir() if (path / "config.json").exists())
KEYS = {
    "gptq": "bits group_size sym desc_act checkpoint_format",
    "awq": "bits group_size zero_point",
    "fp8": "strategy weight_block_size activation_scheme scale_fmt scale_name",
    "compressed-tensors": "format bits type symmetric strategy group_size block_structure actorder input_activations",
    "modelopt": "quant_algo group_size",
    "bitsandbytes": "bits quant_type blocksize",
    "quark": "dtype qscheme group_size block_size scale_format scale_name zero_point input_tensors",
    "torchao": "dtype block_size zero_point",
}


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda path: path.name)
def test_a_formats_keys_are_the_documented_ones_and_survive_pickling(folder):
    manual, quant = (ROOT / "docs/quantization.md").read_text().partition("### Parameters")[2], wl.plan(folder).quant
    assert quant == wl.load(folder).quant
    for module in quant.values():
        keys = set(KEYS[module.format].split()) - ({"blocksize"} if folder.name == "bnb-int8" else set())
        assert module.params.keys() - {"nested_blocksize", "nested_offset"} == keys
        row = re.search(rf"(?m)^\| `{module.format}` \|.*", manual)[0]
        assert all(f"`{key}`" in row for key in module.params)
        assert module.segments == {"": module.shape[-2]}
        sent = pickle.loads(pickle.dumps(module))
        assert (sent.format, sent.params, sent.shape) == (module.format, module.params, module.shape)
