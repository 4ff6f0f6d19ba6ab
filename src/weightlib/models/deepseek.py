"""DeepSeek-V2 and V3: multi-head latent attention, shared experts and dense first layers."""

from collections.abc import Iterable
from typing import ClassVar

from weightlib.checkpoint import ModelConfig
from weightlib.models.blocks import ATTENTION, cache_scales, linear, norm
from weightlib.models.moe import MoeDecoder
from weightlib.splits import Dim, Heads
from weightlib.weights.module import WeightModule

_LATENT = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


class DeepseekV2(MoeDecoder):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v2",)
    defaults = _LATENT | {"n_shared_experts": 2}
    size_keys = {"num_experts": "n_routed_experts"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        # DeepSeek-VL2 has V2's model type and V3's router.
        self.score_correction |= self.config.get("topk_method") == "noaux_tc"

    def attention(self, index: int) -> Iterable[WeightModule]:
        count, bias = self.size("num_attention_heads"), self.flag("attention_bias")
        plain, rotary, value = map(self.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        queries = Heads(count, plain + rotary)
        if rank := self.count("q_lora_rank"):
            yield linear(f"{ATTENTION}.q_a_proj", Dim(rank), self.hidden, bias=bias)
            yield norm(f"{ATTENTION}.q_a_layernorm", rank)
            yield linear(f"{ATTENTION}.q_b_proj", queries, Dim(rank))
        else:
            yield linear(f"{ATTENTION}.q_proj", queries, self.hidden)
        rank = self.size("kv_lora_rank")
        yield linear(f"{ATTENTION}.kv_a_proj_with_mqa", Dim(rank + rotary), self.hidden, bias=bias)
        yield norm(f"{ATTENTION}.kv_a_layernorm", rank)
        yield linear(f"{ATTENTION}.kv_b_proj", Heads(count, plain + value), Dim(rank))
        yield linear(f"{ATTENTION}.o_proj", self.hidden, Heads(count, value), bias=bias)
        yield cache_scales()


class DeepseekV3(DeepseekV2):
    model_types = ("deepseek_v3", "kimi_k2")
    defaults = _LATENT | {"n_shared_experts": 1, "first_k_dense_replace": 3}
    score_correction = True
