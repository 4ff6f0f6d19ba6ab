"""The architectures whose conversion to GGUF is known, and tested against transformers: their names and configs."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from weightlib import CheckpointError
from weightlib.checkpoint import StoredTensor

#: Divides each rotary frequency. It is how a rope scaling like Llama 3's is stored.
ROPE_FACTORS = "rope_freqs.weight"
_MOST_LAYERS, _MOST_EXPERTS, _MOST_HEADS = 1024, 1024, 1024
_ATTENTION = [f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")]
_MLP = [f"mlp.{part}_proj" for part in ("gate", "up", "down")]


class Architecture:
    """One value of `general.architecture`, with a file's metadata."""

    model_type: ClassVar[str]
    model_class: ClassVar[str]
    #: Each head's Q and K rows were reordered, so that rotary pairs are adjacent.
    pairs_rotary_rows: ClassVar[bool] = False
    adds_one_to_norms: ClassVar[bool] = False
    #: config.json's keys for the metadata that may be absent.
    optional_keys: ClassVar[Mapping[str, str]] = {}
    #: The GGUF names of the layer's modules that the package's table does not settle.
    own_names: ClassVar[Mapping[str, str]] = {}

    def __init__(self, metadata: Mapping[str, Any], where: str) -> None:
        self._metadata, self._where, self._name = metadata, where, metadata["general.architecture"]

    @cached_property
    def names(self) -> dict[str, str]:
        """transformers' name for each of GGUF's."""
        import gguf

        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self._name)
        table = gguf.get_tensor_name_map(kind, 1)
        modules = {table.get_name(name): name for name in ("model.embed_tokens", "model.norm", "lm_head")}
        layer = {}
        for name in ("input_layernorm", "post_attention_layernorm", *_ATTENTION, *_MLP):
            if stored := table.get_name(f"model.layers.0.{name}"):
                layer[stored.removeprefix("blk.0.")] = name
        for n in range(self.size("block_count", _MOST_LAYERS)):
            modules |= {f"blk.{n}.{k}": f"model.layers.{n}.{name}" for k, name in {**layer, **self.own_names}.items()}
        return {f"{k}.{last}": f"{name}.{last}" for k, name in modules.items() for last in ("weight", "bias")}

    def config(self, tensors: Mapping[str, StoredTensor], rope_factors: Sequence[float] | None) -> dict[str, Any]:
        hidden, heads = self.size("embedding_length"), self.size("attention.head_count", _MOST_HEADS)
        embedding = tensors.get("token_embd.weight")
        if embedding is None or len(embedding.shape) != 2:
            raise self.refusal("it has no matrix token_embd.weight")
        width = self.size("attention.key_length", 1 << 14, default=self.get("rope.dimension_count", hidden // heads))
        if (rotary := self.get("rope.dimension_count", width)) != width:
            raise self.refusal(f"its rope.dimension_count is {rotary!r:.20}, but its heads are {width} wide")
        dtypes = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) > 1}
        is_uniform = len(dtypes) == 1 and embedding.dtype.is_floating_point
        keys = {
            "max_position_embeddings": "context_length",
            "rms_norm_eps": "attention.layer_norm_rms_epsilon",
            "rope_theta": "rope.freq_base",
            **self.optional_keys,
        }
        config = {
            "model_type": self.model_type,
            "architectures": [self.model_class],
            "dtype": str(embedding.dtype).removeprefix("torch.") if is_uniform else None,
            "vocab_size": embedding.shape[0],
            "hidden_size": hidden,
            "intermediate_size": self.get("feed_forward_length"),
            "num_hidden_layers": self.size("block_count", _MOST_LAYERS),
            "num_attention_heads": heads,
            "num_key_value_heads": self.size("attention.head_count_kv", _MOST_HEADS, default=heads),
            "head_dim": width,
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_output.bias" in tensors or None,
            "mlp_bias": "blk.0.ffn_down.bias" in tensors or None,
            "rope_scaling": self._rope_scaling(rope_factors, width),
            **{key: self.get(stored) for key, stored in keys.items()},
            **{f"{token}_token_id": self._metadata.get(f"tokenizer.ggml.{token}_token_id") for token in ("bos", "eos")},
        }
        return {key: value for key, value in config.items() if value is not None}

    def get(self, key: str, default: object = None) -> Any:
        return self._metadata.get(f"{self._name}.{key}", default)

    def size(self, key: str, limit: int = 1 << 24, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= limit:
            raise self.refusal(f"its {self._name}.{key} is {value!r:.80}, not a number from 1 to {limit:,}")
        return value

    def experts_in(self, stack: StoredTensor) -> int:
        if (count := self.size("expert_count", _MOST_EXPERTS)) != stack.shape[0]:
            raise self.refusal(f"{stack.name} holds {stack.shape[0]} experts, but its expert_count is {count}")
        return count

    def refusal(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self._where} is no usable {self._name} model: {fault}. Download or convert it again")

    def _rope_scaling(self, factors: Sequence[float] | None, width: int) -> dict[str, Any] | None:
        if factors:
            base = self.get("rope.freq_base", 10000.0)
            if len(factors) != width // 2 or not isinstance(base, float) or not all(f > 0 for f in (base, *factors)):
                raise self.refusal(f"{ROPE_FACTORS} or rope.freq_base does not describe heads of {width}")
            return _scaling_with(factors, base, self.get("context_length"))
        # As in llama.cpp, a factor with no type is linear.
        factor = self.get("rope.scaling.factor") or self.get("rope.scale_linear")
        if not factor or (kind := self.get("rope.scaling.type", "linear")) == "none":
            return None
        original = self.get("rope.scaling.original_context_length")
        scaling = {"rope_type": kind, "factor": factor}
        return scaling | ({"original_max_position_embeddings": original} if original else {})


class GgufLlama(Architecture):
    model_type, model_class = "llama", "LlamaForCausalLM"
    pairs_rotary_rows = True


class GgufQwen2(Architecture):
    model_type, model_class = "qwen2", "Qwen2ForCausalLM"


class GgufQwen3(Architecture):
    model_type, model_class = "qwen3", "Qwen3ForCausalLM"


class GgufQwen3Moe(Architecture):
    model_type, model_class = "qwen3_moe", "Qwen3MoeForCausalLM"
    optional_keys = {
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
    }
    own_names = {
        "ffn_gate_inp": "mlp.gate",
        **{f"ffn_{part}_exps": f"mlp.experts.{{expert}}.{part}_proj" for part in ("gate", "up", "down")},
    }

    def config(self, tensors: Mapping[str, StoredTensor], rope_factors: Sequence[float] | None) -> dict[str, Any]:
        return super().config(tensors, rope_factors) | {"norm_topk_prob": True}


class GgufGemma2(Architecture):
    model_type, model_class = "gemma2", "Gemma2ForCausalLM"
    adds_one_to_norms = True
    optional_keys = {
        "sliding_window": "attention.sliding_window",
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
    }
    # The table has two meanings for post_attention_layernorm.
    own_names = {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    #: The file does not say how queries are scaled. Like llama.cpp, this knows the one odd size by its depth.
    layers_of_27b: ClassVar[int] = 46

    def config(self, tensors: Mapping[str, StoredTensor], rope_factors: Sequence[float] | None) -> dict[str, Any]:
        config = super().config(tensors, rope_factors)
        is_27b = config["num_hidden_layers"] == self.layers_of_27b
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        return config | {"query_pre_attn_scalar": scalar}


class GgufGemma3(GgufGemma2):
    model_type, model_class = "gemma3_text", "Gemma3ForCausalLM"
    optional_keys = {**GgufGemma2.optional_keys, "rope_local_base_freq": "rope.freq_base_swa"}
    layers_of_27b = 62


_VERIFIED = {
    "llama": GgufLlama,
    "qwen2": GgufQwen2,
    "qwen3": GgufQwen3,
    "qwen3moe": GgufQwen3Moe,
    "gemma2": GgufGemma2,
    "gemma3": GgufGemma3,
}


def architecture_of(metadata: Mapping[str, Any], where: str) -> Architecture | None:
    """`None` for any other, since a converter may have changed its tensors in ways that no header shows."""
    name = str(metadata.get("general.architecture"))
    # Mixtral is filed under llama too, and an adapter under its base's architecture.
    is_other = (name == "llama" and metadata.get("llama.expert_count")) or metadata.get("general.type") == "adapter"
    return _VERIFIED[name](metadata, where) if name in _VERIFIED and not is_other else None


def _scaling_with(factors: Sequence[float], base: float, context: object) -> dict[str, Any]:
    """Llama 3's settings if they give these factors. Otherwise the one kind that lists them."""
    largest, low, high, original = max(factors), 1.0, 4.0, 8192
    turns = (original / (2 * math.pi * base ** (n / len(factors))) for n in range(len(factors)))
    blends = (min(max((turn - low) / (high - low), 0), 1) for turn in turns)
    if all(math.isclose(f * ((1 - b) / largest + b), 1, rel_tol=1e-4) for f, b in zip(factors, blends, strict=True)):
        limits = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
        return {"rope_type": "llama3", "factor": largest, **limits}
    listed = {"short_factor": list(factors), "long_factor": list(factors), "original_max_position_embeddings": context}
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0, **listed}
