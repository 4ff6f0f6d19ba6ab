"""GLM-4.5 and its successors."""

from collections.abc import Iterable

from weightlib import WeightModule
from weightlib.models.blocks import parameter
from weightlib.models.deepseek import HYPER_CONNECTION_NAMES, DeepseekV32, LatentMoe, hyper_connections
from weightlib.models.latent import INDEXER, has_indexer
from weightlib.models.mixers import KIMI_DELTA_KEYS, KIMI_DELTA_NAMES, kimi_delta
from weightlib.models.moe import MoeDecoder
from weightlib.models.rows import ROUTED_EXPERTS_KEY, flag_of


class Glm4Moe(MoeDecoder):
    model_types = ("glm4_moe",)
    defaults = {"first_k_dense_replace": 1, "n_shared_experts": 1}
    size_keys = ROUTED_EXPERTS_KEY
    score_correction = True
    qk_norm, o_bias = flag_of("use_qk_norm"), False


class Glm4MoeLite(LatentMoe):
    model_types = ("glm4_moe_lite",)
    defaults = LatentMoe.defaults | {"first_k_dense_replace": 1}


class Glm5(DeepseekV32):
    model_types = ("glm_moe_dsa",)


class Glm5Next(DeepseekV32):
    model_types = ("glm5_next", "glm5_next_text")
    defaults = DeepseekV32.defaults | {"qk_rope_head_dim": 0, "linear_conv_kernel_dim": 4}
    other_keys = KIMI_DELTA_KEYS
    stored_names = KIMI_DELTA_NAMES | HYPER_CONNECTION_NAMES
    recurrence = kimi_delta

    def layer(self, index: int) -> Iterable[WeightModule]:
        return (*super().layer(index), *(hyper_connections(self) if index < self.num_layers else ()))

    def attention(self, index: int) -> Iterable[WeightModule]:
        yield from super().attention(index)
        if has_indexer(self, index):
            width = self.size("index_head_dim")
            yield parameter(f"{INDEXER}.index_kpool_compress_ape", self.size("index_kpool"), width)
            yield parameter(f"{INDEXER}.index_kpool_compress_gate", width, self.hidden)
