"""Step 3.5 and 3.7."""

from weightlib.models.rows import ROUTED_EXPERTS_KEY, LayerHeads, MoeRow, size_of


class Step35(MoeRow):
    model_types = ("step3p5", "step3p7")
    defaults = {"head_dim": 128, "first_k_dense_replace": 3}
    other_keys = {
        "num_key_value_heads": "num_attention_groups",
        "num_sliding_attention_heads": "attention_other_setting.num_attention_heads",
    }
    size_keys = ROUTED_EXPERTS_KEY
    stored_names = {
        "mlp.gate": "moe.gate|mlp.gate",
        "mlp.gate.e_score_correction_bias": "moe.router_bias|mlp.gate.e_score_correction_bias",
        "mlp.shared_experts": "share_expert|mlp.shared_experts",
        **{f"mlp.experts.{x}_proj": f"moe.{x}_proj.weight|mlp.experts.{x}_proj" for x in ("gate", "up", "down")},
        "mlp.experts": "mlp.experts|moe.experts",
    }
    draft_names = {
        "shared_head.norm": "transformer.shared_head.norm",
        "shared_head.head": "transformer.shared_head.output",
    }
    qk_norm = score_correction = True
    output_gate = "each head"
    shared_width = size_of("share_expert_dim", "share_expert_dims")

    def layer_heads(self, index: int) -> LayerHeads:
        beyond = index - self.num_layers
        kind = self.config.get(f"mtp_layer_types.{beyond}") if beyond >= 0 else None
        if (kind or self.per_layer("layer_types", index)) != "sliding_attention":
            return super().layer_heads(index)
        count = self.count("num_sliding_attention_heads") or self.heads.count
        return LayerHeads.of(count, self.kv_heads.count, self.heads.width)

    def is_sparse(self, index: int) -> bool:
        if self.config.get("moe_layers_enum") is not None and not self.config.get("mlp_layer_types"):
            return index in self.layer_numbers("moe_layers_enum")
        return index < self.num_layers and super().is_sparse(index)
