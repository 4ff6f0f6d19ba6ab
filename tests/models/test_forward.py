"""A forward pass over the shares gives transformers' logits, for every family and every kind of mesh."""

import pytest

from tests.support.forward import assert_forward_matches
from tests.support.models import MODELS

SPARSE = [name for name, keys in MODELS.items() if any("experts" in key for key in keys)]
MESHES = {
    "whole": {},
    "tp2": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "pp2 tp2 whole vocabulary": {"pp_size": 2, "tp_size": 2, "split_vocab": False, "ffn_tp_size": 1},
    "2d": {"tp_size": 2, "hidden_tp_size": 2, "bias_on_rank0": True},
}
EXPERT_MESHES = {
    "ep4": {"tp_size": 4, "ep_size": 4},
    "ep3": {"ep_size": 3},
    "ep2 cut inside": {"tp_size": 4, "ep_size": 2, "moe_tp_size": 2, "bias_on_rank0": True},
}


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", MODELS)
def test_logits(saved, name, mesh):
    assert_forward_matches(*saved(name), **MESHES[mesh])


@pytest.mark.parametrize("mesh", EXPERT_MESHES)
@pytest.mark.parametrize("name", SPARSE)
def test_logits_with_expert_parallelism(saved, name, mesh):
    assert_forward_matches(*saved(name), **EXPERT_MESHES[mesh])
