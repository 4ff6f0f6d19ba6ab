"""Reading and editing saved checkpoints without weightlib."""

import json

from safetensors.torch import load_file

import weightlib as wl
from tests.support.tiny import assert_same


def read(folder):
    """A checkpoint's tensors and its config."""
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def in_memory(tensors, config):
    return wl.open_checkpoint(tensors, config=config)


def assert_same_fused(source, expected, **options):
    """Two checkpoints give the last of two ranks the same fused tensors."""
    options = {"layout": "fused", "tp_size": 2, "tp_rank": 1} | options
    assert_same(wl.load(source, **options), wl.load(expected, **options))
