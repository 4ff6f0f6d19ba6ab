"""Kimi K2.5, Kimi Linear and Kimi K3. Kimi K2 has DeepSeek-V3's weights."""

from collections.abc import Iterable

from weightlib import Checkpoint, ModelConfig, WeightModule
from weightlib.models.blocks import LAYER, MLP, norm, parameter
from weightlib.models.deepseek import DeepseekV3, LatentMoe
from weightlib.models.mixers import KIMI_DELTA_KEYS, KIMI_DELTA_NAMES, kimi_delta
from weightlib.models.rows import MIXTRAL_EXPERTS


class KimiK25(DeepseekV3):
    model_types = ("kimi_k25",)

    @classmethod
    def is_presumed(cls, config: ModelConfig) -> bool:
        return True

    def locate(self, checkpoint: Checkpoint) -> None:
        # transformers saves the text model's layers under the name that the release gives the tower's.
        if any(name.startswith("language_model.model.blocks.") for name in checkpoint):
            self.layer_prefix, self.stored_names, self.strict = "blocks.", {"layers": "blocks"}, False
        super().locate(checkpoint)


class KimiLinear(LatentMoe):
    """K3 adds an output gate, experts in a latent space, and residuals that attend to earlier layers."""

    model_types = ("kimi_linear",)
    defaults = LatentMoe.defaults | {"q_lora_rank": None, "first_k_dense_replace": 1, "n_shared_experts": 0}
    size_keys = {}
    other_keys = KIMI_DELTA_KEYS
    stored_names = KIMI_DELTA_NAMES | {
        "mlp": "block_sparse_moe|mlp",
        **{f"mlp.{part}_proj": f"mlp.{part}_proj|block_sparse_moe.{part}_proj" for part in ("gate", "up", "down")},
        "latent_down_proj": "routed_expert_down_proj",
        "latent_up_proj": "routed_expert_up_proj",
        "latent_norm": "routed_expert_norm",
    }
    stored_experts = MIXTRAL_EXPERTS
    latent_width_key = "routed_expert_hidden_size"
    recurrence = kimi_delta

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.output_gate = "each element" if self.flag("mla_use_output_gate") else ""

    def is_recurrent(self, index: int) -> bool:
        if self.config.get("layer_types"):
            return super().is_recurrent(index)
        return index + 1 in self.layer_numbers("linear_attn_config.kda_layers")

    def norms(self, index: int) -> Iterable[WeightModule]:
        names = (f"{LAYER}.self_attention", f"{LAYER}.mlp") if index < self.num_layers else ()
        return (*super().norms(index), *self._residual_attention(*names))

    def router(self) -> Iterable[WeightModule]:
        yield from super().router()
        if self.count(self.latent_width_key) and self.flag("latent_moe_use_norm"):
            yield norm(f"{MLP}.latent_norm", self.expert_hidden)

    def outputs(self) -> Iterable[WeightModule]:
        return (*self._residual_attention("model.output_attn"), *super().outputs())

    def _residual_attention(self, *names: str) -> Iterable[WeightModule]:
        for name in names if self.count("attn_res_block_size") else ():
            yield norm(f"{name}_res_norm", self.hidden)
            yield parameter(f"{name}_res_proj.weight", 1, self.hidden)
