"""Mixtral, in the names of its release and in those that later tools give it."""

from weightlib.models.moe import MoeDecoder


class Mixtral(MoeDecoder):
    model_types = ("mixtral",)
    defaults = {"num_key_value_heads": 8, "num_local_experts": 8}
    stored_mixtures = ("block_sparse_moe", "mlp")
    stored_experts = (("w1", "w3", "w2"), *MoeDecoder.stored_experts)
    expert_width_key = "intermediate_size"
