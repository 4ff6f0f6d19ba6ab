"""MiniMax M2 and M3."""

from collections.abc import Iterable
from typing import ClassVar

from weightlib import Checkpoint, WeightModule
from weightlib.models.blocks import linear, norm
from weightlib.models.latent import INDEXER
from weightlib.models.rows import FINAL_LAYERNORM, MIXTRAL_EXPERTS, MoeRow, size_of
from weightlib.splits import Dim, Heads


class MinimaxM2(MoeRow):
    model_types: ClassVar[tuple[str, ...]] = ("minimax_m2",)
    defaults = {"head_dim": 128}
    other_keys = {"num_nextn_predict_layers": "num_mtp_modules"}
    stored_names = {
        "mlp.gate": "block_sparse_moe.gate|mlp.gate",
        "mlp.gate.e_score_correction_bias": "block_sparse_moe.e_score_correction_bias|mlp.e_score_correction_bias"
        "|mlp.gate.e_score_correction_bias",
        "mlp.experts": "block_sparse_moe.experts|mlp.experts",
        "mlp.shared_experts": "block_sparse_moe.shared_experts|mlp.shared_experts",
    }
    stored_experts = MIXTRAL_EXPERTS
    expert_width_key = "intermediate_size"
    qk_norm = score_correction = True
    qk_norm_kind = "all heads, sharded"


class MinimaxM3(MoeRow):
    """Each KV head has an index head that picks its blocks of tokens, so those are sharded together."""

    model_types = ("minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text")
    defaults = MinimaxM2.defaults
    other_keys = {
        "index_n_heads": "sparse_attention_config.sparse_num_index_heads",
        "index_head_dim": "sparse_attention_config.sparse_index_dim",
        "layer_types": "sparse_attention_config.sparse_attention_freq",
    }
    stored_names = MinimaxM2.stored_names | {
        f"indexer.{part}": f"index_{part}|indexer.{part}" for part in ("q_proj", "k_proj", "q_norm", "k_norm")
    }
    draft_names = FINAL_LAYERNORM | {
        part: f"transformer_layer.{part}" for part in ("self_attn", "mlp", *MoeRow.layer_norms)
    }
    stored_experts = MIXTRAL_EXPERTS
    expert_width_key = "intermediate_size"
    qk_norm = score_correction = True
    ffn_width = size_of("dense_intermediate_size")
    shared_width = size_of("shared_intermediate_size")

    def locate(self, checkpoint: Checkpoint) -> None:
        super().locate(checkpoint)
        if self.stored_shape(".shared_experts.gate_up_proj.weight"):
            self.stored_fused = ("gate_up_proj",)

    def attention(self, index: int) -> Iterable[WeightModule]:
        yield from super().attention(index)
        if self.per_layer("layer_types", index) not in (None, 0, "full_attention"):
            heads = Heads(self.size("index_n_heads"), self.size("index_head_dim"), replicate=True, name="index heads")
            yield linear(f"{INDEXER}.q_proj", heads, self.hidden)
            yield linear(f"{INDEXER}.k_proj", Dim(heads.width), self.hidden)
            yield from (norm(f"{INDEXER}.{part}_norm", heads.width) for part in "qk")
