"""Hunyuan, and its successors HY 3 and HY 4."""

from collections.abc import Iterable
from typing import ClassVar

from weightlib import WeightModule
from weightlib.models.deepseek import DeepseekV32, hyper_connections, stream_merger
from weightlib.models.rows import FINAL_LAYERNORM, DecoderRow, MoeRow, size_of


class Hunyuan(DecoderRow):
    model_types: ClassVar[tuple[str, ...]] = ("hunyuan_v1_dense", "hunyuan_vl", "hunyuan_vl_text")
    stored_names = {"q_norm": "query_layernorm", "k_norm": "key_layernorm"}
    qk_norm = True


class HunyuanMoe(Hunyuan, MoeRow):
    model_types = ("hunyuan_v1_moe",)
    stored_names = Hunyuan.stored_names | {"gate": "gate.wg", "shared_experts": "shared_mlp"}
    expert_width_key = "intermediate_size"
    shared_width = size_of("intermediate_size")


class Hy3(MoeRow):
    model_types = ("hy_v3",)
    defaults = {"head_dim": 128, "first_k_dense_replace": 1, "num_shared_experts": 1}
    other_keys = {"moe_intermediate_size": "expert_hidden_dim"}
    stored_names = {
        "gate": "router.gate|gate",
        "gate.e_score_correction_bias": "expert_bias|e_score_correction_bias",
        "shared_experts": "shared_mlp|shared_experts",
    }
    draft_names = FINAL_LAYERNORM
    qk_norm = score_correction = True


class Hy4(DeepseekV32):
    model_types = ("hy_v4", "hy_v4_vl_text")
    defaults = DeepseekV32.defaults | {"first_k_dense_replace": 1, "index_topk_freq": 4}
    # As released, as transformers saves them, and as its modules have them.
    stored_names = {
        **{
            f"{block}_hc.{key}": f"{own}.hc_pre.hc_{key}|hc_pre.{own}.hc_{key}|{block}_hc.{key}"
            for block, own in (("attn", "hc_attn_layer"), ("ffn", "hc_mlp_layer"))
            for key in ("fn", "base", "scale")
        },
        **{
            f"hc_head.{key}": f"hc_head.hc_head_{key}|hc_pre.hc_head.hc_head_{key}|hc_head.hc_{key}"
            f"|hc_head.hc_pre.hc_head_{key}"
            for key in ("fn", "base", "scale")
        },
        "g_proj": "linear_gate|gate_proj",
        "gate_proj": "gate_proj|linear_gate",
        "sinks": "learnable_sink_param|sinks",
    }
    draft_names = FINAL_LAYERNORM
    output_gate = "each element"
    attention_extras = {"sinks": ["each_head"]}

    def layer(self, index: int) -> Iterable[WeightModule]:
        mixers = hyper_connections(self, is_constrained=False) if index < self.num_layers else ()
        return (*super().layer(index), *mixers)

    def outputs(self) -> Iterable[WeightModule]:
        return (stream_merger(self, "model.hc_head"), *super().outputs())
