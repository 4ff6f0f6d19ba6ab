"""GPT-NeoX and Pythia, whose QKV is interleaved head by head."""

from collections.abc import Iterable

from weightlib.models.blocks import ATTENTION, LAYER, MLP, linear, norm
from weightlib.models.decoder import Decoder
from weightlib.splits import Fused
from weightlib.weights.module import WeightModule

BLOCK = "gpt_neox.layers.{i}"


class GptNeox(Decoder):
    model_types = ("gpt_neox",)
    defaults = {"attention_bias": True}
    roots = ("gpt_neox.", "")
    stored_embedding = "gpt_neox.embed_in.weight"
    stored_head = ("embed_out.weight", "lm_head.weight")

    def layer(self, index: int) -> Iterable[WeightModule]:
        hidden, heads = self.hidden, self.heads
        qkv = Fused(repeat=heads.count, q=heads, k=heads, v=heads)
        for name in self.layer_norms:
            yield norm(f"{LAYER}.{name}", hidden, stored=f"{BLOCK}.{name}", bias=True)
        for name, rows, columns, stored, bias in (
            (f"{ATTENTION}.qkv_proj", qkv, hidden, "attention.query_key_value", self.qkv_bias),
            (f"{ATTENTION}.o_proj", hidden, heads, "attention.dense", self.o_bias),
            (f"{MLP}.up_proj", self.ffn, hidden, "mlp.dense_h_to_4h", True),
            (f"{MLP}.down_proj", hidden, self.ffn, "mlp.dense_4h_to_h", True),
        ):
            yield linear(name, rows, columns, stored=f"{BLOCK}.{stored}", bias=bias)

    def final_norm(self) -> WeightModule:
        return norm("model.norm", self.hidden, stored="gpt_neox.final_layer_norm", bias=True)
