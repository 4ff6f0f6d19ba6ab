"""Qwen2 and Qwen3, dense and with experts, and the language models of their VL versions."""

from functools import cached_property

from weightlib.models.decoder import Decoder
from weightlib.models.moe import MoeDecoder
from weightlib.models.rows import flag_of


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
    qkv_bias, o_bias = flag_of("qkv_bias"), False


class Qwen3Moe(MoeDecoder):
    model_types = ("qwen3_moe",)
    qk_norm = True


class Qwen3VlMoe(Qwen3Moe):
    model_types = ("qwen3_vl_moe_text",)
    stacks_either_way = True

    @cached_property
    def stacks_transposed(self) -> bool:
        """Released as [experts, in, out], which transformers 5 turns round and does not turn back on saving."""
        width, hidden = self.expert_ffn.extent, self.hidden.extent
        # The two stacks are never both square, so the stored shapes tell, if there are any.
        for name, rows, columns in (("down_proj", hidden, width), ("gate_up_proj", 2 * width, hidden)):
            shape = self.stored_shape(f".experts.{name}")[1:]
            if rows != columns and shape in ((rows, columns), (columns, rows)):
                return shape == (columns, rows)
        return str(self.config.get("transformers_version", "4.")).startswith("4.")
