"""Gemma 1 to 4. Their norms are returned as stored: before 4, the model adds 1 to them."""

import re
from collections.abc import Iterable
from typing import ClassVar

from weightlib import WeightModule
from weightlib.models.blocks import ATTENTION, LAYER, MLP, linear, norm, parameter
from weightlib.models.decoder import Decoder, dense_ffn
from weightlib.models.rows import TIED, LayerHeads, MoeRow
from weightlib.splits import Dim, Even, Fused

_SANDWICH = (*Decoder.layer_norms, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_DEFAULTS = TIED | {"head_dim": 256}
_SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}


class Gemma(Decoder):
    model_types = ("gemma",)
    defaults = _DEFAULTS


class Gemma2(Decoder):
    model_types = ("gemma2",)
    defaults = _DEFAULTS
    nested_defaults = _SIZES | {"vocab_size": 256000}
    layer_norms = _SANDWICH


class Gemma3(Decoder):
    model_types = ("gemma3", "gemma3_text")
    defaults = _DEFAULTS | {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
    nested_defaults = _SIZES | {"vocab_size": 262208}
    layer_norms = _SANDWICH
    qk_norm = True


class Gemma4(MoeRow):
    """Global layers have heads of their own size, the last layers may reuse earlier keys, and experts join the FFN."""

    model_types: ClassVar[tuple[str, ...]] = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
    defaults = _DEFAULTS | {"global_head_dim": 512}
    other_keys = {"moe_intermediate_size": "expert_intermediate_size"}
    stored_names = {"mlp.gate": "router.proj", "mlp.router": "router", "mlp.experts": "experts|moe.experts"}
    layer_norms = _SANDWICH
    layer_extras = {"layer_scalar": [1]}
    mixture_extras = {"router.scale": ["hidden"], "router.per_expert_scale": ["num_experts"]}

    def inputs(self) -> Iterable[WeightModule]:
        yield from super().inputs()
        if width := self.count("hidden_size_per_layer_input"):
            vocab = Even(self.size("vocab_size_per_layer_input"), name="per-layer vocabulary", over="vocab_tp")
            yield parameter("model.embed_tokens_per_layer.weight", vocab, self.num_layers * width)
            yield linear("model.per_layer_model_projection", Dim(self.num_layers * width), self.hidden)
            yield norm("model.per_layer_projection_norm", width)

    def layer_heads(self, index: int) -> LayerHeads:
        kv_count, width = self.kv_heads.count, self.heads.width
        if self.config.get("per_layer_config") is not None:
            return self._overridden_heads(index)
        if self._is_global(index):
            width = self.size("global_head_dim")
            kv_count = (self.flag("attention_k_eq_v") and self.count("num_global_key_value_heads")) or kv_count
        return LayerHeads.of(self.heads.count, kv_count, width)

    def attention(self, index: int) -> Iterable[WeightModule]:
        heads = self.layer_heads(index)
        if index in self._reusing_layers:
            yield linear(f"{ATTENTION}.q_proj", heads.q, self.hidden, bias=self.qkv_bias)
        else:
            parts = "qkk" if self.flag("attention_k_eq_v") and self._is_global(index) else "qkv"
            rows, stored = Fused(q=heads.q, k=heads.k, v=heads.v), [f"{ATTENTION}.{part}_proj" for part in parts]
            yield linear(f"{ATTENTION}.qkv_proj", rows, self.hidden, stored=stored, bias=self.qkv_bias)
            yield norm(f"{ATTENTION}.k_norm", heads.k.width)
        yield norm(f"{ATTENTION}.q_norm", heads.q.width)
        yield linear(f"{ATTENTION}.o_proj", self.hidden, heads.output, bias=self.o_bias)
        yield self.cache_scales

    def feed_forward(self, index: int) -> Iterable[WeightModule]:
        is_wide = self.flag("use_double_wide_mlp") and 0 < self._reusing_layers.start <= index
        yield from self.gated_ffn(MLP, dense_ffn(2 * self.ffn_width if is_wide else self.ffn_width))
        if self.flag("enable_moe_block"):
            yield from (*self.router(), *self.routed_experts())
            names = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
            yield from (norm(f"{LAYER}.{name}", self.hidden) for name in names)
        if width := self.count("hidden_size_per_layer_input"):
            yield linear(f"{LAYER}.per_layer_input_gate", Dim(width), self.hidden)
            yield linear(f"{LAYER}.per_layer_projection", self.hidden, Dim(width))
            yield norm(f"{LAYER}.post_per_layer_input_norm", self.hidden)

    def ignored(self) -> Iterable[str]:
        # The releases store keys and values that these layers never compute.
        unused = (rf"(^|\.){re.escape(self._root)}layers\.{n}\.self_attn\.[kv]_" for n in self._reusing_layers)
        return (*super().ignored(), *unused)

    @property
    def _reusing_layers(self) -> range:
        return range(max(self.num_layers - self.count("num_kv_shared_layers"), 0), self.num_layers)

    def _overridden_heads(self, index: int) -> LayerHeads:
        """As transformers saves them, by layer number with or without zeros in front."""
        spellings = (n for n in self.config.get("per_layer_config") if str(n).lstrip("0") == str(index).lstrip("0"))
        own = f"per_layer_config.{next(spellings, index)}"
        keys = ("num_attention_heads", "num_key_value_heads", "head_dim")
        return LayerHeads.of(*(self.count(f"{own}.{key}") or self.size(key) for key in keys))

    def _is_global(self, index: int) -> bool:
        usual = "sliding_attention" if (index + 1) % 6 else "full_attention"
        return index == self.num_layers - 1 or self.per_layer("layer_types", index, usual) == "full_attention"


class Gemma4Assistant(Gemma4):
    """A draft, which reads the keys and the hidden states of a Gemma 4."""

    model_types = ("gemma4_assistant", "gemma4_unified_assistant")
    output_extras = {
        "pre_projection.weight": ["hidden", None],
        "post_projection.weight": ["backbone_hidden_size", "hidden"],
        "masked_embedding.centroids.weight?": [None, "hidden"],
    }

    def outputs(self) -> Iterable[WeightModule]:
        order = parameter("masked_embedding.token_ordering", self.vocab.extent, optional=True, keep_dtype=True)
        return (*super().outputs(), order)
