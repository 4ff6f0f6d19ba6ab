"""Qwen2 and Qwen3, dense and with experts, and the language models of their VL versions."""

from weightlib.models.decoder import Decoder
from weightlib.models.moe import MoeDecoder


class Qwen2(Decoder):
    model_types = ("qwen2", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text")
    nested_defaults = {
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    qkv_bias = True
    o_bias = False


class Qwen3(Decoder):
    model_types = ("qwen3", "qwen3_vl_text")
    defaults = {"head_dim": 128}
    qk_norm = True


class Qwen2Moe(MoeDecoder):
    model_types = ("qwen2_moe",)
    defaults = {"qkv_bias": True, "shared_expert_intermediate_size": 5632}
    o_bias = False

    @property
    def qkv_bias(self) -> bool:
        return self.flag("qkv_bias")


class Qwen3Moe(MoeDecoder):
    model_types = ("qwen3_moe",)
    qk_norm = True


class Qwen3VlMoe(Qwen3Moe):
    model_types = ("qwen3_vl_moe_text",)
    stacks_either_way = True

    @property
    def stacks_transposed(self) -> bool:
        # Released as [experts, in, out], which transformers 5 turns round and does not turn back on saving.
        if self._shown_transposed is not None:
            return self._shown_transposed
        return str(self.config.get("transformers_version", "4.")).startswith("4.")
