"""The ways in which released encoders differ from what transformers saves today."""

import pytest
import torch

import weightlib as wl
from tests.support.tiny import assert_same
from tests.zoo.building import TinyModel


def _tensorflow_names(name):
    return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")


@pytest.mark.parametrize("respell", [_tensorflow_names, lambda name: name.removeprefix("bert.")])
def test_an_older_save_gives_the_same_share(respell):
    model = TinyModel("bert:PreTraining")
    tensors = model.stored | {"bert.embeddings.position_ids": torch.arange(256)[None]}
    tensors = {respell(name): tensor for name, tensor in tensors.items()}
    older, rank = wl.open_checkpoint(tensors, config=model.config), {"tp_size": 2, "tp_rank": 1, "layout": "fused"}
    assert_same(wl.load(older), tensors)
    assert_same(wl.load(older, **rank), wl.load(model.folder, **rank))


def test_a_stored_order_of_segments_becomes_the_usual_one():
    model = TinyModel("gte:SequenceClassification")
    up, gate = next(t for name, t in model.stored.items() if name.endswith(".0.mlp.up_gate_proj.weight")).chunk(2)
    share = wl.load(model.folder, tp_size=2, tp_rank=1, layout="fused")["model.layers.0.mlp.gate_up_proj.weight"]
    assert torch.equal(share, torch.cat([gate.chunk(2)[1], up.chunk(2)[1]]))
