"""vLLM loads the flagship families' tensors, and on both ranks its parameters are those of the fused layout."""

import json

import pytest
import torch

import weightlib as wl
from tests.models.pieces import build
from tests.models.test_mistral_layout import save_latent_mistral
from tests.support.tiny import llama_config, save
from tests.vllm.test_fused_layout import unexplained
from weightlib.tools.declared import declared_tensors, family_of

#: Types that transformers builds, with what vLLM needs changed in them.
BUILT = {
    **{name: {} for name in ("cohere", "cohere2_moe", "gemma4_text", "granite_swa", "granitemoe", "granitemoehybrid")},
    **{name: {} for name in ("hunyuan_v1_moe", "lfm2_moe", "lfm3", "olmo2", "qwen3_next")},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "hy_v3": {
        "first_k_dense_replace": 1,
        "qk_norm": True,
        "route_norm": True,
        "expert_hidden_dim": 48,
        "moe_intermediate_size": 48,
    },
    "lfm2": {"conv_dim": 64, "block_dim": 64, "block_ff_dim": 96, "block_use_swiglu": True},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"layers_block_type": ["mamba", "mlp", "attention", "mlp"], "use_bias": False, "mlp_bias": False},
    "olmo_hybrid": {"linear_allow_neg_eigval": False},
}
_BASE = llama_config(hidden_size=64, head_dim=32, vocab_size=128, hidden_act="silu", max_position_embeddings=64)
_BASE |= {"rms_norm_eps": 1e-6, "attention_bias": False, "rope_theta": 1e4}
_BLOCK = {"no_op": False, "replace_with_linear": False}
#: Configs with the releases' keys, for tensors under the names that each family takes to be the released ones.
DECLARED = {
    "mimo": {"architectures": ["MiMoForCausalLM"]},
    "mimo_v2_flash": {"architectures": ["MiMoV2FlashForCausalLM"], "v_head_dim": 16, "layernorm_epsilon": 1e-6}
    | {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "sliding_window_size": 8, "sliding_window": 8}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 32, "swa_v_head_dim": 16}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    | {"n_group": 1, "topk_group": 1, "add_swa_attention_sink_bias": True},
    "nemotron-nas": {
        "architectures": ["DeciLMForCausalLM"],
        "head_dim": 16,
        "block_configs": [
            {"attention": _BLOCK | {"n_heads_in_group": 2}, "ffn": _BLOCK | {"ffn_mult": 7.0}},
            {"attention": _BLOCK | {"no_op": True}, "ffn": _BLOCK | {"ffn_mult": 1.3}},
        ],
    },
    "step3p5": {"architectures": ["Step3p5ForCausalLM"], "num_attention_groups": 2, "moe_layers_enum": "1"}
    | {"moe_num_experts": 4, "moe_top_k": 2, "moe_intermediate_size": 32, "share_expert_dim": 32}
    | {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 8, "need_fp32_gate": True}
    | {"norm_expert_weight": True, "moe_router_scaling_factor": 1.0}
    | {"use_head_wise_attn_gate": True, "use_moe_router_bias": True, "moe_router_activation": "sigmoid"}
    | {
        "attention_other_setting": {"attention_type": "sliding_attention", "num_attention_heads": 8}
        | {"num_attention_groups": 2, "head_dim": 32}
    },
}
#: Stands in for the config class that a release brings along.
_SETTINGS = """
import transformers

class Block(dict):
    def __getattr__(self, key):
        if key not in self:
            raise AttributeError(key)
        return Block(self[key]) if isinstance(self[key], dict) else self[key]

class Settings(transformers.LlamaConfig):
    def __init__(self, block_configs=(), **settings):
        super().__init__(**settings)
        if block_configs:
            self.block_configs = list(map(Block, block_configs))
"""
_MISTRAL = {"norm_eps": 1e-6, "max_seq_len": 64, "rope_theta": 1e4, "max_position_embeddings": 64}
_MISTRAL["llama_4_scaling"] = {"original_max_position_embeddings": 64, "beta": 0.1}
_LATENT = ("q_a_proj|kv_a_proj_with_mqa", "fused_qkv_a_proj")
_MAMBA = ("A_log", r"\.A$")  # vLLM holds -exp(A_log).
#: Where the two differ: a pattern for weightlib's names, and one for vLLM's.
DIFFERENCES = {
    # vLLM shards this projection and gathers its output. Its layer_scalar is a buffer.
    "gemma4_text": ("per_layer_model_projection|layer_scalar", "per_layer_model_projection"),
    "glm4_moe_lite": _LATENT,
    "mistral layout": _LATENT,
    "granitemoehybrid": _MAMBA,
    # vLLM reorders the rotary pairs in each head, which transformers leaves adjacent.
    "llama4_text": ("qkv_proj", "qkv_proj"),
    "nemotron_h": _MAMBA,
    # vLLM keeps its two segments apart.
    "olmo_hybrid": ("in_proj_ba", "in_proj_ba"),
}


def write(folder, name):
    if name == "mistral layout":
        return save_latent_mistral(folder, **_MISTRAL)[0]
    if name in BUILT:
        build(name, **BUILT[name]).to(torch.bfloat16).save_pretrained(
            folder, save_original_format=name != "olmo_hybrid"
        )
        path = folder / "config.json"
        path.write_text(json.dumps(BUILT[name] | json.loads(path.read_text())))
        return folder
    config = _BASE | {"model_type": name} | DECLARED[name]
    torch.manual_seed(0)
    declared = declared_tensors(family_of(wl.ModelConfig.from_dict(config)))
    tensors = {tensor.name: torch.randn(tensor.shape).bfloat16() for tensor in declared}
    if name == "step3p5":
        for part in ("gate", "up", "down"):
            experts = [tensors.pop(f"model.layers.1.mlp.experts.{n}.{part}_proj.weight") for n in range(4)]
            tensors[f"model.layers.1.moe.{part}_proj.weight"] = torch.stack(experts)
    elif name in ("mimo", "nemotron-nas"):
        config["auto_map"] = {"AutoConfig": "settings.Settings"}
        (folder / "settings.py").write_text(_SETTINGS)
    return save(folder, tensors, config)


@pytest.mark.parametrize("name", [*BUILT, *DECLARED, "mistral layout"])
def test_the_fused_layout(ranks, tmp_path, name):
    flags = ["-tp", "2", "--max-model-len", "32", "--dtype", "bfloat16", "--trust-remote-code"]
    our_own, their_own = DIFFERENCES.get(name, (None, None))
    for ours, theirs in ranks.run("unlike_fused", write(tmp_path, name), flags, {"tp_size": 2}):
        assert (unexplained(ours, our_own), unexplained(theirs, their_own)) == ([], [])
