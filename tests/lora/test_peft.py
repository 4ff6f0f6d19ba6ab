"""Adapters made by PEFT give PEFT's logits, through a forward pass over the ranks' shares."""

import copy

import pytest
import torch
from peft import TrainableTokensConfig
from transformers import AutoModelForCausalLM

import weightlib as wl
from tests.lora.adapters import assert_close, assert_factors_add_up, train, unmerged_matrix
from tests.support.forward import assert_forward_matches, forward_error
from tests.support.models import MODELS

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
QV = {"target_modules": ["q_proj", "v_proj"]}
EMBEDDINGS = {"save_embedding_layers": True}
VARIANTS = {
    "rslora": {"target_modules": "all-linear", "use_rslora": True},
    "dora": {"target_modules": "all-linear", "use_dora": True},
    "rs dora on the vocabulary": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True, "use_rslora": True},
    "patterns": QV | {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"0\.self_attn\.[qv]_proj": 1, "q_proj": 9}},
    "embedding": {"target_modules": ["embed_tokens"]},
    "embedding saved too": {"target_modules": ["embed_tokens"], "save": EMBEDDINGS},
    "head": {"target_modules": ["lm_head"], "save": EMBEDDINGS},
    "embedding, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "lora_bias": QV | {"lora_bias": True},
    "own biases": QV | {"bias": "lora_only"},
    "all biases": QV | {"bias": "all", "lora_bias": True},
    "saved modules": QV | {"modules_to_save": ["mlp", "input_layernorm", "k_proj"]},
    "saved embedding": QV | {"modules_to_save": ["embed_tokens"]},
    "saved embedding twice": QV | {"modules_to_save": ["embed_tokens"], "save": EMBEDDINGS},
    "saved head": QV | {"modules_to_save": ["lm_head"]},
    "saved embedding, kept tied": QV | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": QV | {"trainable_token_indices": [65, 0, 41, 42]},
    "tokens and embedding": QV | {"trainable_token_indices": [65, 0], "save": EMBEDDINGS},
    "tokens by module": QV | {"trainable_token_indices": {"embed_tokens": [65, 0], "lm_head": [3, 0, 9]}},
    "tokens of the head": QV | {"trainable_token_indices": {"lm_head": [3, 0, 9]}},
    "a parameter": {"target_modules": [], "target_parameters": ["o_proj.weight"], "alpha_pattern": {"weight": 11}},
    "gaussian": QV | {"init_lora_weights": "gaussian", "layers_to_transform": [1], "lora_dropout": 0.5},
    "pickled": QV | {"save": {"safe_serialization": False}},
}


@pytest.mark.parametrize("name", MODELS)
def test_every_family(saved, tmp_path, name):
    model, folder = saved(name)
    parameters = [name for name, _ in model.named_parameters() if name.endswith((*EXPERTS, "mlp.gate.weight"))]
    adapted = train(model, tmp_path, target_modules="all-linear", target_parameters=parameters).merge_and_unload()
    mesh = {"tp_size": 4} | ({"ep_size": 2, "moe_tp_size": 2} if parameters else {})
    assert forward_error(adapted, folder) > 0.01
    assert_forward_matches(adapted, folder, lora=tmp_path, **mesh)
    for layout in ("checkpoint", "fused"):
        assert_factors_add_up(folder, tmp_path, layout=layout, tp_rank=3, ep_rank=bool(parameters) * 1, **mesh)


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_pefts_unmerged_forward(saved, tmp_path, variant, is_tied):
    model, folder = saved("llama", tie_word_embeddings=is_tied)
    adapted = train(model, tmp_path, **VARIANTS[variant]).get_base_model()
    assert forward_error(adapted, folder) > 1e-3
    assert_forward_matches(adapted, folder, lora=tmp_path, tp_size=4, pp_size=2)
    assert_forward_matches(adapted, folder, lora=tmp_path, tp_size=2, hidden_tp_size=2, bias_on_rank0=True)


def test_a_scaled_embedding(saved, tmp_path):
    model, folder = saved("gemma2")
    adapted = train(model, tmp_path, target_modules=["embed_tokens", "lm_head"]).get_base_model()
    # The forward pass looks for the scale on the wrapper.
    adapted.get_input_embeddings().scalar_embed_scale = model.get_input_embeddings().scalar_embed_scale
    assert_forward_matches(adapted, folder, lora=tmp_path, tp_size=2)


def test_an_adapter_of_tokens_alone(saved, tmp_path):
    model, folder = saved("qwen2")
    adapted = train(model, tmp_path, config=TrainableTokensConfig(token_indices=[65, 0, 7]))
    assert_forward_matches(adapted.get_base_model(), folder, lora=tmp_path, tp_size=2)


@pytest.mark.parametrize("size", [131, 60])
@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "config",
    [
        QV | {"modules_to_save": ["embed_tokens", "lm_head"]},
        QV | {"modules_to_save": ["embed_tokens"], "save": EMBEDDINGS},
        QV | {"trainable_token_indices": [59, 0], "save": EMBEDDINGS},
        {"target_modules": ["embed_tokens", "lm_head"], "save": EMBEDDINGS},
    ],
    ids=["both saved", "one saved", "tokens", "factors"],
)
def test_a_resized_vocabulary(saved, tmp_path, config, is_tied, size):
    model, folder = saved("llama", tie_word_embeddings=is_tied)
    model = copy.deepcopy(model)
    model.resize_token_embeddings(size, mean_resizing=False)
    adapted = train(model, tmp_path, **config).get_base_model()
    assert_forward_matches(adapted, folder, lora=tmp_path, tp_size=2, pp_size=2)
    assert wl.load(folder, lora=tmp_path)["model.embed_tokens.weight"].shape == (size, 32)


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_several_adapters_at_once(saved, tmp_path, use_dora):
    model, folder = saved("llama")
    train(model, tmp_path / "second", seed=2, target_modules=["q_proj", "o_proj"], r=5, use_dora=use_dora)
    adapted = train(model, tmp_path / "first", target_modules=["v_proj", "o_proj"], use_dora=use_dora)
    adapted.load_adapter(tmp_path / "second", "second")
    adapted.base_model.set_adapter(["default", "second"])
    assert_forward_matches(adapted.get_base_model(), folder, lora=[tmp_path / "first", tmp_path / "second"], tp_size=2)


def test_weights_match_pefts_weighted_sum(saved, tmp_path):
    model, folder = saved("llama")
    train(model, tmp_path / "second", seed=2, target_modules=["q_proj", "o_proj"], r=5)
    adapted = train(model, tmp_path / "first", **QV)
    adapted.load_adapter(tmp_path / "second", "second")
    adapted.add_weighted_adapter(["default", "second"], [0.7, -1.5], "sum", combination_type="cat")
    adapted.set_adapter("sum")
    lora = {tmp_path / "first": 0.7, tmp_path / "second": -1.5}
    assert_forward_matches(adapted.get_base_model(), folder, lora=lora, tp_size=2)


def test_tensors_and_config_straight_from_peft(saved, tmp_path):
    model, folder = saved("llama")
    adapted = train(model, tmp_path, use_dora=True, modules_to_save=["lm_head"], **QV)
    trained = {name: tensor for name, tensor in adapted.named_parameters() if tensor.requires_grad}
    for tensors in (trained, adapted.state_dict()):
        found = wl.load(folder, lora=wl.Adapter(tensors, config=adapted.peft_config["default"]))
        assert_close(found, wl.load(folder, lora=tmp_path), 0)


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_fan_in_fan_out_without_a_family(saved, tmp_path, use_dora):
    model, folder = saved("gpt2")
    adapted = train(model, tmp_path, target_modules="all-linear", fan_in_fan_out=True, use_dora=use_dora)
    found = wl.load(dict(wl.load(folder)), lora=tmp_path)
    expected = adapted.merge_and_unload().state_dict()
    assert_close(found, {name: expected[name] for name in found})


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tp_size"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 3), ("openai-community/gpt2", 4)]
)
def test_real_models(tmp_path, name, tp_size):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    adapted = train(model, tmp_path, strength=0.01, target_modules="all-linear", r=8, lora_alpha=16).get_base_model()
    del model
    checkpoint, options = wl.open_checkpoint(name), {"tp_size": tp_size, "dtype": "float32"}
    assert forward_error(adapted, checkpoint, **options) > 0.01
    assert_forward_matches(adapted, checkpoint, lora=tmp_path, **options)
    assert_forward_matches(adapted, checkpoint, matrix=unmerged_matrix(checkpoint, tmp_path), **options)
