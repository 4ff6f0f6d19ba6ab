"""Tiny random models of every family, built by transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_BASE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 66,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_GQA = {"num_key_value_heads": 2, "intermediate_size": 48}
_WIDE = _GQA | {"head_dim": 16}
# 2I = H, so the shape of stacked experts cannot tell their orientation.
_MOE = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_GROUPED = _MOE | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = _GROUPED | {
    "intermediate_size": 48,
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
}
_HYBRID = _WIDE | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 4,
}
_FALCON = {"model_type": "falcon", "bias": True}

#: The config of each tiny model. Its key is its model type, unless it gives one.
MODELS = {
    "llama": _WIDE | {"attention_bias": True, "mlp_bias": True},
    "mistral": _GQA,
    "ministral": _WIDE,
    "ministral3": _WIDE,
    "gpt2": {"n_positions": 16},
    "qwen2": _GQA | {"tie_word_embeddings": True},
    "qwen3": _WIDE,
    "gemma": _WIDE,
    "gemma2": _WIDE | {"query_pre_attn_scalar": 16},
    "gemma3_text": _WIDE | {"query_pre_attn_scalar": 16, "sliding_window_pattern": 2},
    "phi3": _GQA,
    "mixtral": _GQA | {"num_local_experts": 7},
    "qwen2_moe": _GQA | _MOE | {"num_experts": 4, "shared_expert_intermediate_size": 24, "mlp_only_layers": [1]},
    "qwen3_moe": _WIDE | _MOE | {"num_experts": 4, "decoder_sparse_step": 2},
    "glm4_moe": _WIDE | _GROUPED | {"attention_bias": True, "use_qk_norm": True},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"q_lora_rank": 20, "attention_bias": True},
    "gpt_oss": _WIDE | {"intermediate_size": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _MOE | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "bloom": {},
    "gpt_neox": {"intermediate_size": 48},
    "falcon_multi_query": _FALCON | {"bias": False},
    "falcon_grouped": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon_one_norm": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "falcon_multi_head": _FALCON | {"multi_query": False, "parallel_attn": False, "alibi": True},
}


def tiny_config(name, **changes):
    """The keys of a model in `MODELS`, with `changes`."""
    return {"model_type": name} | _BASE | MODELS[name] | changes


def build(config, seed=0):
    """A float32 model from a config's keys. Norms and biases are random too, so that none can go unnoticed."""
    config = AutoConfig.for_model(**config)
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(values * tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.copy_(0.2 * values + (name.endswith("weight") and 1))
    return model


def save_tiny(folder, name, seed=0, **changes):
    """Save a model of `MODELS` as transformers does, and return it."""
    model = build(tiny_config(name, **changes), seed)
    model.save_pretrained(folder)
    return model
