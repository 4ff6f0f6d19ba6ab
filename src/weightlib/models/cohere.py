"""Cohere's Command models, whose attention and FFN run side by side behind one norm."""

from typing import ClassVar

from weightlib.models.rows import TIED, DecoderRow, MoeRow, flag_of, size_of


class Cohere(DecoderRow):
    model_types: ClassVar[tuple[str, ...]] = ("cohere", "cohere2", "cohere_compass", "cohere_compass_text")
    defaults = TIED
    layer_norms = ("input_layernorm",)
    qk_norm, qk_norm_kind = flag_of("use_qk_norm"), "each head"


class Cohere2Moe(Cohere, MoeRow):
    model_types = ("cohere2_moe",)
    expert_width_key = "intermediate_size"
    ffn_width = size_of("prefix_dense_intermediate_size", "intermediate_size")
