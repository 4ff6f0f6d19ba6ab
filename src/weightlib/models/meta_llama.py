"""Llama as Meta releases it: each tensor in pieces over the files, and rotary pairs in adjacent rows."""

from collections.abc import Iterable
from functools import cached_property

from weightlib import ModelConfig
from weightlib.models.decoder import Decoder
from weightlib.splits import Fused, Heads, Reordered, Run, Selection, Vocab


class MetaLlama(Decoder):
    model_types = ("meta_llama",)
    roots = ("",)
    stored_head = ("output.weight",)
    stored_names = {
        "model.embed_tokens": "tok_embeddings",
        "model.layers": "layers",
        "model.norm": "norm",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn": "attention",
        "mlp": "feed_forward",
        **{f"{part}_proj": f"w{part}" for part in "qkvo"},
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }
    in_pieces = True
    maker = "Meta"

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        # Models with experts, latent attention or a vision encoder also come with a params.json.
        others = ("moe", "moe_args", "kv_lora_rank", "vision_encoder", "vision_num_cross_attention_layers")
        is_plain = all(config.get(key, -1) in (-1, 0) for key in (*others, "multimodal.vision_encoder_args"))
        return is_plain and super().support(config)

    @cached_property
    def vocab(self) -> Vocab:
        # Llama 1 and 2 give -1, and leave the size to the tokenizer.
        return Vocab(self.config.vocab_size)

    @cached_property
    def qkv(self) -> Fused:
        return Fused(q=rotary_pairs(self.heads), k=rotary_pairs(self.kv_heads), v=self.kv_heads)

    def ignored(self) -> Iterable[str]:
        return (r"(^|\.)rope\.freqs$",)


def rotary_pairs(heads: Heads) -> Reordered:
    """In each head, the even stored rows come first and the odd ones second, as transformers has them."""
    starts = (head + odd for head in range(0, heads.extent, heads.width) for odd in (0, 1))
    return Reordered(heads, Selection.from_runs(Run(start, 1, heads.width // 2, 2) for start in starts))
