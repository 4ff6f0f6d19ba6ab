"""A forward pass over the ranks' fused shares, for every family.

The names that a layer holds say what to compute. Every weight comes from the shares: transformers' model
lends only what has no weights, such as rotary angles and the rule for choosing experts.
"""

import math
import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch.func import functional_call
from transformers.activations import ACT2FN

import weightlib as wl
from tests.support.forward_mesh import Stage

LENGTH = 12


def assert_forward_matches(reference, source, *, tolerance=1e-4, **options):
    """The shares give the logits of `reference`, to within `tolerance` times the largest of them."""
    error = forward_error(reference, source, **options)
    assert error <= tolerance, f"the logits are off by {error:.3g} of the largest, with {options}"


def forward_error(reference, source, *, tokens=None, matrix=None, **options):
    """The largest difference in logits, as a fraction of the largest logit.

    `reference` is a float32 transformers model. `source` is a checkpoint, or a function that takes the options
    of one rank and returns its `Weights`. `options` are those of `wl.load`, without ranks.
    `matrix(weights, module)` gives a linear's float32 share, in place of `weights.dequantize(module)`.
    """
    load = source if callable(source) else partial(wl.load, wl.open_checkpoint(source))
    if tokens is None:
        size = reference.config.get_text_config().vocab_size
        tokens = torch.linspace(size - 1, 0, LENGTH).long()
    with torch.no_grad():
        forward = Forward(reference, tokens)
        found = forward.run(load, matrix or wl.Weights.dequantize, options)
    assert found.shape == forward.expected.shape
    return ((found - forward.expected).abs().max() / forward.expected.abs().max()).item()


class Forward:
    def __init__(self, reference, tokens):
        self.tokens, self.config = tokens, reference.config.get_text_config()
        self.body = reference.get_decoder()
        self.blocks = self.body.h if hasattr(self.body, "h") else self.body.layers
        self.modeling = sys.modules[type(self.body).__module__]
        self.heads, self.angles = self.config.num_attention_heads, {}
        hook = getattr(self.body, "rotary_emb", torch.nn.Identity()).register_forward_hook(self._keep_angles)
        with hook:
            self.expected = reference(tokens[None], use_cache=False).logits[0].float()

    def _keep_angles(self, module, args, angles):
        self.angles[args[2] if len(args) > 2 else None] = angles

    def setting(self, *keys):
        return next((value for key in keys if (value := getattr(self.config, key, None)) is not None), None)

    def run(self, load, matrix, options):
        done = []
        for pp_rank in range(options.get("pp_size", 1)):
            self.stage = Stage(load, _cached(matrix), {"layout": "fused", **options, "pp_rank": pp_rank})
            if pp_rank == 0:
                x = self.embed()
            for index in self.stage.layers:
                x = self.layer(index, x)
                done.append(index)
        assert done == list(range(len(self.blocks)))
        return self.head(self.norm("model.norm", x))

    def embed(self):
        x = 0
        for rank in self.stage.group("vocab"):
            table, vocab = rank.gathered_matrix("model.embed_tokens"), rank.share.vocab
            is_own = (self.tokens >= vocab.start) & (self.tokens < vocab.stop)
            x = x + table[(self.tokens - vocab.start) * is_own] * is_own[:, None]
        x = x * getattr(self.body.get_input_embeddings(), "scalar_embed_scale", 1)
        if self.stage.has("model.embed_positions"):
            x = x + self.stage.replicated(lambda r: r.gathered_matrix("model.embed_positions"))[: len(x)]
        return self.norm("model.embed_norm", x) if self.stage.has("model.embed_norm") else x

    def head(self, x):
        shares = [r.from_hidden("lm_head", x)[:, : len(r.share.vocab)] for r in self.stage.group("vocab")]
        return _capped(torch.cat(shares, -1), self.setting("final_logit_softcapping"))

    def norm(self, module, x):
        """A norm over the hidden size."""
        weight = self.stage.replicated(lambda rank: rank.gathered(f"{module}.weight"))
        bias = self.stage.replicated(lambda rank: rank.gathered(f"{module}.bias"))
        if bias is None:
            return self.rms_norm(weight, x)
        return F.layer_norm(
            x, weight.shape, weight, bias, self.setting("layer_norm_epsilon", "layer_norm_eps", "norm_epsilon")
        )

    def rms_norm(self, weight, x):
        stores_offset = self.config.model_type.startswith(("gemma", "qwen3_5"))
        return F.rms_norm(x, weight.shape, weight + stores_offset, self.config.rms_norm_eps)

    def layer(self, index, x):
        def norm(name, x):
            return self.norm(f"model.layers.{index}.{name}", x)

        def has(name):
            return self.stage.has(f"model.layers.{index}.{name}")

        normed = norm("input_layernorm", x)
        mix = self.delta_net if has("linear_attn") else self.attention
        mixed = sum(mix(rank, index, normed, n == 0) for n, rank in enumerate(self.stage.group("tp")))
        if has("pre_feedforward_layernorm"):
            x = x + norm("post_attention_layernorm", mixed)
            fed = self.feed_forward(index, norm("pre_feedforward_layernorm", x))
            return x + norm("post_feedforward_layernorm", fed)
        if self.setting("use_parallel_residual", "parallel_attn"):
            normed = norm("post_attention_layernorm", x) if has("post_attention_layernorm") else normed
            return x + mixed + self.feed_forward(index, normed)
        return x + mixed + self.feed_forward(index, norm("post_attention_layernorm", x + mixed))

    def attention(self, rank, index, x, is_first):
        name, heads = f"model.layers.{index}.self_attn", rank.share.heads
        project = self.latent_qkv if rank.has(f"{name}.kv_b_proj") else self.qkv
        q, k, v, gate = project(rank, name, index, x)
        # Each query head looks its KV head up by global number, so a wrong `Share` fails too.
        group = self.heads // (self.setting("num_key_value_heads") or self.heads)
        kv = [rank.share.kv_heads.index(head // group) for head in heads]
        block = self.blocks[index]
        scale = getattr(getattr(block, "self_attn", None), "scaling", q.shape[-1] ** -0.5)
        scores = _capped(q @ k[kv].mT * scale, self.setting("attn_logit_softcapping"))
        positions = torch.arange(len(x))
        if self.config.model_type == "bloom" or self.setting("alibi"):
            slopes = self.modeling.build_alibi_tensor(torch.ones(1, len(x)), self.heads, x.dtype)
            scores = scores + slopes[list(heads)] * (1 if self.config.model_type == "bloom" else scale)
        scores = scores.masked_fill(positions[:, None] < positions, -math.inf)
        if (sinks := rank.tensor(f"{name}.sinks")) is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(x), 1)], -1)
        mixed = scores.softmax(-1)[..., : len(x)] @ v[kv] * gate
        return rank.to_hidden(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1), is_first)

    def qkv(self, rank, name, index, x):
        heads, kv_heads = len(rank.share.heads), len(rank.share.kv_heads)
        width = self.setting("head_dim") or self.config.hidden_size // self.heads
        is_gated = self.config.model_type.startswith("qwen3_5")
        sizes = [heads * width * (1 + is_gated), kv_heads * width, kv_heads * width]
        parts = rank.from_hidden(f"{name}.qkv_proj", x).split(sizes, -1)
        q, k, v = map(_by_head, parts, (heads, kv_heads, kv_heads))
        q, gate = (q[..., :width], q[..., width:].sigmoid()) if is_gated else (q, 1)
        if rank.has(f"{name}.q_norm"):
            q = self.rms_norm(rank.tensor(f"{name}.q_norm.weight"), q)
            k = self.rms_norm(rank.tensor(f"{name}.k_norm.weight"), k)
        return *self.rotate(index, q, k), v, gate

    def latent_qkv(self, rank, name, index, x):
        heads, plain = len(rank.share.heads), self.config.qk_nope_head_dim
        if rank.has(f"{name}.q_proj"):
            q = rank.from_hidden(f"{name}.q_proj", x)
        else:
            latent = rank.from_hidden(f"{name}.q_a_proj", x)
            q = rank.inner(f"{name}.q_b_proj", self.rms_norm(rank.tensor(f"{name}.q_a_layernorm.weight"), latent))
        latent = rank.from_hidden(f"{name}.kv_a_proj_with_mqa", x)
        latent, k_rotary = latent.tensor_split([self.config.kv_lora_rank], -1)
        latent = self.rms_norm(rank.tensor(f"{name}.kv_a_layernorm.weight"), latent)
        k, v = _by_head(rank.inner(f"{name}.kv_b_proj", latent), heads).tensor_split([plain], -1)
        q, q_rotary = _by_head(q, heads).tensor_split([plain], -1)
        q_rotary, k_rotary = self.rotate(index, q_rotary, k_rotary.expand(heads, -1, -1))
        return torch.cat([q, q_rotary], -1), torch.cat([k, k_rotary], -1), v, 1

    def rotate(self, index, q, k):
        if not self.angles or self.setting("alibi"):
            return q, k
        angles = self.angles[None if None in self.angles else self.config.layer_types[index]]
        if isinstance(angles, torch.Tensor):
            q, k = self.modeling.apply_rotary_emb(q[None], k[None], angles)
        elif self.setting("rope_interleave"):
            q, k = self.modeling.apply_rotary_pos_emb_interleave(q[None], k[None], *angles)
        else:
            q, k = self.modeling.apply_rotary_pos_emb(q[None], k[None], *angles)
        return q[0], k[0]

    def delta_net(self, rank, index, x, is_first):
        name, config = f"model.layers.{index}.linear_attn", self.config
        b, a = rank.from_hidden(f"{name}.in_proj_ba", x).chunk(2, -1)
        heads = b.shape[-1]
        values = heads * config.linear_value_head_dim
        qkv, z = rank.from_hidden(f"{name}.in_proj_qkvz", x).tensor_split([-values], -1)
        kernel = rank.tensor(f"{name}.conv1d.weight")
        qkv = F.silu(F.conv1d(F.pad(qkv.T, (kernel.shape[-1] - 1, 0)), kernel, groups=len(kernel))).T
        q, k = (t.unflatten(-1, (-1, config.linear_key_head_dim)) for t in qkv[:, :-values].chunk(2, -1))
        q, k = (t.repeat_interleave(heads // t.shape[1], 1) for t in (q, k))
        v, z = (t.unflatten(-1, (heads, -1)) for t in (qkv[:, -values:], z))
        decay = -rank.tensor(f"{name}.A_log").exp() * F.softplus(a + rank.tensor(f"{name}.dt_bias"))
        inputs = (t[None] for t in (q, k, v, decay, b.sigmoid()))
        y = self.modeling.torch_recurrent_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0][0]
        y = F.rms_norm(y, y.shape[-1:], rank.tensor(f"{name}.norm.weight"), config.rms_norm_eps) * F.silu(z)
        return rank.to_hidden(f"{name}.out_proj", y.flatten(1), is_first)

    def feed_forward(self, index, x):
        name, stage = f"model.layers.{index}.mlp", self.stage
        if not stage.has(f"{name}.gate"):
            return self.dense(name, x)
        y = self.experts(index, x)
        if stage.has(f"{name}.shared_experts.down_proj"):
            y = y + self.dense(f"{name}.shared_experts", x)
        if stage.has(f"{name}.shared_expert_gate"):
            gate = stage.replicated(lambda rank: rank.from_hidden(f"{name}.shared_expert_gate", x))
            y = y + gate.sigmoid() * self.dense(f"{name}.shared_expert", x)
        return y

    def dense(self, name, x):
        return sum(self.ffn(rank, name, x, n == 0) for n, rank in enumerate(self.stage.group("ffn_tp")))

    def ffn(self, rank, name, x, is_first, slot=...):
        kind = self.setting("hidden_activation", "hidden_act", "activation_function", "activation")
        activation = ACT2FN[kind or "gelu_pytorch_tanh"]
        if rank.has(f"{name}.up_proj"):
            return rank.to_hidden(f"{name}.down_proj", activation(rank.from_hidden(f"{name}.up_proj", x)), is_first)
        gate, up = rank.from_hidden(f"{name}.gate_up_proj", x, slot).chunk(2, -1)
        if self.config.model_type == "gpt_oss":
            gate, up = gate.clamp(max=7), up.clamp(-7, 7)
            inner = gate * (1.702 * gate).sigmoid() * (up + 1)
        else:
            inner = activation(gate) * up
        return rank.to_hidden(f"{name}.down_proj", inner, is_first, slot)

    def experts(self, index, x):
        name, mlp, stage = f"model.layers.{index}.mlp", self.blocks[index].mlp, self.stage
        router = mlp.router if hasattr(mlp, "router") else mlp.gate
        own = {"weight": stage.replicated(lambda rank: rank.gathered_matrix(f"{name}.gate"))}
        for key in router.state_dict().keys() - own:
            own[key] = stage.ranks[0].tensor(f"{name}.gate.{key}")
        _, scores, chosen = functional_call(router, own, (x,), strict=True)

        ways, ranks = stage.sizes["moe_tp"], stage.group("experts")
        replicas = {}
        for start in range(0, len(ranks), ways):
            for slot, expert in enumerate(ranks[start].share.experts[index]):
                replicas.setdefault(expert, []).append((ranks[start : start + ways], slot))
        y = 0
        for expert in chosen.unique().tolist():
            # Redundant copies each do an equal part, so that a wrong one always shows.
            weight = (scores * (chosen == expert)).sum(-1, keepdim=True) / len(replicas[expert])
            for group, slot in replicas[expert]:
                terms = (self.ffn(rank, f"{name}.experts", x, n == 0, slot) for n, rank in enumerate(group))
                y = y + weight * sum(terms)
        return y


def _by_head(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(0, 1)


def _capped(x, cap):
    return (x / cap).tanh() * cap if cap else x


def _cached(matrix):
    """A stack of experts is asked for once for each of them."""
    stacks = {}

    def read(weights, module):
        if ".experts." not in module:
            return matrix(weights, module)
        if (id(weights), module) not in stacks:
            stacks[id(weights), module] = matrix(weights, module)
        return stacks[id(weights), module]

    return read
