"""Nemotron-H and Nemotron 3, and the Llamas that NVIDIA has pruned layer by layer."""

from collections.abc import Iterable

from weightlib import ModelConfig, WeightModule
from weightlib.models.blocks import MLP
from weightlib.models.decoder import dense_ffn
from weightlib.models.mixers import MAMBA_DEFAULTS, mamba2
from weightlib.models.rows import FINAL_LAYERNORM, ROUTED_EXPERTS_KEY, DecoderRow, LayerHeads, MoeRow, size_of

_BLOCKS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


class NemotronH(MoeRow):
    """Each layer is one norm and one block: Mamba, attention, an FFN or experts."""

    model_types = ("nemotron_h",)
    defaults = MAMBA_DEFAULTS | {"head_dim": 128, "mamba_n_groups": 8, "mtp_hybrid_override_pattern": "*E"}
    other_keys = {
        "mamba_n_heads": "mamba_num_heads",
        "mamba_d_head": "mamba_head_dim",
        "mamba_d_state": "ssm_state_size",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
    }
    size_keys = ROUTED_EXPERTS_KEY
    roots = ("backbone.", "model.", "")
    stored_names = {
        **dict.fromkeys(("mamba", "self_attn", "mlp"), "mixer"),
        "model": "backbone",
        "model.norm": "backbone.norm_f",
        "embed_tokens": "embeddings|embedding",
        "input_layernorm": "norm",
        "latent_down_proj": "fc1_latent_proj",
        "latent_up_proj": "fc2_latent_proj",
    }
    draft_names = FINAL_LAYERNORM
    layer_norms = ("input_layernorm",)
    latent_width_key = "moe_latent_size"
    score_correction = True
    is_gated = qkv_bias = o_bias = False
    shared_width = size_of("moe_shared_expert_intermediate_size")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._blocks = self._pattern("layers_block_type", "layer_types", "hybrid_override_pattern")
        self._draft_blocks = self._pattern("mtp_layers_block_type", "mtp_hybrid_override_pattern")
        self.draft_period = len(self._draft_blocks)

    @property
    def num_layers(self) -> int:
        if not 0 < len(self._blocks) <= 4096:
            raise self._refuse("hybrid_override_pattern", "a letter for each layer, such as M-M*")
        return len(self._blocks)

    def flag(self, key: str) -> bool:
        # Its config has both keys, and the model reads this one.
        return super().flag("use_bias" if key == "mamba_proj_bias" else key)

    def layer(self, index: int) -> Iterable[WeightModule]:
        beyond = index - self.num_layers
        block = self._blocks[index] if beyond < 0 else self._draft_blocks[beyond % self.draft_period]
        yield from self.norms(index)
        if block == "E":
            yield from (*self.router(), *self.routed_experts(), *self.shared_experts())
        elif block == "-":
            yield from self.gated_ffn(MLP, self.ffn)
        else:
            yield from mamba2(self) if block == "M" else self.attention(index)

    def _pattern(self, *keys: str) -> str:
        key = next((key for key in keys if self.config.get(key)), keys[0])
        stated = self.config.get(key, "")
        letters = [_BLOCKS.get(str(b), str(b)) for b in stated] if isinstance(stated, str | list | tuple) else ["?"]
        if not set(letters) <= set(_BLOCKS.values()):
            raise self._refuse(key, f"a sequence of these blocks: {', '.join(_BLOCKS)}")
        return "".join(letters)


class NemotronNas(DecoderRow):
    model_types = ("nemotron-nas", "nemotron_nas")

    def layer_heads(self, index: int) -> LayerHeads:
        group = self.size(f"block_configs.{index}.attention.n_heads_in_group")
        return LayerHeads.of(self.heads.count, max(self.heads.count // group, 1), self.heads.width)

    def layer(self, index: int) -> Iterable[WeightModule]:
        attention_norm, ffn_norm = self.norms(index)
        if not self.flag(f"block_configs.{index}.attention.no_op"):
            yield from (attention_norm, *self.attention(index))
        if not self.flag(f"block_configs.{index}.ffn.no_op"):
            width = int(2 * self.factor(f"block_configs.{index}.ffn.ffn_mult") * self.hidden.extent / 3)
            yield from (ffn_norm, *self.gated_ffn(MLP, dense_ffn(-(-width // 256) * 256)))
