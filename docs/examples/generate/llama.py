"""A tensor-parallel Llama over weightlib's fused layout, in as few lines as will do."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


class ShardedLlama:
    def __init__(self, weights, config, rotary, activation):
        self.weights, self.share = weights, weights.share
        self.config, self.rotary, self.activation = config, rotary, activation

    def next_token(self, tokens):
        rows, table = self.share.vocab, self.weights["model.embed_tokens.weight"]
        tokens = tokens.to(table.device)
        is_mine = (tokens >= rows.start) & (tokens < rows.stop)
        x = summed(table[(tokens - rows.start) * is_mine] * is_mine[:, None])
        cos, sin = (part.to(x.device) for part in self.rotary(x.cpu(), torch.arange(len(tokens))[None]))
        for index in self.share.layers:
            layer = f"model.layers.{index}"
            x = x + self.attention(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", cos[0], sin[0])
            x = x + self.mlp(self.norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        # Rows past the rank's real vocabulary are padding, and must not compete.
        logits = torch.zeros(self.config.vocab_size)
        logits[rows.start : rows.stop] = self.linear(self.norm(x[-1], "model.norm"), "lm_head")[: len(rows)]
        return summed(logits).argmax()

    def attention(self, x, name, cos, sin):
        heads, kv_heads = len(self.share.heads), len(self.share.kv_heads)
        qkv = self.linear(x, f"{name}.qkv_proj").view(len(x), heads + 2 * kv_heads, -1).transpose(0, 1)
        q, k, v = qkv.split([heads, kv_heads, kv_heads])
        mixed = F.scaled_dot_product_attention(
            rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True, enable_gqa=True
        )
        return self.summed_linear(mixed.transpose(0, 1).flatten(1), f"{name}.o_proj")

    def mlp(self, x, name):
        gate, up = self.linear(x, f"{name}.gate_up_proj").chunk(2, dim=-1)
        return self.summed_linear(self.activation(gate) * up, f"{name}.down_proj")

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def summed_linear(self, x, name):
        """The bias is whole on every rank, so it is added after the sum."""
        return summed(F.linear(x, self.weights[f"{name}.weight"])) + self.weights.get(f"{name}.bias", 0)

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config.rms_norm_eps)


def summed(x):
    """Over the ranks. It goes through the host, since NCCL would need a GPU for each."""
    total = x.cpu()
    dist.all_reduce(total)
    return total.to(x.device)


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin
