"""The worked example of docs/adding-a-format.md, installed as a package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import weightlib as wl
from tests.support import tiny

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = DOCS / "examples" / "format_plugin"
COMPARE = """
import sys, torch, weightlib as wl

packed, plain = sys.argv[1:]
for layout in ("checkpoint", "fused"):
    for rank in range(2):
        options = {"layout": layout, "tp_size": 2, "tp_rank": rank, "pad": True}
        weights, expected = wl.load(packed, **options), wl.load(plain, **options)
        assert len(weights.quant) == (8 if layout == "fused" else 14)
        for module in weights.quant:
            assert torch.equal(weights.dequantize(module), expected.dequantize(module)), module
try:
    wl.plan(packed, tp_size=4)
except wl.SplitError as error:
    print(error)
"""


def test_the_page_shows_the_example():
    assert (EXAMPLE / "weightlib_ternary.py").read_text() in (DOCS / "adding-a-format.md").read_text()


def test_an_installed_format_splits_with_no_split_code(tmp_path):
    config = tiny.llama_config(intermediate_size=64)
    packed, plain = tiny.llama_tensors(config), tiny.llama_tensors(config)
    for name in [name for name in plain if name.endswith("proj.weight")]:
        weight = packed.pop(name)
        trits, scales = (10 * weight).round().clamp(-1, 1), weight[:, ::16].abs()
        plain[name] = trits * scales.repeat_interleave(16, 1)
        fields = (trits + 1).unflatten(1, (-1, 4)) * torch.tensor([1, 4, 16, 64])
        packed[name.replace("weight", "trits")] = fields.sum(2).to(torch.uint8)
        packed[name.replace("weight", "scales")] = scales
    quant = {"quantization_config": {"quant_method": "ternary", "group_size": 16}}
    folders = tiny.save(tmp_path / "packed", packed, config | quant), tiny.save(tmp_path / "plain", plain, config)
    with pytest.raises(wl.QuantError, match="unknown quantization format 'ternary'"):
        wl.plan(folders[0])

    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    run = subprocess.run([sys.executable, "-c", COMPARE, *folders], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "whole quantization groups of 16" in run.stdout
