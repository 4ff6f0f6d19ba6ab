"""The decoders before Llama: LayerNorm with biases, a QKV that is stored fused, and an FFN with no gate."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import ClassVar

from typing_extensions import override

from weightlib.checkpoint import ModelConfig
from weightlib.models.blocks import ATTENTION, LAYER, MLP, linear, norm, parameter
from weightlib.models.decoder import Decoder
from weightlib.splits import Fused, Heads
from weightlib.weights.module import WeightModule

_TRANSFORMER_NAMES = {"model": "transformer", "layers": "h", "model.norm": "transformer.ln_f"}
_MEGATRON_NAMES = {
    "qkv_proj": "query_key_value",
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}
_BLOOM_NAMES = _TRANSFORMER_NAMES | _MEGATRON_NAMES | {"self_attn": "self_attention"}


class ClassicDecoder(Decoder):
    """Its QKV is stored in one group for each KV head, unless a family overrides `stored_qkv`."""

    roots: ClassVar[tuple[str, ...]] = ("transformer.", "")
    layer_prefix = "h."
    #: The linears are stored as [in, out].
    transposed: ClassVar[bool] = False

    @property
    def stored_qkv(self) -> Fused:
        return Fused(repeat=self.kv_heads.count, **self.qkv.parts)

    @property
    def ffn_bias(self) -> bool:
        return True

    @property
    @override
    def ffn_width(self) -> int:
        return self.config.intermediate_size or 4 * self.hidden.extent

    @override
    def norms(self, index: int) -> Iterable[WeightModule]:
        return [norm(f"{LAYER}.{name}", self.hidden, bias=True) for name in self.layer_norms]

    @override
    def attention(self, index: int) -> Iterable[WeightModule]:
        hidden, transposed = self.hidden, self.transposed
        yield linear(f"{ATTENTION}.qkv_proj", self.stored_qkv, hidden, bias=self.qkv_bias, transposed=transposed)
        yield linear(f"{ATTENTION}.o_proj", hidden, self.heads, bias=self.o_bias, transposed=transposed)

    @override
    def feed_forward(self, index: int) -> Iterable[WeightModule]:
        yield linear(f"{MLP}.up_proj", self.ffn, self.hidden, bias=self.ffn_bias, transposed=self.transposed)
        yield linear(f"{MLP}.down_proj", self.hidden, self.ffn, bias=self.ffn_bias, transposed=self.transposed)

    @override
    def final_norm(self) -> WeightModule:
        return norm("model.norm", self.hidden, bias=True)


class HeadInterleaved(ClassicDecoder):
    """Each head has its own keys and values, stored beside its queries."""

    @property
    @override
    def stored_qkv(self) -> Fused:
        return Fused(repeat=self.heads.count, q=self.heads, k=self.heads, v=self.heads)


class Bloom(HeadInterleaved):
    model_types = ("bloom",)
    defaults = {"tie_word_embeddings": True}
    stored_names = _BLOOM_NAMES | {"embed_tokens": "word_embeddings", "embed_norm": "word_embeddings_layernorm"}
    qkv_bias = o_bias = True

    @property
    @override
    def ffn_width(self) -> int:
        return 4 * self.hidden.extent

    @override
    def inputs(self) -> Iterable[WeightModule]:
        return (*super().inputs(), norm("model.embed_norm", self.hidden, bias=True))


class GptNeox(HeadInterleaved):
    model_types = ("gpt_neox",)
    defaults = {"attention_bias": True}
    roots = ("gpt_neox.", "")
    layer_prefix = "layers."
    stored_head = ("embed_out.weight", "lm_head.weight")
    stored_names = _MEGATRON_NAMES | {
        "model": "gpt_neox",
        "model.norm": "gpt_neox.final_layer_norm",
        "embed_tokens": "embed_in",
        "self_attn": "attention",
    }


class Gpt2(ClassicDecoder):
    model_types = ("gpt2",)
    defaults = {"tie_word_embeddings": True}
    size_keys = {"intermediate_size": "n_inner"}
    stored_names = _TRANSFORMER_NAMES | {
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
    qkv_bias = o_bias = True
    transposed = True

    @classmethod
    @override
    def support(cls, config: ModelConfig) -> bool:
        return super().support(config) and not config.get("add_cross_attention")

    @property
    @override
    def stored_qkv(self) -> Fused:
        return self.qkv

    @override
    def inputs(self) -> Iterable[WeightModule]:
        positions = parameter("model.embed_positions.weight", self.size("max_position_embeddings"), self.hidden)
        return (*super().inputs(), positions)


class Falcon(ClassicDecoder):
    """One KV group, several, or one for each head. Attention and FFN may run side by side, behind one norm or two."""

    model_types = ("falcon", "RefinedWeb", "RefinedWebModel")
    defaults = {"tie_word_embeddings": True, "multi_query": True, "parallel_attn": True}
    size_keys = {"intermediate_size": "ffn_hidden_size", "num_key_value_heads": "num_kv_heads"}
    stored_names: Mapping[str, str] = _BLOOM_NAMES | {"embed_tokens": "word_embeddings"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        # The first release of Falcon-40B said so by its model type alone.
        self._is_grouped = self.flag("new_decoder_architecture") or self.config.model_type == "RefinedWeb"
        self._norm_count = 2
        if self.flag("parallel_attn"):
            stated = self.count("num_ln_in_parallel_attn") or (2 if self._is_grouped else 1)
            if stated == 2:
                self.stored_names = {
                    **self.stored_names,
                    "input_layernorm": "ln_attn",
                    "post_attention_layernorm": "ln_mlp",
                }
            else:
                self._norm_count = 1

    @cached_property
    @override
    def kv_heads(self) -> Heads:
        ungrouped = 1 if self.flag("multi_query") else self.heads.count
        count = self.size("num_key_value_heads") if self._is_grouped else ungrouped
        return Heads(count, self.heads.width, replicate=True, name="KV heads")

    @property
    @override
    def qkv_bias(self) -> bool:
        return self.flag("bias")

    o_bias = ffn_bias = qkv_bias

    @override
    def norms(self, index: int) -> Iterable[WeightModule]:
        return list(super().norms(index))[: self._norm_count]
