"""OLMo 2 and 3 and their relatives, whose QK norms span all heads."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from weightlib import WeightModule
from weightlib.models.mixers import gated_delta_net
from weightlib.models.rows import POST_NORMS, DecoderRow, MoeRow


class Olmo2(DecoderRow):
    model_types: ClassVar[tuple[str, ...]] = ("olmo2", "olmo3")
    layer_norms: ClassVar[tuple[str, ...]] = POST_NORMS
    qk_norm, qk_norm_kind = True, "all heads"


class FlexOlmo(Olmo2, MoeRow):
    model_types: ClassVar[tuple[str, ...]] = ("flex_olmo",)
    expert_width_key = "intermediate_size"


class Olmoe(FlexOlmo):
    model_types = ("olmoe",)
    layer_norms = DecoderRow.layer_norms


class OlmoHybrid(Olmo2):
    """Its linear layers normalize before each block, and the others after."""

    model_types = ("olmo_hybrid",)
    defaults = {"linear_conv_kernel_dim": 4}
    stored_names = {
        **{f"in_proj_{part}": f"{part}_proj" for part in "qkvab"},
        "in_proj_z": "g_proj",
        "linear_attn.norm": "linear_attn.o_norm",
        "out_proj": "o_proj",
        "input_layernorm": "attention_layer_norm|input_layernorm",
        "post_attention_layernorm": "feedforward_layer_norm|post_attention_layernorm",
    }

    def norm_names(self, index: int) -> Sequence[str]:
        return DecoderRow.layer_norms if self.is_recurrent(index) else POST_NORMS

    def recurrence(self) -> Iterable[WeightModule]:
        return gated_delta_net(self, "q, k, v, z")
