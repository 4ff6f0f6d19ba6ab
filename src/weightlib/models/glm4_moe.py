"""GLM-4.5 and its successors."""

from weightlib.checkpoint import ModelConfig
from weightlib.models.moe import MoeDecoder


class Glm4Moe(MoeDecoder):
    model_types = ("glm4_moe",)
    defaults = {"first_k_dense_replace": 1, "n_shared_experts": 1}
    size_keys = {"num_experts": "n_routed_experts"}
    score_correction = True
    o_bias = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.qk_norm = self.flag("use_qk_norm")
