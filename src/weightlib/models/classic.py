"""The decoders before Llama: LayerNorm with biases, often a QKV that is stored fused, and an FFN with no gate."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from weightlib import ModelConfig, WeightModule
from weightlib.models.blocks import ATTENTION, MLP, kv_heads, linear
from weightlib.models.decoder import Decoder
from weightlib.models.rows import TIED, DecoderRow, LayerHeads, flag_of
from weightlib.splits import Fused, Heads

_TRANSFORMER_NAMES = {"model": "transformer", "layers": "h", "model.norm": "transformer.ln_f"}
_MEGATRON_NAMES = {
    "qkv_proj": "query_key_value",
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}
_BLOOM_NAMES = _TRANSFORMER_NAMES | _MEGATRON_NAMES | {"self_attn": "self_attention"}
GPT2_NAMES = _TRANSFORMER_NAMES | {
    "embed_tokens": "wte",
    "embed_positions": "wpe",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn": "attn",
    "qkv_proj": "c_attn",
    "o_proj": "c_proj",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}
_POSITIONS = {"model.embed_positions.weight": ["max_position_embeddings", "hidden"]}


class ClassicDecoder(DecoderRow):
    """Its QKV is stored in three tensors."""

    roots: ClassVar[tuple[str, ...]] = ("transformer.", "")
    layer_prefix = "h."
    qkv_bias = o_bias = ffn_bias = norm_bias = True
    is_gated = False

    @property
    def ffn_width(self) -> int:
        return self.config.intermediate_size or 4 * self.hidden.extent


class GroupedQkv(ClassicDecoder):
    """Its QKV is stored in one tensor, with a group for each KV head, unless a family overrides `stored_qkv`."""

    @property
    def stored_qkv(self) -> Fused:
        return Fused(repeat=self.kv_heads.count, **self.qkv.parts)

    def qkv_projection(self, heads: LayerHeads) -> WeightModule:
        return linear(f"{ATTENTION}.qkv_proj", self.stored_qkv, self.hidden, bias=self.qkv_bias)


class HeadInterleaved(GroupedQkv):
    """Each head has its own keys and values, stored beside its queries."""

    @property
    def stored_qkv(self) -> Fused:
        return Fused(repeat=self.heads.count, q=self.heads, k=self.heads, v=self.heads)


class Bloom(HeadInterleaved):
    model_types, strict = ("bloom",), True
    defaults = TIED
    stored_names = _BLOOM_NAMES | {"embed_tokens": "word_embeddings", "embed_norm": "word_embeddings_layernorm"}
    input_extras = {"model.embed_norm.weight": ["hidden"], "model.embed_norm.bias": ["hidden"]}

    @property
    def ffn_width(self) -> int:
        return 4 * self.hidden.extent


class GptNeox(HeadInterleaved):
    model_types, strict = ("gpt_neox",), True
    defaults = {"attention_bias": True}
    roots, layer_prefix = ("gpt_neox.", ""), "layers."
    stored_head = ("embed_out.weight", "lm_head.weight")
    stored_names = _MEGATRON_NAMES | {
        "model": "gpt_neox",
        "model.norm": "gpt_neox.final_layer_norm",
        "embed_tokens": "embed_in",
        "self_attn": "attention",
    }
    qkv_bias = o_bias = flag_of("attention_bias")


class Persimmon(HeadInterleaved):
    model_types = ("persimmon",)
    defaults = {"qk_layernorm": True}
    roots, layer_prefix = Decoder.roots, "layers."
    stored_names = _MEGATRON_NAMES | {"norm": "final_layernorm", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
    qk_norm, qk_norm_bias = flag_of("qk_layernorm"), True


class Gpt2(ClassicDecoder):
    """Its linears are stored as [in, out]."""

    model_types, strict = ("gpt2",), True
    defaults = TIED
    size_keys = {"intermediate_size": "n_inner"}
    stored_names = GPT2_NAMES
    input_extras = _POSITIONS

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        return super().support(config) and not config.get("add_cross_attention")

    def attention(self, index: int) -> Iterable[WeightModule]:
        yield linear(f"{ATTENTION}.qkv_proj", self.qkv, self.hidden, bias=True, transposed=True)
        yield linear(f"{ATTENTION}.o_proj", self.hidden, self.heads, bias=True, transposed=True)

    def feed_forward(self, index: int) -> Iterable[WeightModule]:
        yield linear(f"{MLP}.up_proj", self.ffn, self.hidden, bias=True, transposed=True)
        yield linear(f"{MLP}.down_proj", self.hidden, self.ffn, bias=True, transposed=True)


class Gpt1(Gpt2):
    model_types, strict = ("openai-gpt",), False
    layer_norms, has_final_norm = ("attn_norm", "mlp_norm"), False
    stored_names = GPT2_NAMES | {
        "embed_tokens": "tokens_embed",
        "embed_positions": "positions_embed",
        "attn_norm": "ln_1",
        "mlp_norm": "ln_2",
    }


class GptBigCode(GroupedQkv):
    model_types = ("gpt_bigcode",)
    defaults = TIED | {"multi_query": True}
    size_keys = {"intermediate_size": "n_inner"}
    stored_names = GPT2_NAMES
    input_extras = _POSITIONS

    @cached_property
    def kv_heads(self) -> Heads:
        return kv_heads(1 if self.flag("multi_query") else self.heads.count, self.heads.width)


class GptNeo(ClassicDecoder):
    model_types = ("gpt_neo",)
    defaults = TIED
    stored_names = GPT2_NAMES | {"self_attn": "attn.attention", "o_proj": "out_proj"}
    input_extras = _POSITIONS
    qkv_bias = False


class GptJ(ClassicDecoder):
    model_types = ("gptj",)
    size_keys = {"intermediate_size": "n_inner"}
    stored_names = GPT2_NAMES | {
        "qkv_proj": "qkv_proj",
        "o_proj": "out_proj",
        "up_proj": "fc_in",
        "down_proj": "fc_out",
    }
    layer_norms = ("input_layernorm",)
    qkv_bias, o_bias, head_bias = False, False, True


class CodeGen(GroupedQkv, GptJ):
    """Its QKV is stored as the four ranks that trained it held it, with the values before the keys."""

    model_types = ("codegen",)

    @property
    def stored_qkv(self) -> Fused:
        return Fused(repeat=4, q=self.heads, v=self.heads, k=self.heads).fused_as("q", "k", "v")


class Mpt(ClassicDecoder):
    model_types = ("mpt",)
    defaults = TIED | {"no_bias": True, "expansion_ratio": 4}
    layer_prefix = "blocks."
    stored_names = {
        **{key: GPT2_NAMES[key] for key in ("model", "embed_tokens", "embed_positions", "self_attn")},
        "model.norm": "transformer.norm_f",
        "layers": "blocks",
        "input_layernorm": "norm_1",
        "post_attention_layernorm": "norm_2",
        "qkv_proj": "Wqkv",
        "o_proj": "out_proj",
        "mlp": "ffn",
    }
    stored_fused = ("qkv_proj",)
    input_extras = {"model.embed_positions.weight?": [None, "hidden"]}  # ALiBi needs none.
    qkv_bias = o_bias = ffn_bias = norm_bias = False

    @property
    def ffn_width(self) -> int:
        return self.size("expansion_ratio") * self.hidden.extent


class Falcon(GroupedQkv):
    """One KV group, several, or one for each head. Attention and FFN may run side by side, behind one norm or two."""

    model_types, strict = ("falcon", "RefinedWeb", "RefinedWebModel"), True
    defaults = TIED | {"multi_query": True, "parallel_attn": True}
    size_keys = {"intermediate_size": "ffn_hidden_size", "num_key_value_heads": "num_kv_heads"}
    stored_names: Mapping[str, str] = _BLOOM_NAMES | {"embed_tokens": "word_embeddings"}
    qkv_bias = o_bias = ffn_bias = flag_of("bias")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        # The first release of Falcon-40B said so by its model type alone.
        self._is_grouped = self.flag("new_decoder_architecture") or self.config.model_type == "RefinedWeb"
        self._norm_count = 2
        if self.flag("parallel_attn"):
            self._norm_count = self.count("num_ln_in_parallel_attn") or (2 if self._is_grouped else 1)
            if self._norm_count == 2:
                side_by_side = {"input_layernorm": "ln_attn", "post_attention_layernorm": "ln_mlp"}
                self.stored_names = {**self.stored_names, **side_by_side}

    @cached_property
    def kv_heads(self) -> Heads:
        ungrouped = 1 if self.flag("multi_query") else self.heads.count
        return kv_heads(self.size("num_key_value_heads") if self._is_grouped else ungrouped, self.heads.width)

    def norm_names(self, index: int) -> Sequence[str]:
        return self.layer_norms if self._norm_count == 2 else ("input_layernorm",)
