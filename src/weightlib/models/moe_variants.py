"""Mixtures of experts that differ little from DeepSeek's or Qwen's, in the order of their makers."""

from collections.abc import Iterable

from weightlib import CompositeWeight, ModelConfig, WeightModule
from weightlib.models.blocks import LAYER, MLP, parameter
from weightlib.models.rows import MIXTRAL_FFN_NAMES, SANDWICH_NORMS, TIED, LayerHeads, MoeRow, flag_of, size_of
from weightlib.weights.stored_names import renamed, with_stored_names

_BIAS = "mlp.gate.e_score_correction_bias"
_GATE_PROJ = {"self_attn.g_proj": "self_attn.gate_proj"}
_ONE_SHARED_EXPERT = {"shared_experts": "shared_expert|shared_experts"}


class Kolibri1(MoeRow):
    """Aleph Alpha."""

    model_types = ("kolibri1",)
    stored_names = {_BIAS: f"moe.router.expert_bias|{_BIAS}"}
    layer_norms = (*MoeRow.layer_norms, "post_attn_norm", "post_ffn_norm")
    shared_width = size_of("shared_expert_intermediate_size")
    qk_norm = score_correction = True


class LikeQwen3Moe(MoeRow):
    """Alibaba's Qwen3-Omni, and JetBrains' Mellum."""

    model_types = ("qwen3_omni_moe_text", "mellum")
    qk_norm = True


class Afmoe(MoeRow):
    """Arcee."""

    model_types = ("afmoe",)
    stored_names = _GATE_PROJ | {"mlp.gate": "mlp.router.gate", _BIAS: "mlp.expert_bias"}
    layer_norms = (*MoeRow.layer_norms, "pre_mlp_layernorm", "post_mlp_layernorm")
    output_gate = "each element"
    qk_norm = score_correction = True


class Ernie45Moe(MoeRow):
    """Baidu."""

    model_types = ("ernie4_5_moe",)
    defaults = TIED | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1}
    stored_names = {_BIAS: "mlp.moe_statics.e_score_correction_bias|mlp.gate.moe_statics.e_score_correction_bias"}
    qkv_bias = o_bias = ffn_bias = head_bias = flag_of("use_bias")

    @property
    def shared_width(self) -> int:
        return self.count("moe_num_shared_experts") * self.expert_ffn.extent

    def is_sparse(self, index: int) -> bool:
        last = index if self.config.get("moe_layer_end_index") == -1 else self.count("moe_layer_end_index")
        is_in_range = self.count("moe_layer_start_index") <= index <= last
        return is_in_range and (index + 1) % self.size("moe_layer_interval") == 0

    def router(self) -> Iterable[WeightModule]:
        return (*super().router(), parameter(f"{LAYER}.{_BIAS}", 1, self.num_experts, keep_dtype=True))


class Param2Moe(MoeRow):
    """BharatGen's and Sarvam's, under the names of inclusionAI's Ling."""

    model_types = ("param2moe", "sarvam_moe")
    defaults = {"use_qk_norm": True}
    stored_names = {
        "embed_tokens": "word_embeddings",
        "self_attn": "attention",
        "qkv_proj": "query_key_value",
        "o_proj": "dense",
        "q_norm": "query_layernorm",
        "k_norm": "key_layernorm",
        "e_score_correction_bias": "expert_bias",
    }
    stored_fused = ("qkv_proj",)
    qk_norm, o_bias, score_correction = flag_of("use_qk_norm"), False, True


class DeepseekOcr(MoeRow):
    """DeepSeek's OCR models, and Baidu's that follows them."""

    model_types = ("deepseek_ocr2_text", "unlimited_ocr_text")
    towers = tuple(
        f"model.{name}"
        for name in ("sam_model.", "qwen2_model.", "vision_model.", "projector.", "image_newline", "view_seperator")
    )


class ExaoneMoe(MoeRow):
    """LG's, and rednote's dots.llm1."""

    model_types = ("exaone_moe", "dots1")
    stored_names = {_BIAS: f"{_BIAS}|mlp.e_score_correction_bias"}
    qk_norm = score_correction = True


class LongcatFlash(MoeRow):
    """Meituan. A layer is two dense ones beside one mixture, whose router may also choose to do nothing."""

    model_types = ("longcat_flash",)
    expert_width_key = "expert_ffn_hidden_size"
    num_layers = size_of("num_layers")
    is_latent = True

    def layer(self, index: int) -> Iterable[WeightModule]:
        dense = CompositeWeight("dense", (*self.norms(index), *self.attention(index), *self.gated_ffn(MLP, self.ffn)))
        for n in range(2):
            names = {name: f"{name}.{n}" for name in ("self_attn", *self.layer_norms)} | {"mlp": f"mlps.{n}"}
            yield renamed(with_stored_names(dense, names), f"{LAYER}.", f"{LAYER}.sublayers.{n}.")
        choices, router = self.num_experts + self.count("zero_expert_num"), f"{MLP}.router"
        yield parameter(f"{MLP}.gate.weight", choices, self.hidden, stored=f"{router}.classifier.weight")
        yield parameter(f"{LAYER}.{_BIAS}", choices, stored=f"{router}.e_score_correction_bias", keep_dtype=True)
        yield from self.routed_experts()


class PhiMoe(MoeRow):
    """Microsoft."""

    model_types = ("phimoe",)
    stored_names = MIXTRAL_FFN_NAMES | {"mlp": "block_sparse_moe|mlp", "mlp.gate": "block_sparse_moe.gate|mlp.router"}
    expert_width_key = "intermediate_size"
    norm_bias, head_bias = True, flag_of("lm_head_bias")


class MiniCpm5Moe(MoeRow):
    """OpenBMB."""

    model_types = ("minicpm5_moe",)
    stored_names = {"q_proj": "q_proj|q_gate_proj"}
    output_gate = "in q"
    score_correction = True


class Laguna(MoeRow):
    """Poolside."""

    model_types = ("laguna",)
    defaults = {"gating": True}
    stored_names = _ONE_SHARED_EXPERT | {_BIAS: f"mlp.experts.e_score_correction_bias|{_BIAS}"}
    shared_width = size_of("shared_expert_intermediate_size")
    qk_norm = score_correction = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.output_gate = "each head" if self.config.get("gating") in (True, "per-head") else "each element"

    def layer_heads(self, index: int) -> LayerHeads:
        count = self.per_layer("num_attention_heads_per_layer", index, self.heads.count)
        return LayerHeads.of(count, self.kv_heads.count, self.heads.width)


class Flint(MoeRow):
    """Recursive."""

    model_types = ("flint",)
    stored_names = _ONE_SHARED_EXPERT | {"sinks": "softmax_offset|sinks"}
    attention_extras = {"sinks": ["each_head"]}
    shared_width = size_of("shared_expert_intermediate_size")
    qk_norm = True


class Beam(MoeRow):
    """Reflection AI."""

    model_types = ("beam",)
    stored_names = _GATE_PROJ
    layer_norms = SANDWICH_NORMS
    attention_extras = {"gate_bias": ["each_head"]}
    output_gate = "each element"
    qk_norm = score_correction = True


class Aria(MoeRow):
    """Rhymes."""

    model_types = ("aria_text",)
    other_keys = {"n_shared_experts": "moe_num_shared_experts"}
    stored_names = {
        "gate": "router",
        "experts.gate_up_proj": "experts.fc1.weight",
        "experts.down_proj": "experts.fc2.weight",
    }
    expert_width_key, stacks_transposed = "intermediate_size", True


class SarvamMla(MoeRow):
    """Sarvam."""

    model_types = ("sarvam_mla",)
    is_latent = score_correction = True


class Axk1(SarvamMla):
    """SK Telecom."""

    model_types = ("axk1",)
    stored_names = {"mlp.post_mlp_layernorm": "post_mlp_layernorm|mlp.post_mlp_layernorm"}
    mixture_extras = {"post_mlp_layernorm.weight": ["hidden"]}


class SolarOpen(MoeRow):
    """Upstage's, and the text model of Z.ai's GLM-4.5V."""

    model_types = ("solar_open", "glm4v_moe_text")
    o_bias, score_correction = False, True
