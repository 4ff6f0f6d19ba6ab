"""Turns a type's default config into a tiny one, whose sizes all divide by two."""

import re

from tests.zoo.catalog import words

VOCAB = 256
_LAYERS, _TOWER_LAYERS = 4, 2
_DEPTH_KEYS = words("""
    num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers num_blocks
""")
_KEYS_BY_SIZE = {
    0: "num_kv_shared_layers",
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers",
    2: """num_key_value_heads num_kv_heads kv_n_heads n_kv_heads linear_num_key_heads num_global_key_value_heads
        swa_num_key_value_heads num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts num_experts_per_token
        n_groups mamba_n_groups mamba_ngroups o_groups zero_expert_num""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_decoder_attention_heads linear_num_value_heads linear_num_heads index_n_heads indexer_n_heads
        swa_num_attention_heads num_query_groups num_experts num_local_experts n_routed_experts moe_num_experts""",
    8: """qk_rope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads
        n_mamba_heads index_topk time_step_rank mamba_dt_rank laurel_rank adapter_rank""",
    16: """head_dim d_head d_kv kv_channels attention_head_dim v_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim index_head_dim indexer_head_dim swa_head_dim swa_v_head_dim qk_nope_head_dim mamba_d_head
        mamba_head_dim mamba_headdim hidden_size_per_layer_input o_lora_rank dim_head chunk_size mamba_chunk_size""",
    24: "qk_head_dim",
    32: "kv_lora_rank global_head_dim moe_latent_size",
    40: "q_lora_rank",
    48: "moe_intermediate_size expert_ffn_hidden_size expert_intermediate_size",
    64: """hidden_size n_embd d_model embed_dim dim emb_dim embedding_size word_embed_proj_dim d_embed out_hidden_size
        projection_dim text_hidden_size vision_hidden_size output_dim lru_width attention_hidden_size embedding_dim
        mm_embed_dim output_proj_dims projector_hidden_size encoder_hidden_size cross_attention_hidden_size
        input_embedding_size output_embedding_size mm_hidden_size adapter_hidden_size""",
    80: "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim",
    96: """intermediate_size n_inner ffn_dim d_ff dff d_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp mlp_dim dense_intermediate_size feed_forward_size dim_ff prefix_dense_intermediate_size
        mlp_intermediate_size projection_intermediate_size""",
    128: "mamba_d_ssm",
    VOCAB: """vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size
        unpadded_vocab_size max_position_embeddings n_positions n_ctx max_seq_len max_target_positions
        position_embedding_size""",
}
_SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in words(keys)}
#: The config works these out again from the others.
_DERIVED = words("per_layer_config out_features out_indices stage_names _out_features _out_indices")
_TOWER = re.compile("vision|audio|visual|vq|qformer|perceiver|sam|encoder_config")

#: What to do with lists that have an entry for each layer, in the order in which to try it.
WAYS = ("pick layers", "drop lists", "keep depth")


def shrink(config, way, is_tower=False):
    """`config` and the result are dicts."""
    depth = next((config[key] for key in _DEPTH_KEYS if type(config.get(key)) is int), None)
    if depth is None and isinstance(config.get("layers_block_type"), list):
        depth = len(config["layers_block_type"])
    layers = depth if way == "keep depth" or not depth else min(depth, _TOWER_LAYERS if is_tower else _LAYERS)
    per_layer = [key for key, value in config.items() if layers != depth and _is_per_layer(key, value, depth)]
    kept = _varied_layers([config[key] for key in per_layer], layers)

    tiny = {}
    for key, value in config.items():
        if key in _DERIVED or (key in per_layer and way == "drop lists"):
            continue
        if key in per_layer:
            value = [value[index] for index in kept]
        if isinstance(value, dict) and not key.startswith(("id2", "label2")) and all(type(k) is str for k in value):
            tiny[key] = shrink(value, way, is_tower or bool(_TOWER.search(key)))
        elif key in _DEPTH_KEYS and type(value) is int:
            tiny[key] = min(value, max(layers, 2))
        else:
            tiny[key] = _shrunk(key, value, config, is_tower)
    return tiny


def _is_per_layer(key, value, depth):
    return isinstance(value, list | tuple) and len(value) == depth and not re.search("mean|std|section|_id", key)


def _varied_layers(lists, count):
    """`count` layers that show as many kinds as they can, in their order."""
    kinds = [repr(row) for row in zip(*lists, strict=True)]
    firsts = sorted({kinds.index(kind) for kind in kinds})
    return sorted([*firsts, *(index for index in range(len(kinds)) if index not in firsts)][:count])


def _shrunk(key, value, config, is_tower):
    is_latent = "kv_lora_rank" in config
    if key == "num_key_value_heads" and value is None and not is_latent:
        return _SIZES[key]
    if key in _SIZES and type(value) is int:
        if key == "num_key_value_heads" and value == config.get("num_attention_heads") and (is_latent or is_tower):
            return _SIZES["num_attention_heads"]
        if key == "head_dim" and value == config.get("qk_rope_head_dim"):
            return _SIZES["qk_rope_head_dim"]
        return min(value, _SIZES[key])
    if key in _SIZES and isinstance(value, list | tuple) and all(type(entry) is int for entry in value):
        return [min(entry, _SIZES[key]) for entry in value]
    if re.search("(token_id|_index)$", key) and type(value) is int and value >= VOCAB:
        return 3 + value % 250
    if key.endswith("token_id") and isinstance(value, list):
        return [entry % VOCAB for entry in value]
    if key == "mrope_section":
        return [2, 3, 3]
    if key in ("deepstack_visual_indexes", "fullatt_block_indexes", "intermediate_layers_indices"):
        return [1]
    return value
