"""Falcon, whose QKV is interleaved by KV group: one group, several, or one for each head."""

from collections.abc import Iterable
from functools import cached_property

from weightlib.models.blocks import ATTENTION, LAYER, MLP, linear, norm
from weightlib.models.decoder import Decoder
from weightlib.splits import Fused, Heads
from weightlib.weights.module import WeightModule

BLOCK = "transformer.h.{i}"


class Falcon(Decoder):
    model_types = ("falcon", "RefinedWeb", "RefinedWebModel")
    defaults = {"tie_word_embeddings": True, "multi_query": True, "parallel_attn": True}
    roots = ("transformer.", "")
    layer_prefix = "h."
    stored_embedding = "transformer.word_embeddings.weight"

    @property
    def _is_grouped(self) -> bool:
        # The first release of Falcon-40B said so by its model type alone.
        return self.flag("new_decoder_architecture") or self.config.model_type == "RefinedWeb"

    @cached_property
    def kv_heads(self) -> Heads:
        ungrouped = 1 if self.flag("multi_query") else self.heads.count
        count = self.size("num_key_value_heads") if self._is_grouped else ungrouped
        return Heads(count, self.heads.width, replicate=True, name="KV heads")

    @property
    def ffn_width(self) -> int:
        return self.config.intermediate_size or 4 * self.hidden.extent

    def layer(self, index: int) -> Iterable[WeightModule]:
        norms: tuple[str, ...] = self.layer_norms
        if self.flag("parallel_attn"):
            count = self.count("num_ln_in_parallel_attn") or (2 if self._is_grouped else 1)
            norms = ("ln_attn", "ln_mlp") if count == 2 else ("input_layernorm",)
        for name, stored in zip(self.layer_norms, norms, strict=False):
            yield norm(f"{LAYER}.{name}", self.hidden, stored=f"{BLOCK}.{stored}", bias=True)
        qkv = Fused(repeat=self.kv_heads.count, **self.qkv.parts)
        for name, rows, columns, stored in (
            (f"{ATTENTION}.qkv_proj", qkv, self.hidden, "self_attention.query_key_value"),
            (f"{ATTENTION}.o_proj", self.hidden, self.heads, "self_attention.dense"),
            (f"{MLP}.up_proj", self.ffn, self.hidden, "mlp.dense_h_to_4h"),
            (f"{MLP}.down_proj", self.hidden, self.ffn, "mlp.dense_4h_to_h"),
        ):
            yield linear(name, rows, columns, stored=f"{BLOCK}.{stored}", bias=self.flag("bias"))

    def final_norm(self) -> WeightModule:
        return norm("model.norm", self.hidden, stored="transformer.ln_f", bias=True)
