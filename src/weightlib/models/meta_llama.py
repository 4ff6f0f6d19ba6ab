"""Llama as Meta releases it: each tensor in pieces over the files, and rotary pairs in adjacent rows."""

from collections.abc import Iterable
from functools import cached_property, partial

from weightlib.checkpoint import ModelConfig
from weightlib.models import blocks
from weightlib.models.blocks import ATTENTION, LAYER, MLP
from weightlib.models.decoder import Decoder
from weightlib.splits import Fused, Heads, Reordered, Run, Selection, Vocab
from weightlib.weights.module import WeightModule

BLOCK = "layers.{i}"
linear = partial(blocks.linear, in_pieces=True)
parameter = partial(blocks.parameter, in_pieces=True)


class MetaLlama(Decoder):
    model_types = ("meta_llama",)
    roots = ("",)
    stored_embedding = "tok_embeddings.weight"
    stored_head = ("output.weight",)
    in_pieces = True

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        # Models with experts, latent attention or a vision encoder also come with a params.json.
        others = ("moe", "moe_args", "kv_lora_rank", "vision_encoder", "vision_num_cross_attention_layers")
        return super().support(config) and all(config.get(key, -1) in (-1, 0) for key in others)

    @cached_property
    def vocab(self) -> Vocab:
        # Llama 1 and 2 give -1, and leave the size to the tokenizer.
        return Vocab(self.config.vocab_size)

    @cached_property
    def qkv(self) -> Fused:
        return Fused(q=_paired(self.heads), k=_paired(self.kv_heads), v=self.kv_heads)

    def layer(self, index: int) -> Iterable[WeightModule]:
        hidden, ffn, attention, mlp = self.hidden, self.ffn, f"{BLOCK}.attention", f"{BLOCK}.feed_forward"
        for name, stored in zip(self.layer_norms, ("attention_norm", "ffn_norm"), strict=True):
            yield parameter(f"{LAYER}.{name}.weight", hidden, stored=f"{BLOCK}.{stored}.weight")
        yield linear(f"{ATTENTION}.qkv_proj", self.qkv, hidden, stored=[f"{attention}.w{part}" for part in "qkv"])
        yield linear(f"{ATTENTION}.o_proj", hidden, self.heads, stored=f"{attention}.wo")
        yield linear(f"{MLP}.gate_up_proj", Fused(gate=ffn, up=ffn), hidden, stored=[f"{mlp}.w1", f"{mlp}.w3"])
        yield linear(f"{MLP}.down_proj", hidden, ffn, stored=f"{mlp}.w2")

    def final_norm(self) -> WeightModule:
        return parameter("model.norm.weight", self.hidden, stored="norm.weight")

    def ignored(self) -> Iterable[str]:
        return (r"(^|\.)rope\.freqs$",)


def _paired(heads: Heads) -> Reordered:
    """In each head, the even stored rows come first and the odd ones second, as transformers has them."""
    starts = (head + odd for head in range(0, heads.extent, heads.width) for odd in (0, 1))
    return Reordered(heads, Selection.from_runs(Run(start, 1, heads.width // 2, 2) for start in starts))
