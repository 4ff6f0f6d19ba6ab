"""GPT-2, whose linears are stored as [in, out]."""

from collections.abc import Iterable
from functools import partial

from weightlib.checkpoint import ModelConfig
from weightlib.models.blocks import ATTENTION, LAYER, MLP, linear, norm, parameter
from weightlib.models.decoder import Decoder
from weightlib.weights.module import WeightModule

BLOCK = "transformer.h.{i}"
conv1d = partial(linear, bias=True, transposed=True)


class Gpt2(Decoder):
    model_types = ("gpt2",)
    defaults = {"tie_word_embeddings": True}
    roots = ("transformer.", "")
    layer_prefix = "h."
    stored_embedding = "transformer.wte.weight"

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        return super().support(config) and not config.get("add_cross_attention")

    @property
    def ffn_width(self) -> int:
        return self.config.intermediate_size or 4 * self.hidden.extent

    def inputs(self) -> Iterable[WeightModule]:
        yield from super().inputs()
        positions = self.size("max_position_embeddings")
        yield parameter("model.embed_positions.weight", positions, self.hidden, stored="transformer.wpe.weight")

    def layer(self, index: int) -> Iterable[WeightModule]:
        yield norm(f"{LAYER}.input_layernorm", self.hidden, stored=f"{BLOCK}.ln_1", bias=True)
        yield norm(f"{LAYER}.post_attention_layernorm", self.hidden, stored=f"{BLOCK}.ln_2", bias=True)
        yield conv1d(f"{ATTENTION}.qkv_proj", self.qkv, self.hidden, stored=f"{BLOCK}.attn.c_attn")
        yield conv1d(f"{ATTENTION}.o_proj", self.hidden, self.heads, stored=f"{BLOCK}.attn.c_proj")
        yield conv1d(f"{MLP}.up_proj", self.ffn, self.hidden, stored=f"{BLOCK}.mlp.c_fc")
        yield conv1d(f"{MLP}.down_proj", self.hidden, self.ffn, stored=f"{BLOCK}.mlp.c_proj")

    def final_norm(self) -> WeightModule:
        return norm("model.norm", self.hidden, stored="transformer.ln_f", bias=True)
