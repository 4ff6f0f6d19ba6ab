"""Llama, the models that store the same weights, and Llama 4."""

from weightlib.models.decoder import Decoder
from weightlib.models.rows import MoeRow, size_of

_SIZES = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}


class Llama(Decoder):
    model_types = ("llama",)
    nested_defaults = _SIZES | {"intermediate_size": 11008}


class Mistral(Decoder):
    model_types = ("mistral", "ministral")
    defaults = {"num_key_value_heads": 8}
    nested_defaults = _SIZES | {"intermediate_size": 14336}


class Ministral3(Decoder):
    model_types = ("ministral3",)
    defaults = {"head_dim": 128, "num_key_value_heads": 8}


class Llama4(MoeRow):
    model_types = ("llama4", "llama4_text")
    defaults = {"head_dim": 128, "num_local_experts": 16, "interleave_moe_layer_step": 1}
    stored_names = {"mlp": "feed_forward", "gate": "router", "shared_experts": "shared_expert"}
    expert_width_key = "intermediate_size"
    stacks_transposed = True
    ffn_width = size_of("intermediate_size_mlp")
    shared_width = size_of("intermediate_size")

    def is_sparse(self, index: int) -> bool:
        if self.config.get("moe_layers") is not None:
            return index in self.layer_numbers("moe_layers")
        return (index + 1) % self.size("interleave_moe_layer_step") == 0
