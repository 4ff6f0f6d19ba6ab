"""Configs as they were published, and the tensors that come along with a model without being part of it."""

import math
from itertools import product

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import weightlib as wl
from tests.models.stored import assert_same_fused, in_memory, read
from tests.support.models import MODELS, tiny_config
from tests.support.tiny import assert_same
from weightlib.tools.declared import declared_tensors, family_of

TYPES = sorted({tiny_config(name)["model_type"] for name in MODELS})
#: What every top-level config.json states, if the model has it.
STATED = (
    "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads max_position_embeddings "
    "moe_intermediate_size num_experts linear_num_key_heads linear_num_value_heads linear_key_head_dim "
    "linear_value_head_dim"
)


def declared_size(config):
    return sum(math.prod(tensor.shape) for tensor in declared_tensors(family_of(wl.ModelConfig.from_dict(config))))


def transformers_size(config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    return sum(tensor.numel() for tensor in tensors.values())


@pytest.mark.parametrize("model_type", TYPES)
def test_defaults_are_those_of_transformers(model_type):
    # transformers cannot build Ministral from its own default for head_dim.
    needed = {"head_dim": 128} if model_type == "ministral" else {}
    config = AutoConfig.for_model(model_type, num_hidden_layers=4, **needed)
    stated = {key: getattr(config, key, None) for key in STATED.split()}
    stated["num_experts"] = stated["num_experts"] or getattr(config, "n_routed_experts", None)
    sparse = {key: value for key, value in stated.items() if value} | {"num_hidden_layers": 4}
    assert declared_size(sparse | {"model_type": model_type}) == transformers_size(config)


@pytest.mark.parametrize(
    ("wrapper", "text"),
    [
        ("llava", {"model_type": "llama", "vocab_size": 32064}),
        ("llava_next", {"model_type": "mistral"}),
        ("llava_onevision", {"model_type": "qwen2"}),
        ("paligemma", {"model_type": "gemma2"}),
        ("gemma3", {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}),
    ],
)
def test_a_sparse_text_config(wrapper, text):
    expected = transformers_size(AutoConfig.for_model(**text))
    assert declared_size({"model_type": wrapper, "text_config": text}) == expected


GONE = object()
OLD_FALCON = {
    "architectures": ["RWForCausalLM"],
    "n_head": 4,
    "n_layer": 2,
    **dict.fromkeys(["num_attention_heads", "num_hidden_layers", "num_kv_heads", "num_key_value_heads"], GONE),
    **dict.fromkeys(["new_decoder_architecture", "num_ln_in_parallel_attn", "ffn_hidden_size"], GONE),
}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("falcon_multi_query", {"num_kv_heads": 4, "num_key_value_heads": GONE}),
        ("falcon_multi_query", OLD_FALCON | {"model_type": "RefinedWebModel"}),
        ("falcon_multi_head", OLD_FALCON | {"model_type": "RefinedWebModel"}),
        ("falcon_grouped", OLD_FALCON | {"model_type": "RefinedWeb", "n_head_kv": 2, "multi_query": GONE}),
        ("falcon_grouped", {"num_key_value_heads": GONE, "num_ln_in_parallel_attn": GONE}),
        ("bloom", {"n_embed": 32, "hidden_size": GONE, "n_inner": None, "architectures": ["BloomModel"]}),
        ("mixtral", {"head_dim": None}),
        ("qwen2", {"attention_bias": False, "head_dim": None}),
        ("qwen2_moe", {"qkv_bias": GONE}),
        ("qwen3_moe", {"num_experts": 4, "num_local_experts": GONE, "mlp_only_layers": None}),
        ("qwen3_moe", {"shared_expert_intermediate_size": 0}),
        ("deepseek_v2", {"moe_layer_freq": 1, "head_dim": GONE}),
        ("deepseek_v3", {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}),
        ("qwen3_5_text", {"layer_types": GONE, "full_attention_interval": 2}),
        ("mistral", {"architectures": GONE}),
    ],
)
def test_other_spellings(saved, name, changes):
    tensors, config = read(saved(name)[1])
    config = {key: value for key, value in (config | changes).items() if value is not GONE}
    assert_same_fused(in_memory(tensors, config), saved(name)[1])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"num_attention_heads": None}, "num_attention_heads .* missing"),
        ("llama", {"attention_bias": "no"}, "attention_bias to be true or false"),
        ("deepseek_v3", {"kv_lora_rank": -4}, "kv_lora_rank"),
        ("deepseek_v3", {"moe_intermediate_size": 2**24 + 1}, "moe_intermediate_size .* 1 to 16,777,216"),
        ("deepseek_v3", {"first_k_dense_replace": [1]}, "first_k_dense_replace"),
        ("qwen2_moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"]}, "layer_types"),
        ("qwen3_5_text", {"layer_types": ["mamba", "full_attention"]}, "layer_types"),
        ("qwen3", {"num_key_value_heads": 3}, "num_attention_heads=4 .* num_key_value_heads=3"),
        ("falcon_grouped", {"num_key_value_heads": 3}, "num_attention_heads=4 .* num_key_value_heads=3"),
    ],
)
def test_a_broken_config(saved, name, changes, message):
    tensors, config = read(saved(name)[1])
    with pytest.raises(wl.ConfigError, match=message):
        wl.plan(in_memory(tensors, config | changes), layout="fused")


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "gpt_neox", "falcon_grouped", "qwen2_moe"])
def test_names_without_their_root(saved, name):
    tensors, config = read(saved(name)[1])
    bare = {key.partition(".")[2] if key.count(".") > 1 else key: t for key, t in tensors.items()}
    assert_same_fused(in_memory(bare, config), saved(name)[1])


@pytest.mark.parametrize(
    ("name", "extra", "changes"),
    [
        ("llama", "model.layers.1.self_attn.rotary_emb.inv_freq", {}),
        ("gpt2", "transformer.h.0.attn.masked_bias", {}),
        ("gpt_neox", "gpt_neox.layers.0.attention.bias", {}),
        ("deepseek_v3", "model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("glm4_moe", "model.layers.2.shared_head.norm.weight", {}),
        ("qwen3_5_text", "mtp.layers.0.mlp.up_proj.weight", {"mtp_num_hidden_layers": 1}),
    ],
)
def test_buffers_and_speculative_layers_are_left_out(saved, name, extra, changes):
    tensors, config = read(saved(name)[1])
    assert_same(wl.load(in_memory(tensors | {extra: torch.ones(4)}, config | changes)), tensors)


@pytest.mark.parametrize(("layer", "announced"), [(2, 0), (3, 1)])
def test_a_layer_that_the_config_does_not_announce(saved, layer, announced):
    tensors, config = read(saved("deepseek_v3")[1])
    config.pop("num_mtp_layers", None)
    tensors[f"model.layers.{layer}.eh_proj.weight"] = torch.ones(4)
    with pytest.raises(wl.CheckpointError, match="num_hidden_layers=2"):
        wl.plan(in_memory(tensors, config | {"num_nextn_predict_layers": announced}))


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(
    ("stored", "fused"),
    [
        ("k_scale", "k_scale"),
        ("k_proj.k_scale", "k_scale"),
        ("v_proj.output_scale", "v_scale"),
        ("attn.q_scale", "q_scale"),
        ("kv_scale", "kv_scale"),
        ("prob_output_scale", "prob_scale"),
    ],
)
def test_kv_cache_scales_pass_through(saved, stored, fused, shape):
    tensors, config = read(saved("qwen3")[1])
    attention, scale = "model.layers.1.self_attn", torch.full(shape, 0.123)
    source = in_memory(tensors | {f"{attention}.{stored}": scale}, config)
    for layout, name in {"checkpoint": stored, "fused": fused}.items():
        weights = wl.load(source, tp_size=2, tp_rank=1, dtype="bfloat16", layout=layout)
        assert_same({name: weights[f"{attention}.{name}"]}, {name: scale})


_EACH_HEAD = {"num_bits": 8, "type": "float", "strategy": "attn_head"}


@pytest.mark.parametrize(
    "scheme",
    [
        {"kv_cache_scheme": _EACH_HEAD},
        {"config_groups": {"attention": {"targets": ["Attention"], "input_activations": _EACH_HEAD}}},
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "phi3"])
def test_kv_cache_scales_for_each_head_follow_the_heads(saved, name, scheme):
    tensors, config = read(saved(name)[1])
    attention = "model.layers.1.self_attn"
    q, k, v = (torch.rand(heads, 1, 1) for heads in (4, 2, 2))
    tensors |= {f"{attention}.q_scale": q, f"{attention}.k_scale": k, f"{attention}.v_scale": v}
    source = in_memory(tensors, config | {"quantization_config": {"quant_method": "compressed-tensors"} | scheme})
    for layout, rank in product(["checkpoint", "fused"], range(4)):
        weights = wl.load(source, tp_size=4, tp_rank=rank, dtype="bfloat16", layout=layout)
        expected = {"q": q[[rank]], "k": k[[rank // 2]], "v": v[[rank // 2]]}
        assert_same({part: weights[f"{attention}.{part}_scale"] for part in "qkv"}, expected)
        assert list(weights.share.kv_heads) == [rank // 2]
    with pytest.raises(wl.CheckpointError, match=r"k_scale has shape \[2, 1, 1\]"):
        wl.plan(in_memory(tensors, config))


def test_deepseek_vl2s_language_config(saved):
    """Its null overrides a default as one under text_config does, and its router has V3's bias."""
    tensors, config = read(saved("deepseek_v2")[1])
    bias = {"model.layers.1.mlp.gate.e_score_correction_bias": torch.rand(8)}
    nested = {"model_type": "deepseek_vl_v2", "language_config": config | {"topk_method": "noaux_tc"}}
    weights = wl.load(in_memory(tensors | bias, nested), layout="fused")
    assert_same(weights, dict(wl.load(saved("deepseek_v2")[1], layout="fused")) | bias)


def test_an_unknown_family_loads_only_as_stored(saved):
    tensors, config = read(saved("llama")[1])
    tensors["score.weight"] = torch.ones(2, 32)
    source = in_memory(tensors, config | {"model_type": "acme"})
    assert_same(wl.load(source, dp_size=2), tensors)
    for options in ({"tp_size": 2}, {"pp_size": 2}, {"layout": "fused"}):
        with pytest.raises(wl.DeclarationError, match=r"subclassing weightlib\.models\.Decoder"):
            wl.plan(source, **options)
