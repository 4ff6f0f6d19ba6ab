"""Dense decoders that differ little from Llama, in the order of their makers."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

from weightlib import ModelConfig, WeightModule
from weightlib.models.blocks import ATTENTION, MLP, linear, norm, spanning_norm
from weightlib.models.classic import GPT2_NAMES
from weightlib.models.rows import POST_NORMS, SANDWICH_NORMS, TIED, DecoderRow, flag_of
from weightlib.splits import Dim, Even, Fused


class LikeLlama(DecoderRow):
    model_types = ("cwm", "internlm3", "iquestcoder")


class LikeLlamaTied(DecoderRow):
    model_types = ("granite_docling_text", "smollm3")
    defaults = TIED


class Olmo(DecoderRow):
    """Ai2. Its norms have no weights."""

    model_types = ("olmo",)
    layer_norms = ()
    has_final_norm = False


class Molmo2(DecoderRow):
    """Ai2. Its embedding is stored in two parts, whose sizes depend on the writer, so both stay whole."""

    model_types = ("molmo2_text",)
    roots, layer_prefix = ("model.transformer.", "transformer."), "blocks."
    stored_names = {
        "model": "model.transformer",
        "model.norm": "model.transformer.ln_f",
        "layers": "blocks",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ff_norm",
        "qkv_proj": "att_proj",
        "o_proj": "attn_out",
        "gate_up_proj": "ff_proj",
        "down_proj": "ff_out",
    }
    stored_fused = ("qkv_proj",)
    qk_norm, o_bias = True, False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.qk_norm_kind = "all heads" if self.config.get("qk_norm_type") == "olmo" else "shared"

    def inputs(self) -> Iterable[WeightModule]:
        return self.extras("model.wte.", dict.fromkeys(("embedding", "new_embedding"), (None, "hidden")))

    def feed_forward(self, index: int) -> Iterable[WeightModule]:
        yield linear(f"{MLP}.gate_up_proj", Fused(up=self.ffn, gate=self.ffn).fused_as("gate", "up"), self.hidden)
        yield linear(f"{MLP}.down_proj", self.hidden, self.ffn)


class Molmo3(Molmo2):
    model_types = ("molmo3_text",)
    stored_names = Molmo2.stored_names | {
        "self_attn.qkv_proj": "att_proj",
        "self_attn.o_proj": "attn_out",
        "self_attn.q_norm": "q_norm",
        "self_attn.k_norm": "k_norm",
        "mlp.gate_up_proj": "ff_proj",
        "mlp.down_proj": "ff_out",
    }


class Qwen2Omni(DecoderRow):
    """Alibaba."""

    model_types = ("qwen2_5_omni_text",)
    qkv_bias, o_bias = True, False


class Arcee(DecoderRow):
    """Arcee's, and the text model of NVIDIA's Cosmos 3 Edge."""

    model_types = ("arcee", "cosmos3_edge_text")
    stored_names = {f"{part}_proj": f"{part}_proj|to_{part}" for part in "qkv"} | {"o_proj": "o_proj|to_out"}
    is_gated = False


class Ernie45(DecoderRow):
    """Baidu."""

    model_types = ("ernie4_5", "paddleocr_vl_text")
    defaults = TIED | {"head_dim": 128}
    qkv_bias = o_bias = ffn_bias = flag_of("use_bias")


class Starcoder2(DecoderRow):
    """BigCode."""

    model_types = ("starcoder2",)
    defaults = TIED | {"use_bias": True}
    stored_names = {"up_proj": "c_fc", "down_proj": "c_proj"}
    qkv_bias = o_bias = ffn_bias = flag_of("use_bias")
    norm_bias, is_gated = True, False


class SeedOss(DecoderRow):
    """ByteDance."""

    model_types = ("seed_oss",)
    defaults = {"attention_bias": True, "head_dim": 128}
    o_bias = flag_of("attention_out_bias")


class VaultGemma(DecoderRow):
    """Google."""

    model_types = ("vaultgemma",)
    defaults = TIED | {"head_dim": 256}
    layer_norms = ("input_layernorm", "pre_feedforward_layernorm")


class Jais2(DecoderRow):
    """Inception."""

    model_types = ("jais2",)
    defaults = {"attention_bias": True, "mlp_bias": True}
    norm_bias, is_gated = True, False


class NanoChat(Olmo):
    """Karpathy."""

    model_types = ("nanochat",)
    stored_names = {"up_proj": "fc1", "down_proj": "fc2"}
    is_gated = False


class Helium(DecoderRow):
    """Kyutai."""

    model_types = ("helium",)
    o_bias = False


class Exaone(DecoderRow):
    """LG."""

    model_types = ("exaone",)
    roots, layer_prefix = ("transformer.", ""), "h."
    stored_names = GPT2_NAMES | {
        "self_attn": "attn.attention",
        "o_proj": "out_proj",
        "gate_proj": "c_fc_0",
        "up_proj": "c_fc_1",
    }


class Exaone4(DecoderRow):
    model_types = ("exaone4",)
    layer_norms = POST_NORMS
    qk_norm = True


class MuseGlimmer(DecoderRow):
    """Meta."""

    model_types = ("muse_glimmer_text",)
    stored_names = {"self_attn.g_proj": "self_attn.gate_proj"}
    layer_norms = SANDWICH_NORMS
    output_gate = "each element"


class BitNet(DecoderRow):
    """Microsoft. It normalizes the inputs of both row-parallel linears."""

    model_types = ("bitnet",)

    def layer(self, index: int) -> Iterable[WeightModule]:
        yield from super().layer(index)
        yield spanning_norm(f"{ATTENTION}.attn_sub_norm", self.heads)
        yield spanning_norm(f"{MLP}.ffn_sub_norm", self.ffn)

    @cached_property
    def ffn(self) -> Dim:
        return Even(self.ffn_width, name="FFN width", over="tp")  # Padding would change the norm's mean.


class Phi(DecoderRow):
    model_types = ("phi",)
    stored_names = {
        "model.norm": "model.final_layernorm",
        "o_proj": "dense",
        "up_proj": "fc1",
        "down_proj": "fc2",
        "q_norm": "q_layernorm",
        "k_norm": "k_layernorm",
    }
    layer_norms = ("input_layernorm",)
    qkv_bias = o_bias = ffn_bias = norm_bias = head_bias = qk_norm_bias = True
    qk_norm, is_gated = flag_of("qk_layernorm"), False


class HyperClovaX(DecoderRow):
    """Naver."""

    model_types = ("hyperclovax",)
    defaults = {"use_post_norm": True}

    def norm_names(self, index: int) -> Sequence[str]:
        return (*self.layer_norms, "post_norm1", "post_norm2") if self.flag("use_post_norm") else self.layer_norms


class Nemotron(DecoderRow):
    """NVIDIA."""

    model_types = ("nemotron",)
    norm_bias, is_gated = True, False


class MiniCpm3(DecoderRow):
    """OpenBMB's, and Tencent's Youtu."""

    model_types = ("minicpm3", "youtu")
    defaults = TIED
    is_latent = True


class StableLm(DecoderRow):
    """Stability AI."""

    model_types = ("stablelm",)
    qkv_bias, o_bias, norm_bias = flag_of("use_qkv_bias"), False, True

    def norm_names(self, index: int) -> Sequence[str]:
        return ("input_layernorm",) if self.flag("use_parallel_residual") else self.layer_norms

    def attention(self, index: int) -> Iterable[WeightModule]:
        yield from super().attention(index)
        if self.flag("qk_layernorm"):  # Each head's norm is a tensor of its own, so every rank gets them all.
            for part, heads in (("q", self.heads), ("k", self.kv_heads)):
                yield from (norm(f"{ATTENTION}.{part}_layernorm.norms.{n}", heads.width) for n in range(heads.count))


class Apertus(DecoderRow):
    """The Swiss AI Initiative."""

    model_types = ("apertus", "apertus1p5_text")
    stored_names = {"input_layernorm": "attention_layernorm", "post_attention_layernorm": "feedforward_layernorm"}
    layer_extras = {f"mlp.act_fn.{name}?": [] for name in ("alpha_p", "alpha_n", "beta", "eps")}
    qk_norm, is_gated = True, False


class Glm(DecoderRow):
    """Z.ai."""

    model_types: ClassVar[tuple[str, ...]] = ("glm",)
    defaults = {"attention_bias": True}
    stored_fused = ("gate_up_proj",)
    o_bias = False


class Glm4(Glm):
    model_types: ClassVar[tuple[str, ...]] = ("glm4", "glm4v_text")
    layer_norms = (*Glm.layer_norms, "post_self_attn_layernorm", "post_mlp_layernorm")


class GlmOcr(Glm4):
    model_types = ("glm_ocr_text",)
    qkv_bias = False
