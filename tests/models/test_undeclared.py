"""Options on a model that no family declares."""

import pytest
import torch

import weightlib as wl
from tests.models.stored import in_memory
from tests.support import tiny
from tests.support.tiny import assert_same
from weightlib.integrations import iter_weights

CONFIG = {"model_type": "acme"}
TEXT = {"model.layers.0.mlp.gate.weight": torch.ones(2, 4, dtype=torch.bfloat16)}
CLOSE = torch.tensor([4.001, 4.004])


@pytest.mark.parametrize(
    "last", ["gate.e_score_correction_bias", "expert_bias", "router_bias", "balancing_biases", "gate.bias", "A_log"]
)
def test_router_biases_and_decay_rates_stay_float32(last):
    name = f"model.layers.0.mlp.{last}"
    source = in_memory(TEXT | {name: CLOSE, "model.norm.weight": CLOSE}, CONFIG)
    for tensors in (wl.load(source, dtype="float16"), dict(iter_weights(source, dtype="float16"))):
        assert_same({name: tensors[name]}, {name: CLOSE})
        assert {tensor.dtype for other, tensor in tensors.items() if other != name} == {torch.float16}


def test_an_ordinary_linears_bias_is_cast_with_its_weight():
    tensors = {"mlp.gate.weight": torch.ones(2, 4), "mlp.gate.bias": CLOSE, "mlp.A_log": CLOSE.bfloat16()}
    assert {t.dtype for t in wl.load(in_memory(tensors, CONFIG), dtype="float16").values()} == {torch.float16}


@pytest.mark.parametrize(
    ("tower", "config"),
    [("model.vision_tower.layers.0.fc.weight", {}), ("eyes.blocks.0.fc.weight", {"vision_config": {}})],
)
def test_vision_false_is_refused_where_no_family_knows_the_tower(tower, config):
    source = in_memory(TEXT | {tower: torch.ones(2, 2)}, CONFIG | config)
    with pytest.raises(wl.ConfigError, match="ignore="):
        wl.load(source, vision=False)
    assert_same(wl.load(source, vision=False, ignore=tower), TEXT)
    assert_same(wl.load(in_memory(TEXT, CONFIG | config), vision=False), TEXT)


@pytest.mark.parametrize(("prefix", "last"), [("net.", "weight"), ("base_model.model.", "base_layer.weight")])
def test_a_reload_names_a_prefix_that_no_family_can_drop(prefix, last):
    given = {prefix + name.removesuffix("weight") + last: tensor for name, tensor in TEXT.items()}
    with pytest.raises(wl.CheckpointError, match=f"prefix '{prefix}'"):
        wl.load(in_memory(TEXT, CONFIG)).reload(given)


@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight", None])
def test_a_type_that_the_first_release_loaded_as_stored_keeps_its_ties_as_stored(absent):
    config = tiny.llama_config(model_type="granite")
    tensors = tiny.llama_tensors(config)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    stored = {name: tensor for name, tensor in tensors.items() if name != absent}
    weights = wl.load(in_memory(stored, config | {"tie_word_embeddings": True}))
    assert_same(weights, stored)
    if absent is None:
        update = {"lm_head.weight": -stored["lm_head.weight"]}
        assert_same(weights.reload(update, partial=True), stored | update)
