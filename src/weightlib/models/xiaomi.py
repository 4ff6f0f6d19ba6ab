"""MiMo and MiMo-V2."""

from collections.abc import Iterable

from weightlib import WeightModule
from weightlib.models.blocks import ATTENTION, linear, parameter
from weightlib.models.rows import FINAL_LAYERNORM, ROUTED_EXPERTS_KEY, DecoderRow, LayerHeads, MoeRow
from weightlib.splits import Fused, Heads
from weightlib.splits.dims import BundledHeads


class Mimo(DecoderRow):
    model_types = ("mimo",)
    draft_names = FINAL_LAYERNORM | {"enorm": "token_layernorm", "hnorm": "hidden_layernorm", "eh_proj": "input_proj"}
    qkv_bias, o_bias = True, False


class MimoV2(MoeRow):
    """Sliding-window layers have more KV heads than the others, and sinks."""

    model_types = ("mimo_v2_flash", "mimo_v2")
    defaults = {"first_k_dense_replace": 1, "add_swa_attention_sink_bias": True}
    other_keys = {"layer_types": "hybrid_layer_pattern"}
    size_keys = ROUTED_EXPERTS_KEY
    stored_names = {"sinks": "attention_sink_bias|sinks"}
    draft_names = FINAL_LAYERNORM | {"post_attention_layernorm": "pre_mlp_layernorm"}
    score_correction, o_bias = True, False

    def layer_heads(self, index: int) -> LayerHeads:
        keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
        sizes = [self.heads.count, self.kv_heads.count, self.heads.width, self.count("v_head_dim")]
        if self._slides(index):
            sizes[1] *= 2
            sizes = [self.count(f"swa_{key}") or size for key, size in zip(keys, sizes, strict=True)]
        q, k, v = LayerHeads.of(*sizes)
        # A key head is a block and a half of the released FP8.
        return LayerHeads(q, k := BundledHeads(k), BundledHeads(v, k))

    def qkv_projection(self, heads: LayerHeads) -> WeightModule:
        if self.config.get("attention_projection_layout") != "fused_qkv":
            return super().qkv_projection(heads)
        rows = Fused(repeat=self.kv_heads.count, q=heads.q, k=heads.k, v=heads.v)
        return linear(f"{ATTENTION}.qkv_proj", rows, self.hidden, bias=self.qkv_bias)

    def attention(self, index: int) -> Iterable[WeightModule]:
        yield from super().attention(index)
        if self.flag("add_swa_attention_sink_bias" if self._slides(index) else "add_full_attention_sink_bias"):
            yield parameter(f"{ATTENTION}.sinks", Heads(self.layer_heads(index).q.count))

    def is_sparse(self, index: int) -> bool:
        return index < self.num_layers and super().is_sparse(index)

    def _slides(self, index: int) -> bool:
        usual = int(index > 0 and (index + 1) % 6 > 0)
        return index >= self.num_layers or self.per_layer("layer_types", index, usual) in (1, "sliding_attention")
