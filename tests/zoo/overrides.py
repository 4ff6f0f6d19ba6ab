"""What shrinking gets wrong, by type: a dotted key in the config, and its value."""


def _under(section, changes):
    return {f"{section}.{key}": value for key, value in changes.items()}


def _text(**changes):
    return _under("text_config", changes)


def _mrope(*sections):
    return {"text_config.rope_parameters.mrope_section": list(sections)}


_ROPE = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
_SAM = _under("vision_config.sam_config", {"downsample_channels": [32, 64], "output_channels": 32})
_QWEN4 = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
    "hc_lowrank": 8,
    "ple_embed_dim": 64,
}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32}

OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": {"vocabulary_map": {"<image>": 3}}
    | _under("vq_config", {"base_channels": 32, "latent_channels": 32, "num_embeddings": 64}),
    "cohere2_vision": {"alignment_intermediate_size": 96},
    "cohere_compass": _text(**_ROPE),
    "cohere_compass_text": _ROPE,
    "dbrx": {"num_key_value_heads": 2} | _under("attn_config", {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}),
    "deberta-v2": {
        "pooler_hidden_size": 64,
        "relative_attention": True,
        "share_att_key": True,
        "pos_att_type": ["c2p"],
    },
    "deepseek_ocr2": _SAM | _text(mlp_layer_types=["dense"] + ["sparse"] * 3, num_experts_per_tok=2),
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": _text(num_experts=4, top_k_experts=2, moe_intermediate_size=48),
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_text": {"shared_experts_intermediate_size": 48, "per_layer_config": {}, "head_dim": 24},
    "electra": {"embedding_size": 32},
    "ernie4_5_vl_moe": _mrope(3, 3, 2),
    "falcon_h1": {"mamba_d_head": 16},
    "glm46v": _mrope(2, 3, 3),
    "glm4v": _mrope(2, 3, 3),
    "glm4v_moe": _mrope(2, 1, 1),
    "glm5_next": _text(index_topk=32),
    "glm_ocr": _mrope(2, 3, 3),
    "glmga": _mrope(2, 3, 3),
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "hunyuan_vl": _text(head_dim=16) | _mrope(2, 2, 2, 2),
    "hy_v4_vl": _mrope(2, 1, 1),
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": _under(
        "vision_config",
        {"projector_input_dim": 64, "projector_output_dim": 64, "vision_output_dim": 64, "intermediate_size": 256},
    ),
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "molmo3": {
        "adapter_config.vision_feature_layer": [1, 0],
        "subpatch_hidden_size": 32,
        "patch_position_embedding_size": 32,
        "point_query_dims": [32, 32, 32],
    },
    "muse_spark": _text(moe_hidden_size=32) | {"audio_config.hidden_sizes": [16, 16, 32, 32]},
    "opt": {"word_embed_proj_dim": 32},
    "paddleocr_vl": _mrope(2, 3, 3),
    "qwen2_5_omni_thinker": _mrope(2, 3, 3),
    "qwen2_5_vl": _mrope(2, 3, 3),
    "qwen2_vl": _mrope(2, 3, 3),
    "qwen4_exp": _text(**_QWEN4),
    "qwen4_exp_text": _QWEN4,
    "reformer": {"axial_pos_embds_dim": [16, 48]},
    "roc_bert": {"shape_vocab_size": 64, "pronunciation_vocab_size": 64},
    "step3p7": _text(sliding_window=16, num_sliding_attention_heads=4),
    "unlimited_ocr": _SAM,
    "whisper": {"max_source_positions": 16},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
}
