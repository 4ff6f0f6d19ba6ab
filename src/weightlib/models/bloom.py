"""BLOOM, whose QKV is interleaved head by head."""

from collections.abc import Iterable

from weightlib.models.blocks import ATTENTION, LAYER, MLP, linear, norm
from weightlib.models.decoder import Decoder
from weightlib.splits import Fused
from weightlib.weights.module import WeightModule

BLOCK = "transformer.h.{i}"


class Bloom(Decoder):
    model_types = ("bloom",)
    defaults = {"tie_word_embeddings": True}
    roots = ("transformer.", "")
    layer_prefix = "h."
    stored_embedding = "transformer.word_embeddings.weight"

    @property
    def ffn_width(self) -> int:
        return 4 * self.hidden.extent

    def inputs(self) -> Iterable[WeightModule]:
        yield from super().inputs()
        yield norm("model.embed_norm", self.hidden, stored="transformer.word_embeddings_layernorm", bias=True)

    def layer(self, index: int) -> Iterable[WeightModule]:
        hidden, heads = self.hidden, self.heads
        qkv = Fused(repeat=heads.count, q=heads, k=heads, v=heads)
        for name in self.layer_norms:
            yield norm(f"{LAYER}.{name}", hidden, stored=f"{BLOCK}.{name}", bias=True)
        for name, rows, columns, stored in (
            (f"{ATTENTION}.qkv_proj", qkv, hidden, "self_attention.query_key_value"),
            (f"{ATTENTION}.o_proj", hidden, heads, "self_attention.dense"),
            (f"{MLP}.up_proj", self.ffn, hidden, "mlp.dense_h_to_4h"),
            (f"{MLP}.down_proj", hidden, self.ffn, "mlp.dense_4h_to_h"),
        ):
            yield linear(name, rows, columns, stored=f"{BLOCK}.{stored}", bias=True)

    def final_norm(self) -> WeightModule:
        return norm("model.norm", self.hidden, stored="transformer.ln_f", bias=True)
