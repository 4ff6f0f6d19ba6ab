"""Qwen3.5: most layers have linear attention (a gated delta net), and the others gate their output."""

from collections.abc import Iterable
from functools import cached_property

from weightlib.errors import ConfigError
from weightlib.models.blocks import LAYER
from weightlib.models.decoder import MTP_MODULE, Decoder
from weightlib.models.mixers import gated_delta_net
from weightlib.models.moe import MoeDecoder
from weightlib.splits import Fused, Heads
from weightlib.weights.module import WeightModule

#: The parts around Qwen's speculative layers are stored once for all of them.
DRAFT_NAMES = {
    f"{LAYER}.enorm": "mtp.pre_fc_norm_embedding",
    f"{LAYER}.hnorm": "mtp.pre_fc_norm_hidden",
    f"{LAYER}.eh_proj": "mtp.fc",
    f"{LAYER}.shared_head.norm": "mtp.norm",
}


class Qwen35(Decoder):
    model_types = ("qwen3_5", "qwen3_5_text")
    defaults = {"head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
    qk_norm = True
    draft_names = DRAFT_NAMES
    draft_period = 0

    @cached_property
    def qkv(self) -> Fused:
        # Each query head is followed by its output gate.
        return Fused(q=Heads(self.heads.count, 2 * self.heads.width), k=self.kv_heads, v=self.kv_heads)

    def attention(self, index: int) -> Iterable[WeightModule]:
        return super().attention(index) if self._has_full_attention(index) else gated_delta_net(self)

    def draft_patterns(self) -> Iterable[str]:
        return (*super().draft_patterns(), MTP_MODULE)

    def _has_full_attention(self, index: int) -> bool:
        kinds = self.config.get("layer_types")
        if kinds is None or index >= self.num_layers:
            return index >= self.num_layers or (index + 1) % self.size("full_attention_interval") == 0
        kind = kinds[index] if isinstance(kinds, list | tuple) and index < len(kinds) else None
        if kind not in ("linear_attention", "full_attention"):
            raise ConfigError(
                f"layer_types in the config has {kind!r} for layer {index}: make it linear_attention or full_attention"
            )
        return bool(kind == "full_attention")


class Qwen35Moe(Qwen35, MoeDecoder):
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    defaults = Qwen35.defaults | {"shared_expert_intermediate_size": 512}
