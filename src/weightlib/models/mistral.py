"""Mixtral, Mistral 4, and the layout in which Mistral releases its models with experts, latent attention or vision."""

from collections.abc import Iterable

from weightlib import ModelConfig, WeightModule
from weightlib.models.blocks import ATTENTION, SEPARATE_QKV, linear, norm, parameter
from weightlib.models.deepseek import LatentMoe
from weightlib.models.latent import INDEXER, indexer, latent_attention
from weightlib.models.meta_llama import rotary_pairs
from weightlib.models.moe import MoeDecoder
from weightlib.models.rows import MIXTRAL_EXPERTS, MIXTRAL_FFN_NAMES, ROUTED_EXPERTS_KEY, LayerHeads, MoeRow
from weightlib.splits import Dim, Fused

_OWN_NAMES = {
    **MIXTRAL_FFN_NAMES,
    **{f"{part}_proj": f"w{part}|{part}_proj" for part in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")},
    **{f"{part}_layernorm": f"{part}_norm|{part}_layernorm" for part in ("q_a", "kv_a")},
    **{f"mlp.{part}": f"{part}|feed_forward.{part}|mlp.{part}" for part in ("gate", "experts", "shared_experts")},
    "kv_a_proj_with_mqa": "wkv_a_with_mqa|kv_a_proj_with_mqa",
    "embed_tokens": "tok_embeddings|embed_tokens",
    "input_layernorm": "attention_norm|input_layernorm",
    "post_attention_layernorm": "ffn_norm|post_attention_layernorm",
    "self_attn": "attention|self_attn",
    "mlp": "feed_forward|mlp",
}


class Mixtral(MoeDecoder):
    """In the names of its release, and in those that later tools give it."""

    model_types = ("mixtral",)
    defaults = {"num_key_value_heads": 8, "num_local_experts": 8}
    stored_mixtures = ("block_sparse_moe", "mlp")
    stored_experts = MIXTRAL_EXPERTS
    expert_width_key = "intermediate_size"


class Mistral4(LatentMoe):
    model_types = ("mistral4",)
    defaults = LatentMoe.defaults | {"first_k_dense_replace": 0}
    score_correction = False


class MistralLayout(MoeRow):
    """Claims the params.json files that `MetaLlama` leaves."""

    maker = "Mistral"
    other_keys = {
        "num_experts": "moe.num_experts",
        "moe_intermediate_size": "moe.expert_hidden_dim|hidden_dim",
        "n_shared_experts": "moe.num_shared_experts",
        "first_k_dense_replace": "moe.first_k_dense_replace",
        "moe_layer_freq": "moe.route_every_n",
    }
    stored_head = ("output.weight", "lm_head.weight")
    stored_names = _OWN_NAMES
    towers = ("vision_encoder.", "vision_language_adapter.", "patch_merger.", "pre_mm_projector_norm.")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.is_latent = bool(self.count("kv_lora_rank"))

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        is_own = any(
            config.get(key) for key in ("moe", "kv_lora_rank", "vision_encoder", "multimodal.vision_encoder_args")
        )
        return config.model_type == "meta_llama" and is_own

    def qkv_projection(self, heads: LayerHeads) -> WeightModule:
        rows = Fused(q=rotary_pairs(heads.q), k=rotary_pairs(heads.k), v=heads.v)
        return linear(f"{ATTENTION}.qkv_proj", rows, self.hidden, stored=SEPARATE_QKV)


class MistralLarge4(MistralLayout):
    """Some layers have no rotary part, some reuse an earlier layer's latent, and some its indexer's choice."""

    model_types = ("mistral_large4", "mistral_large4_text")
    maker = ""
    other_keys = MistralLayout.other_keys | {
        "index_n_heads": "dsa.n_heads|dsa.index_n_heads",
        "index_head_dim": "dsa.head_dim|dsa.index_head_dim",
        "indexer_types": "dsa.sharing|dsa.index_sharing",
        "kv_source_layers": "kv_sharing.source_layers_str",
        "no_rope_layers": "nope",
    }
    size_keys = ROUTED_EXPERTS_KEY
    stored_names = _OWN_NAMES | {
        "softmax_scaling.scale": "ssmax_scaling.s|softmax_scaling.scale",
        "softmax_scaling.bias": "ssmax_scaling.b|softmax_scaling.bias",
        "rotary_emb": "lerope|rotary_emb",
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._is_own_layout = config.model_type == "meta_llama"
        self.maker = "Mistral" if self._is_own_layout else ""

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        is_named = bool({config.model_type, config.text_model_type} & set(cls.model_types))
        return is_named or (super().support(config) and bool(config.get("dsa")))

    def attention(self, index: int) -> Iterable[WeightModule]:
        usual = 1 if self._is_own_layout else (index + 1) % 4
        rotates = self._entry("no_rope_layers", index, usual) not in (0, "nope")
        has_latent = str(self._entry("kv_source_layers", index, index)) == str(index)
        yield from latent_attention(self, rotates=rotates, has_latent=has_latent)
        yield from self._softmax_scaling(ATTENTION, self.each_head)
        if self._entry("indexer_types", index, "full") != "shared":
            yield from indexer(self, self.hidden)
            yield norm(f"{INDEXER}.q_input_norm", self.hidden, bias=True)
            yield from self._softmax_scaling(INDEXER, Dim(self.size("index_n_heads")))

    def inputs(self) -> Iterable[WeightModule]:
        yield from super().inputs()
        yield parameter("model.rotary_emb.alpha", self.size("qk_rope_head_dim") // 2, optional=True, keep_dtype=True)

    def _softmax_scaling(self, parent: str, heads: Dim) -> Iterable[WeightModule]:
        return [parameter(f"{parent}.softmax_scaling.{key}", heads, optional=True) for key in ("scale", "bias")]

    def _entry(self, key: str, index: int, default: object) -> object:
        """A params.json gives these lists as repeating patterns, with commas."""
        stated = self.config.get(key)
        if isinstance(stated, str):
            pattern = stated.split(",")
            return pattern[index % len(pattern)].strip()
        return self.per_layer(key, index, default)
