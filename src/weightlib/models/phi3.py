"""Phi-3 and Phi-4, which store their QKV and their gate and up already fused."""

from collections.abc import Iterable

from weightlib import WeightModule
from weightlib.models.blocks import ATTENTION, MLP, linear
from weightlib.models.decoder import Decoder
from weightlib.splits import Fused


class Phi3(Decoder):
    model_types = ("phi3",)

    def attention(self, index: int) -> Iterable[WeightModule]:
        yield linear(f"{ATTENTION}.qkv_proj", self.qkv, self.hidden)
        yield linear(f"{ATTENTION}.o_proj", self.hidden, self.heads)
        yield self.cache_scales

    def feed_forward(self, index: int) -> Iterable[WeightModule]:
        yield linear(f"{MLP}.gate_up_proj", Fused(gate=self.ffn, up=self.ffn), self.hidden)
        yield linear(f"{MLP}.down_proj", self.hidden, self.ffn)
