"""DeepSeek-V2 and V3: multi-head latent attention, shared experts and dense first layers."""

from collections.abc import Iterable
from typing import ClassVar

from weightlib.checkpoint import ModelConfig
from weightlib.models.latent import LATENT_DEFAULTS, latent_attention
from weightlib.models.moe import MoeDecoder
from weightlib.weights.module import WeightModule


class DeepseekV2(MoeDecoder):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v2",)
    defaults = LATENT_DEFAULTS | {"n_shared_experts": 2}
    size_keys = {"num_experts": "n_routed_experts"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        # DeepSeek-VL2 has V2's model type and V3's router.
        self.score_correction |= self.config.get("topk_method") == "noaux_tc"

    def attention(self, index: int) -> Iterable[WeightModule]:
        return latent_attention(self)


class DeepseekV3(DeepseekV2):
    model_types = ("deepseek_v3", "kimi_k2")
    defaults = LATENT_DEFAULTS | {"n_shared_experts": 1, "first_k_dense_replace": 3}
    score_correction = True
