"""DeepSeek-V2 to V4, and the pieces of theirs that other makers have taken up."""

from collections.abc import Iterable
from typing import ClassVar

from weightlib import ModelConfig, WeightModule
from weightlib.models.blocks import ATTENTION, LAYER, MLP, hyper_connection, kv_heads, linear, norm, parameter
from weightlib.models.latent import INDEXER, LATENT_DEFAULTS, has_indexer, indexer, latent_attention
from weightlib.models.moe import MoeDecoder
from weightlib.models.rows import MIXTRAL_FFN_NAMES, ROUTED_EXPERTS_KEY, DecoderRow, MoeRow
from weightlib.splits import Dim, Heads


class DeepseekV2(MoeDecoder):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v2",)
    defaults = LATENT_DEFAULTS | {"n_shared_experts": 2}
    size_keys = ROUTED_EXPERTS_KEY

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        # DeepSeek-VL2 has V2's model type and V3's router.
        self.score_correction |= self.config.get("topk_method") == "noaux_tc"

    def attention(self, index: int) -> Iterable[WeightModule]:
        return latent_attention(self)


class DeepseekV3(DeepseekV2):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "kimi_k2")
    defaults = LATENT_DEFAULTS | {"n_shared_experts": 1, "first_k_dense_replace": 3}
    score_correction = True


class LatentMoe(MoeRow):
    """DeepSeek-V3's weights, which many later models share."""

    defaults = DeepseekV3.defaults
    size_keys = ROUTED_EXPERTS_KEY
    is_latent = score_correction = True


class DeepseekV32(LatentMoe):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v32",)
    defaults = LatentMoe.defaults | {"index_n_heads": 64, "index_head_dim": 128}

    def attention(self, index: int) -> Iterable[WeightModule]:
        return (*super().attention(index), *(indexer(self) if has_indexer(self, index) else ()))


HYPER_CONNECTION_NAMES = {
    f"{block}_hc.{key}": f"hc_{block}_{key}|{block}_hc.{key}"
    for block in ("attn", "ffn")
    for key in ("fn", "base", "scale")
}


def hyper_connections(family: DecoderRow, is_constrained: bool = True) -> Iterable[WeightModule]:
    """One before the attention and one before the FFN. The constrained kind also mixes each stream into the others."""
    streams = family.size("hc_mult")
    mixes, scales = ((2 + streams) * streams, 3) if is_constrained else (2 * streams, 2)
    return [hyper_connection(f"{LAYER}.{b}_hc", streams, family.hidden.extent, mixes, scales) for b in ("attn", "ffn")]


def stream_merger(family: DecoderRow, name: str) -> WeightModule:
    streams = family.size("hc_mult")
    return hyper_connection(name, streams, family.hidden.extent, streams, 1)


class DeepseekV4(MoeRow):
    """All heads share one KV head, and groups of them share a low-rank output projection."""

    model_types = ("deepseek_v4", "deepseek_ref")
    defaults = {"n_shared_experts": 1, "num_hash_layers": 3, "hc_mult": 4}
    size_keys = ROUTED_EXPERTS_KEY
    stored_head = ("head.weight", "lm_head.weight")
    stored_names = {
        **MIXTRAL_FFN_NAMES,
        **HYPER_CONNECTION_NAMES,
        **{f"hc_head.{key}": f"hc_head_{key}|hc_head.hc_{key}" for key in ("fn", "base", "scale")},
        **{f"{part}_proj": f"w{part}|{part}_proj" for part in ("q_a", "q_b", "kv", "o_a", "o_b")},
        "embed_tokens": "embed|embed_tokens",
        "input_layernorm": "attn_norm|input_layernorm",
        "post_attention_layernorm": "ffn_norm|post_attention_layernorm",
        "self_attn": "attn|self_attn",
        "mlp": "ffn|mlp",
        "sinks": "attn_sink|sinks",
        "q_a_layernorm": "q_norm|q_a_norm",
        "kv_norm": "kv_norm|norm",
        "norm": "norm|kv_norm",
        "score_proj": "wgate|gate_proj",
        "ape": "ape|position_bias",
        "indexer.compressor": "indexer.compressor|compressor.indexer",
        "indexer.wq_b": "indexer.wq_b|compressor.indexer.q_b_proj",
        "indexer.weights_proj": "indexer.weights_proj|compressor.indexer.scorer.weights_proj",
        "e_score_correction_bias": "bias|e_score_correction_bias",
    }
    draft_names = {"shared_head.norm": "norm", "shared_head.head": "head", "embed_tokens": "emb.tok_emb"}

    def layer(self, index: int) -> Iterable[WeightModule]:
        usual = "hash_moe" if index < self.count("num_hash_layers") else "moe"
        if self.per_layer("mlp_layer_types", index, usual) == "hash_moe" and index < self.num_layers:
            # A table gives each token's experts.
            yield parameter(f"{MLP}.gate.tid2eid", self.vocab.extent, self.size("num_experts_per_tok"), keep_dtype=True)
        else:
            yield parameter(f"{MLP}.gate.e_score_correction_bias", self.num_experts, keep_dtype=True)
        yield from (*super().layer(index), *hyper_connections(self))

    def attention(self, index: int) -> Iterable[WeightModule]:
        rank, heads = Dim(self.size("q_lora_rank")), self.heads
        groups = Heads(self.size("o_groups"), self.size("o_lora_rank"), name="output groups")
        yield linear(f"{ATTENTION}.q_a_proj", rank, self.hidden)
        yield norm(f"{ATTENTION}.q_a_layernorm", rank)
        yield linear(f"{ATTENTION}.q_b_proj", heads, rank)
        yield linear(f"{ATTENTION}.kv_proj", kv_heads(1, heads.width), self.hidden)
        yield norm(f"{ATTENTION}.kv_norm", heads.width)
        yield parameter(f"{ATTENTION}.sinks", self.each_head, keep_dtype=True)
        yield linear(f"{ATTENTION}.o_a_proj", groups, Dim(heads.extent // groups.count))
        yield linear(f"{ATTENTION}.o_b_proj", self.hidden, groups)
        ratio, is_indexed = self._compression(index)
        if ratio:
            yield from self._compressor(ATTENTION, ratio, heads.width, is_indexed)
        if is_indexed:
            count, width = self.size("index_n_heads"), self.size("index_head_dim")
            yield linear(f"{INDEXER}.wq_b", Dim(count * width), rank)
            yield linear(f"{INDEXER}.weights_proj", Dim(count), self.hidden, quantizable=False)
            yield from self._compressor(INDEXER, ratio, width, overlaps=True)

    def outputs(self) -> Iterable[WeightModule]:
        return (stream_merger(self, "model.hc_head"), *super().outputs())

    def draft_inputs(self) -> Iterable[WeightModule]:
        *others, _eh_proj = super().draft_inputs()
        return (*others, *(linear(f"{LAYER}.{x}_proj", Dim(self.hidden.extent), self.hidden) for x in "eh"))

    def draft_outputs(self) -> Iterable[WeightModule]:
        return (stream_merger(self, f"{LAYER}.hc_head"), *super().draft_outputs())

    def _compression(self, index: int) -> tuple[int, bool]:
        """How many tokens make one entry of the cache, if any do, and whether an indexer chooses among the entries."""
        if index >= self.num_layers:
            return 0, False
        if not self.config.get("layer_types"):
            ratio = self.count(f"compress_ratios.{index}")
            return ratio, ratio == 4
        kind = self.per_layer("layer_types", index)
        return self.count(f"compress_rates.{kind}"), kind == "compressed_sparse_attention"

    def _compressor(self, parent: str, ratio: int, width: int, overlaps: bool) -> Iterable[WeightModule]:
        rows = Dim(2 * width if overlaps else width)
        yield parameter(f"{parent}.compressor.ape", ratio, rows, keep_dtype=True)
        yield linear(f"{parent}.compressor.kv_proj", rows, self.hidden, quantizable=False)
        yield linear(f"{parent}.compressor.score_proj", rows, self.hidden, quantizable=False)
        yield norm(f"{parent}.compressor.norm", width)
