"""Qwen3-Next, 3.5 and 4: most layers have a gated delta net, and the others gate their attention's output."""

from collections.abc import Iterable
from typing import ClassVar

from weightlib import AtomicWeight, CkptWeightInfo, CompositeWeight, ConfigError, WeightModule
from weightlib.models.blocks import LAYER, linear, norm, parameter
from weightlib.models.latent import INDEXER
from weightlib.models.mixers import gated_delta_net
from weightlib.models.moe import MoeDecoder
from weightlib.models.rows import DecoderRow
from weightlib.splits import Dim, Even
from weightlib.splits.fused import Stretch

#: The parts around Qwen's speculative layers are stored once for all of them.
DRAFT_NAMES = {
    f"{LAYER}.enorm": "mtp.pre_fc_norm_embedding",
    f"{LAYER}.hnorm": "mtp.pre_fc_norm_hidden",
    f"{LAYER}.eh_proj": "mtp.fc",
    f"{LAYER}.shared_head.norm": "mtp.norm",
}


class Qwen35(DecoderRow):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_text")
    defaults = {"head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
    strict = qk_norm = True
    output_gate = "in q"
    draft_names = DRAFT_NAMES
    draft_period = 0
    delta_net_storage = "qkv, z"
    attention_kinds: ClassVar[tuple[str, ...]] = ("full_attention",)

    def recurrence(self) -> Iterable[WeightModule]:
        return gated_delta_net(self, self.delta_net_storage)

    def is_recurrent(self, index: int) -> bool:
        kinds = self.config.get("layer_types")
        if index >= self.num_layers:
            return False
        if kinds is None:
            return (index + 1) % self.size("full_attention_interval") != 0
        kind = kinds[index] if isinstance(kinds, list | tuple) and index < len(kinds) else None
        if kind not in ("linear_attention", *self.attention_kinds):
            raise ConfigError(
                f"layer_types in the config has {kind!r} for layer {index}: make it linear_attention or full_attention"
            )
        return bool(kind == "linear_attention")


class Qwen35Moe(Qwen35, MoeDecoder):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe", "qwen3_5_moe_text")
    defaults = Qwen35.defaults | {"shared_expert_intermediate_size": 512}


class Qwen3Next(Qwen35Moe):
    model_types = ("qwen3_next",)
    strict = False
    delta_net_storage = "interleaved"


class Qwen4(Qwen35):
    """Gated hyper-connections replace the norms, attention has an indexer, and some layers look up n-grams."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen4", "qwen4_text")
    strict = False
    layer_norms = ()
    draft_names = DRAFT_NAMES | {
        f"{LAYER}.e_proj": "mtp.fc_embedding",
        f"{LAYER}.h_proj": "mtp.fc_hidden",
        f"{LAYER}.hyper_connection_mixer": "mtp.hyper_connection_mixer",
    }
    attention_kinds = ("full_attention", "indexed_attention")

    @property
    def streams(self) -> int:
        return self.size("hc_count") * self.hidden.extent

    def layer(self, index: int) -> Iterable[WeightModule]:
        yield from super().layer(index)
        for name in (f"{LAYER}.attn_hyper_connection", f"{LAYER}.mlp_hyper_connection"):
            yield self._stream_mixer(name)
            yield parameter(f"{name}.block_inject_weight.weight", self.size("hc_count"), self.streams)
        if not self.is_recurrent(index) and (count := self.count("indexer_n_heads")):
            width = self.size("indexer_head_dim")
            yield linear(f"{INDEXER}.index_qk_proj", Dim((count + self.size("indexer_kv_heads")) * width), self.hidden)
            yield from (norm(f"{INDEXER}.{part}_layernorm", width) for part in "qk")
        if index + 1 in self.layer_numbers("ple_layer_ids"):
            yield from self._ngrams(f"{LAYER}.ple", index)

    def final_norm(self) -> WeightModule:
        return self._stream_mixer("model.hyper_connection_mixer")

    def draft_inputs(self) -> Iterable[WeightModule]:
        yield from (norm(f"{LAYER}.enorm", self.hidden), norm(f"{LAYER}.hnorm", self.streams))
        yield from (linear(f"{LAYER}.{x}_proj", Dim(self.hidden.extent), self.hidden, quantizable=False) for x in "eh")

    def draft_outputs(self) -> Iterable[WeightModule]:
        return [self._stream_mixer(f"{LAYER}.hyper_connection_mixer")]

    def _stream_mixer(self, name: str) -> WeightModule:
        rank = self.size("hc_lowrank")
        down = parameter(f"{name}.input_mix_weight_down.weight", rank, self.streams)
        up = parameter(f"{name}.input_mix_weight_up.weight", self.streams, rank)
        return CompositeWeight(name, [norm(f"{name}.hc_norm", self.streams), down, up])

    def _ngrams(self, name: str, index: int) -> Iterable[WeightModule]:
        width, count = self.count("ple_embed_dim") or self.hidden.extent, self.size("ngram_size")
        heads, table = (count - 1) * self.size("heads_per_ngram"), f"{name}.ple_embedding.ngram_embedding"
        # The table's length is a sum of primes, so the stored shapes give it.
        shapes = self.stored_shapes(table.format(i=index).removeprefix("model") + ".shard_")
        sizes = [shape[0] for n in range(len(shapes)) if (shape := shapes.get(f"{n}.weight"))]
        rows = Even(sum(sizes) or None, name="n-gram table", over="vocab_tp")
        stored = [CkptWeightInfo(f"{table}.shard_{n}.weight") for n in range(len(sizes))]
        split = (Stretch.pieces(rows, sizes) if sizes else rows, width // heads)
        yield AtomicWeight(
            f"{table}.weight", stored or [CkptWeightInfo(f"{table}.weight")], split=split, quantizable=False
        )
        lengths = {"layer_multipliers": count, "ngram_heads_vocab_sizes": heads, "ngram_heads_offsets": heads}
        for key, size in lengths.items():
            yield parameter(f"{name}.ple_embedding.{key}", size, keep_dtype=True, optional=True)
        yield linear(f"{name}.key_proj", Dim(self.streams), Dim(width))
        yield linear(f"{name}.value_proj", self.hidden, Dim(width))
        yield from (norm(f"{name}.norm_{part}", self.streams) for part in ("key", "query", "conv"))
        yield parameter(f"{name}.conv1d.weight", self.streams, 1, self.size("ple_conv_kernel_size"))


class Qwen4Moe(Qwen4, MoeDecoder):
    model_types = ("qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text")
    defaults = Qwen35Moe.defaults
