"""Qwen3.5: most layers have linear attention (a gated delta net), and the others gate their output."""

from collections.abc import Iterable
from functools import cached_property

from weightlib.errors import ConfigError
from weightlib.models.blocks import LAYER, linear, norm, parameter
from weightlib.models.decoder import MTP_MODULE, Decoder
from weightlib.models.moe import MoeDecoder
from weightlib.splits import Fused, Heads
from weightlib.weights.module import WeightModule

NET = f"{LAYER}.linear_attn"


class Qwen35(Decoder):
    model_types = ("qwen3_5", "qwen3_5_text")
    defaults = {"head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
    qk_norm = True

    @cached_property
    def qkv(self) -> Fused:
        # Each query head is followed by its output gate.
        return Fused(q=Heads(self.heads.count, 2 * self.heads.width), k=self.kv_heads, v=self.kv_heads)

    def attention(self, index: int) -> Iterable[WeightModule]:
        return super().attention(index) if self._has_full_attention(index) else self._delta_net()

    def ignored(self) -> Iterable[str]:
        return (*super().ignored(), MTP_MODULE)

    def _delta_net(self) -> Iterable[WeightModule]:
        key_count, value_count = self.size("linear_num_key_heads"), self.size("linear_num_value_heads")
        keys = Heads(key_count, self.size("linear_key_head_dim"), replicate=True, name="linear key heads")
        values = Heads(value_count, self.size("linear_value_head_dim"), name="linear value heads")
        each, qkv = Heads(value_count, name="linear value heads"), Fused(q=keys, k=keys, v=values)
        for name, rows in {"qkvz": Fused(qkv=qkv, z=values), "ba": Fused(b=each, a=each)}.items():
            stored = [f"{NET}.in_proj_{part}" for part in rows.parts]
            yield linear(f"{NET}.in_proj_{name}", rows, self.hidden, stored=stored)
        yield parameter(f"{NET}.conv1d.weight", qkv, 1, self.size("linear_conv_kernel_dim"))
        yield parameter(f"{NET}.A_log", each, keep_dtype=True)
        yield parameter(f"{NET}.dt_bias", each)
        yield norm(f"{NET}.norm", values.width)
        yield linear(f"{NET}.out_proj", self.hidden, values)

    def _has_full_attention(self, index: int) -> bool:
        kinds = self.config.get("layer_types")
        if kinds is None:
            return (index + 1) % self.size("full_attention_interval") == 0
        kind = kinds[index] if isinstance(kinds, list | tuple) and index < len(kinds) else None
        if kind not in ("linear_attention", "full_attention"):
            raise ConfigError(
                f"layer_types in the config has {kind!r} for layer {index}: make it linear_attention or full_attention"
            )
        return bool(kind == "full_attention")


class Qwen35Moe(Qwen35, MoeDecoder):
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    defaults = Qwen35.defaults | {"shared_expert_intermediate_size": 512}
