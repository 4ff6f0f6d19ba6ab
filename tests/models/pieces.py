"""Tiny models of the flagship families, set up so that each shows what is special about it."""

import torch
from transformers import AutoConfig

from tests.zoo.building import TinyModel

LINEAR = ["linear_attention", "full_attention"] * 2
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "per_layer_config": {n: {"head_dim": 32, "num_key_value_heads": 1} for n in (1, 3)},
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
}
NGRAMS = {
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 50,
    "heads_per_ngram": 2,
    "split_ngram_parts": 3,
    "eos_token_id": 1,
}
#: One type for each piece, with what makes its tiny model show the piece.
PIECES = {
    "deepseek_v32": {},
    "deepseek_v4": {
        "o_groups": 4,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "kimi_linear": {},
    "minimax_m2": {},
    "olmo_hybrid": {},
    "qwen3_next": {},
    "gemma4_text": GEMMA4,
    "nemotron_h": {"moe_latent_size": 32, "n_groups": 2, "use_bias": True, "mlp_bias": True},
    "lfm2_moe": {"conv_bias": True},
    "step3p7": {
        "layer_types": ["full_attention", "sliding_attention"] * 2,
        "num_sliding_attention_heads": 8,
        "per_layer_config": None,
    },
}
OTHERS = {
    "cohere": {"use_qk_norm": True},
    "cohere2_moe": {
        "num_shared_experts": 2,
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        "prefix_dense_intermediate_size": 32,
    },
    "flex_olmo": {},
    "glm4_moe_lite": {},
    "glm5_next": {"index_kpool": 4, "index_topk": 8},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "granite_swa": {},
    "granitemoe": {},
    "granitemoe_swa": {"shared_intermediate_size": 32},
    "granitemoehybrid": {"layer_types": LINEAR},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "hy_v3": {},
    "hy_v4": {},
    "kimi_k25": {},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm3": {},
    "llama4_text": {"moe_layers": [1, 3]},
    "mimo_v2_flash": {"v_head_dim": 8},
    "minimax_m3_vl": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 2,
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
    },
    "mistral4": {},
    "mistral_large4": {"kv_source_layers": [0, 0, 2, 3], "indexer_types": ["full", "full", "shared", "full"]},
    "olmo2": {},
    "olmoe": {},
    "qwen4_exp_text": NGRAMS,
}


def build(name, **changes):
    tiny = TinyModel(name)
    settings = AutoConfig.from_pretrained(tiny.folder).to_dict()
    text = settings.get("text_config") or settings
    for key, value in ((PIECES | OTHERS).get(name, {}) | changes).items():
        text[key] = value
        if value is None:
            del text[key]
    torch.manual_seed(0)
    model = tiny.auto_class.from_config(AutoConfig.for_model(**settings), attn_implementation="eager").float().eval()
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.random_(4)
        elif tensor.is_floating_point():
            is_scale = tensor.ndim == 1 and not key.endswith(("bias", "A_log", "alpha"))
            tensor.normal_(float(is_scale), 0.2 if tensor.ndim == 1 else tensor.shape[-1] ** -0.5)
    return model
