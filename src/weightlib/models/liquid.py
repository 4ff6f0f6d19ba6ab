"""LFM2 and LFM3, most of whose layers have a short convolution in place of attention."""

from collections.abc import Sequence
from typing import ClassVar

from weightlib import ModelConfig
from weightlib.models.mixers import short_conv
from weightlib.models.rows import MIXTRAL_FFN_NAMES, SANDWICH_NORMS, TIED, MoeRow, flag_of


class Lfm2Moe(MoeRow):
    model_types: ClassVar[tuple[str, ...]] = ("lfm2_moe",)
    defaults = TIED | {"conv_L_cache": 3, "use_expert_bias": True, "num_dense_layers": 2}
    other_keys = {"tie_word_embeddings": "tie_embedding"}
    stored_names = MIXTRAL_FFN_NAMES | {
        "model.norm": "model.embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        "o_proj": "out_proj|o_proj",
        "q_norm": "q_layernorm|q_norm",
        "k_norm": "k_layernorm|k_norm",
        "g_proj": "gate_proj|g_proj",
        "mlp": "feed_forward",
        "gate.e_score_correction_bias": "expert_bias",
        "experts.down_proj": "experts.down_proj",
    }
    qk_norm, score_correction = True, flag_of("use_expert_bias")
    recurrence = short_conv


class Lfm2(Lfm2Moe):
    model_types = ("lfm2",)
    defaults = Lfm2Moe.defaults | {
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    }

    @property
    def ffn_width(self) -> int:
        width = self.count("block_ff_dim") or self.size("intermediate_size")
        if not self.flag("block_auto_adjust_ff_dim"):
            return width
        if self.config.get("block_ffn_dim_multiplier") is None:
            return 2 * width // 3
        multiple = self.size("block_multiple_of")
        return -(-int(self.factor("block_ffn_dim_multiplier") * (2 * width // 3)) // multiple) * multiple

    def is_recurrent(self, index: int) -> bool:
        if self.config.get("layer_types") or self.config.get("full_attn_idxs") is None:
            return super().is_recurrent(index)
        return index not in self.layer_numbers("full_attn_idxs")


class Lfm3(Lfm2Moe):
    model_types = ("lfm3",)
    defaults = Lfm2Moe.defaults | {"use_attention_gate": True, "use_sandwich_norm": True}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.output_gate = "each head" if self.flag("use_attention_gate") else ""
        if self.flag("use_sandwich_norm"):
            stored = ("operator_norm", "ffn_norm", "post_operator_norm", "post_ffn_norm")
            self.stored_names = self.stored_names | dict(zip(SANDWICH_NORMS, stored, strict=True))

    def norm_names(self, index: int) -> Sequence[str]:
        return SANDWICH_NORMS if self.flag("use_sandwich_norm") else self.layer_norms
