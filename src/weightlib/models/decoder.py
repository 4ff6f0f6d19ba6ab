"""A decoder-only transformer with Llama's names. Families override the parts in which they differ."""

from collections.abc import Iterable
from functools import cached_property
from typing import ClassVar

from weightlib.checkpoint import ModelConfig
from weightlib.models.blocks import linear, norm
from weightlib.splits import Dim, Even, Fused, Heads, Vocab
from weightlib.weights.atomic import AtomicWeight, CkptWeightInfo
from weightlib.weights.family import Family
from weightlib.weights.module import WeightModule

LAYER = "model.layers.{i}"
ATTENTION = f"{LAYER}.self_attn"
MLP = f"{LAYER}.mlp"


class Decoder(Family):
    stored_embedding: ClassVar[str] = "model.embed_tokens.weight"
    stored_head: ClassVar[tuple[str, ...]] = ("lm_head.weight",)

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        # A classifier or a reward model has other heads than those declared here.
        kinds = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        plain = all(name.endswith(kinds) or "For" not in name for name in config.architectures or ())
        return plain and super().support(config)

    @cached_property
    def hidden(self) -> Dim:
        return Even(self.size("hidden_size"), name="hidden size", over="hidden_tp")

    @cached_property
    def heads(self) -> Heads:
        return Heads(self.size("num_attention_heads"), self.size("head_dim"))

    @cached_property
    def kv_heads(self) -> Heads:
        return Heads(self.size("num_key_value_heads"), self.size("head_dim"), replicate=True, name="KV heads")

    @cached_property
    def ffn(self) -> Dim:
        return Even(self.size("intermediate_size"), name="FFN width", over="ffn_tp", paddable=True)

    @cached_property
    def vocab(self) -> Vocab:
        return Vocab(self.size("vocab_size"))

    def inputs(self) -> Iterable[WeightModule]:
        info = CkptWeightInfo(self.stored_embedding, tied_to=self.stored_head if self._tied else ())
        yield AtomicWeight(
            "model.embed_tokens.weight", [info], split=(self.vocab, self.hidden), quantizable=False
        )

    def layer(self, index: int) -> Iterable[WeightModule]:
        return (*self.norms(index), *self.attention(index), *self.feed_forward(index))

    def norms(self, index: int) -> Iterable[WeightModule]:
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield norm(f"{LAYER}.{name}", f"{LAYER}.{name}", self.hidden)

    def attention(self, index: int) -> Iterable[WeightModule]:
        bias = bool(self.config.get("attention_bias"))
        qkv = Fused(q=self.heads, k=self.kv_heads, v=self.kv_heads)
        stored = [f"{ATTENTION}.{part}_proj" for part in "qkv"]
        yield linear(f"{ATTENTION}.qkv_proj", stored, qkv, self.hidden, bias=bias)
        yield linear(f"{ATTENTION}.o_proj", [f"{ATTENTION}.o_proj"], self.hidden, self.heads, bias=bias)

    def feed_forward(self, index: int) -> Iterable[WeightModule]:
        bias = bool(self.config.get("mlp_bias"))
        stored = [f"{MLP}.gate_proj", f"{MLP}.up_proj"]
        yield linear(f"{MLP}.gate_up_proj", stored, Fused(gate=self.ffn, up=self.ffn), self.hidden, bias=bias)
        yield linear(f"{MLP}.down_proj", [f"{MLP}.down_proj"], self.hidden, self.ffn, bias=bias)

    def outputs(self) -> Iterable[WeightModule]:
        return (self.final_norm(), self.head())

    def final_norm(self) -> WeightModule:
        return norm("model.norm", "model.norm", self.hidden)

    def head(self) -> WeightModule:
        names = self.config.architectures
        headless = bool(names) and all(n.endswith("Model") and "LMHead" not in n for n in names or ())
        tied_to = self.stored_embedding if self._tied else ()
        info = CkptWeightInfo(self.stored_head, tied_to=tied_to, optional=headless)
        return AtomicWeight("lm_head.weight", [info], split=(self.vocab, self.hidden), quantizable=False)

    def ignored(self) -> Iterable[str]:
        # Buffers that older versions of transformers saved, and that follow from the config.
        return (r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$", r"\.(attn|attention)\.(masked_)?bias$")

    @property
    def _tied(self) -> bool:
        return bool(self.config.tie_word_embeddings)
