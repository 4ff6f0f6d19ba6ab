"""GPT-2, whose linears are stored as [in, out]."""

from collections.abc import Iterable
from functools import partial
from types import MappingProxyType

from weightlib.models.blocks import linear, norm
from weightlib.models.decoder import ATTENTION, LAYER, MLP, Decoder
from weightlib.splits import Even, Fused
from weightlib.weights.atomic import AtomicWeight, CkptWeightInfo
from weightlib.weights.module import WeightModule

BLOCK = "transformer.h.{i}"
conv1d = partial(linear, bias=True, transposed=True)


class Gpt2(Decoder):
    model_types = ("gpt2",)
    defaults = MappingProxyType({"tie_word_embeddings": True})
    roots = ("transformer.", "")
    layer_prefix = "h."
    stored_embedding = "transformer.wte.weight"

    def inputs(self) -> Iterable[WeightModule]:
        yield from super().inputs()
        info, split = (
            CkptWeightInfo("transformer.wpe.weight"),
            (self.size("max_position_embeddings"), self.hidden),
        )
        yield AtomicWeight("model.embed_positions.weight", [info], split=split, quantizable=False)

    def layer(self, index: int) -> Iterable[WeightModule]:
        width = self.config.intermediate_size or 4 * self.hidden.extent
        ffn = Even(width, name="FFN width", over="ffn_tp", paddable=True)
        qkv = Fused(q=self.heads, k=self.heads, v=self.heads)
        yield norm(f"{LAYER}.input_layernorm", f"{BLOCK}.ln_1", self.hidden, bias=True)
        yield norm(f"{LAYER}.post_attention_layernorm", f"{BLOCK}.ln_2", self.hidden, bias=True)
        yield conv1d(f"{ATTENTION}.qkv_proj", [f"{BLOCK}.attn.c_attn"], qkv, self.hidden)
        yield conv1d(f"{ATTENTION}.o_proj", [f"{BLOCK}.attn.c_proj"], self.hidden, self.heads)
        yield conv1d(f"{MLP}.up_proj", [f"{BLOCK}.mlp.c_fc"], ffn, self.hidden)
        yield conv1d(f"{MLP}.down_proj", [f"{BLOCK}.mlp.c_proj"], self.hidden, ffn)

    def final_norm(self) -> WeightModule:
        return norm("model.norm", "transformer.ln_f", self.hidden, bias=True)
