"""Granite: dense, with experts, and with Mamba."""

from typing import ClassVar

from weightlib.models.mixers import MAMBA_DEFAULTS, mamba2
from weightlib.models.rows import TIED, DecoderRow, MoeRow, size_of


class Granite(DecoderRow):
    model_types = ("granite",)


class GraniteSwa(DecoderRow):
    model_types = ("granite_swa",)
    defaults = TIED
    attention_extras = {"sinks": ["each_head"]}


class GraniteMoe(MoeRow):
    model_types: ClassVar[tuple[str, ...]] = ("granitemoe", "granitemoeshared", "granitemoehybrid")
    defaults = MAMBA_DEFAULTS
    other_keys = {"layer_types": "layers_block_type"}
    stored_names = {
        "mlp": "block_sparse_moe",
        "mlp.gate": "block_sparse_moe.router.layer|block_sparse_moe.router",
        "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight|block_sparse_moe.experts.gate_up_proj",
        "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight|block_sparse_moe.experts.down_proj",
        # Without experts, the shared one is the FFN.
        **dict.fromkeys(("mlp.gate_up_proj", "mlp.shared_experts.gate_up_proj"), "shared_mlp.input_linear"),
        **dict.fromkeys(("mlp.down_proj", "mlp.shared_experts.down_proj"), "shared_mlp.output_linear"),
    }
    stored_fused = ("gate_up_proj",)
    expert_width_key = "intermediate_size"
    recurrence = mamba2
    ffn_width = size_of("shared_intermediate_size")

    @property
    def shared_width(self) -> int:
        return self.count("shared_intermediate_size")


class GraniteMoeSwa(GraniteMoe):
    model_types = ("granitemoe_swa",)
    attention_extras = GraniteSwa.attention_extras
