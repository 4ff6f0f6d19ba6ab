"""Mamba 1 and 2, alone and beside attention."""

from collections.abc import Iterable
from typing import ClassVar

from weightlib import WeightModule
from weightlib.models.blocks import norm
from weightlib.models.mixers import MAMBA, MAMBA_DEFAULTS, mamba1, mamba2
from weightlib.models.rows import TIED, DecoderRow, MoeRow

_HYBRID_NAMES = {
    "model.norm": "model.final_layernorm",
    "post_attention_layernorm": "pre_ff_layernorm",
    "mlp": "feed_forward",
}


class Mamba(DecoderRow):
    model_types: ClassVar[tuple[str, ...]] = ("mamba", "falcon_mamba")
    defaults = TIED | MAMBA_DEFAULTS
    other_keys = {
        "mamba_d_conv": "conv_kernel",
        "mamba_d_ssm": "intermediate_size",
        "mamba_d_state": "state_size",
        "mamba_dt_rank": "time_step_rank",
        "mamba_expand": "expand",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_proj_bias": "use_bias",
    }
    roots = ("backbone.", "")
    stored_names = {
        "model": "backbone",
        "model.norm": "backbone.norm_f",
        "embed_tokens": "embeddings|embedding",
        "input_layernorm": "norm",
        "mamba": "mixer",
    }
    layer_norms = ("input_layernorm",)

    def layer(self, index: int) -> Iterable[WeightModule]:
        return (*self.norms(index), *mamba1(self))


class Mamba2(Mamba):
    model_types = ("mamba2",)
    defaults = MAMBA_DEFAULTS
    other_keys = {
        **Mamba.other_keys,
        "mamba_n_heads": "num_heads",
        "mamba_d_head": "head_dim",
        "mamba_n_groups": "n_groups",
    }

    def layer(self, index: int) -> Iterable[WeightModule]:
        return (*self.norms(index), *mamba2(self))


class Jamba(MoeRow):
    model_types = ("jamba",)
    defaults = MAMBA_DEFAULTS
    stored_names = _HYBRID_NAMES | {"mlp.gate": "feed_forward.router"}
    expert_width_key = "intermediate_size"

    def recurrence(self) -> Iterable[WeightModule]:
        yield from mamba1(self)
        for part, key in (("dt", "mamba_dt_rank"), ("b", "mamba_d_state"), ("c", "mamba_d_state")):
            yield norm(f"{MAMBA}.{part}_layernorm", self.size(key))

    def is_recurrent(self, index: int) -> bool:
        return index % self.size("attn_layer_period") != self.count("attn_layer_offset")

    def is_sparse(self, index: int) -> bool:
        return self.num_experts > 1 and index % self.size("expert_layer_period") == self.count("expert_layer_offset")


class Bamba(DecoderRow):
    model_types = ("bamba",)
    defaults = MAMBA_DEFAULTS
    stored_names = _HYBRID_NAMES
    recurrence = mamba2

    def is_recurrent(self, index: int) -> bool:
        return index not in self.layer_numbers("attn_layer_indices")


class FalconH1(Bamba):
    """Every layer has both mixers, side by side."""

    model_types = ("falcon_h1",)

    def mixer(self, index: int) -> Iterable[WeightModule]:
        return (*self.attention(index), *mamba2(self, has_norm=self.flag("mamba_rms_norm")))
