"""A decoder-only transformer with Llama's names. Families override the parts in which they differ."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

from weightlib.checkpoint import Checkpoint, ModelConfig
from weightlib.errors import ConfigError
from weightlib.models.blocks import ATTENTION, LAYER, MLP, SEPARATE_QKV, cache_scales, kv_heads, linear, norm, parameter
from weightlib.models.task_heads import (
    OTHER_MODALITY,
    TASK_HEAD,
    announces_other_heads,
    is_base_model,
    is_causal,
    is_for_another_task,
)
from weightlib.splits import Dim, Even, Fused, Heads, Vocab
from weightlib.weights.atomic import AtomicWeight
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.family import DRAFT, Family, LayerStack
from weightlib.weights.module import CompositeWeight, WeightModule
from weightlib.weights.names import Verbatim, module_of
from weightlib.weights.stored_names import with_infos, with_stored_names

#: What multimodal models keep beside their language model, even where that has the root `model.` or none.
_TOWERS = (
    "vision_tower.",
    "vision_model.",
    "visual.",
    "audio_tower.",
    "multi_modal_projector.",
    "mm_projector.",
    "connector.",
    "mlp1.",
    "image_newline",
    "projector.",
    "sam_model.",
    "view_seperator",
)
MTP_MODULE = r"(^|\.)mtp(_layers)?\."
_MOST_MTP_LAYERS = 64
_MTP_PREFIXES = ("mtp.layers", "model.mtp.layers", "model.mtp_layers", "mtp", "model.mtp")
_MTP_NUMBER = re.compile(r"(?:^|\.)mtp(?:[._]layers)?\.(\d{1,2})\.")


class Decoder(Family):
    """Llama's weights, as dimensions and methods that a family overrides where it differs.

    Private: `draft_names`, `draft_period`, `draft_layer`, `draft_inputs`, `draft_outputs`, `is_presumed`,
    `is_task_head`.
    """

    roots: ClassVar[tuple[str, ...]] = (
        "model.",
        "model.language_model.",
        "model.language_model.model.",
        "model.text_model.",
        "language_model.model.",
        "language_model.",
        "",
    )
    wrappers = ("idefics3", "llava", "llava_next", "mistral3", "paligemma", "qwen3_vl", "qwen3_vl_moe")
    stored_embedding: str = "model.embed_tokens.weight"
    stored_head: tuple[str, ...] = ("lm_head.weight", "language_model.lm_head.weight")
    #: Its tensors may be spread over several files.
    in_pieces: ClassVar[bool] = False
    #: The norms over the hidden size in every layer.
    layer_norms: ClassVar[tuple[str, ...]] = ("input_layernorm", "post_attention_layernorm")
    #: Each query and key head is normalized, with one weight for all heads.
    qk_norm: bool = False
    #: Like `stored_names`, for the speculative layers alone.
    draft_names: ClassVar[Mapping[str, str]] = {}
    #: How many speculative layers lie between one `eh_proj` and its head's norm. With 0, all of them do.
    draft_period: int = 1
    _root = ""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if not is_causal(config):
            self.strict = False
        if self.is_wrapped and not self.towers:
            self.towers = tuple(root + tower for root in ("", "model.") for tower in _TOWERS)

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        """The model type decides, whatever head the model has."""
        return super().support(config)

    @classmethod
    def is_presumed(cls, config: ModelConfig) -> bool:
        return super().is_presumed(config) or not is_causal(config)

    @cached_property
    def hidden(self) -> Dim:
        """The width of the residual stream."""
        return Even(self.size("hidden_size"), name="hidden size", over="hidden_tp")

    @cached_property
    def heads(self) -> Heads:
        """The query heads."""
        return Heads(self.size("num_attention_heads"), self.size("head_dim"))

    @cached_property
    def kv_heads(self) -> Heads:
        """The key and value heads, which surplus ranks share."""
        return kv_heads(self.size("num_key_value_heads"), self.size("head_dim"))

    @cached_property
    def qkv(self) -> Fused:
        """The rows of `qkv_proj`."""
        if self.heads.count % self.kv_heads.count:
            raise ConfigError(
                f"the config's num_attention_heads={self.heads.count} is not a multiple of its "
                f"num_key_value_heads={self.kv_heads.count}: correct its config.json"
            )
        return Fused(q=self.heads, k=self.kv_heads, v=self.kv_heads)

    @cached_property
    def ffn(self) -> Dim:
        """The dense FFN's inner dimension."""
        return dense_ffn(self.ffn_width)

    @cached_property
    def vocab(self) -> Vocab:
        """The rows of the embedding and the head."""
        return Vocab(self.size("vocab_size"))

    @property
    def ffn_width(self) -> int:
        """The size of `ffn`."""
        return self.size("intermediate_size")

    @property
    def qkv_bias(self) -> bool:
        """Whether Q, K and V have biases."""
        return self.flag("attention_bias")

    @property
    def o_bias(self) -> bool:
        """Whether `o_proj` has one."""
        return self.flag("attention_bias")

    def inputs(self) -> Iterable[WeightModule]:
        tied_to = self.stored_head if self._tied else ()
        info = CkptWeightInfo(self.stored_embedding, tied_to=tied_to)
        yield AtomicWeight("model.embed_tokens.weight", [info], split=self._embedding_axes, quantizable=False)

    def layer(self, index: int) -> Iterable[WeightModule]:
        return (*self.norms(index), *self.attention(index), *self.feed_forward(index))

    def norms(self, index: int) -> Iterable[WeightModule]:
        """A layer's norms over the hidden size."""
        return [norm(f"{LAYER}.{name}", self.hidden) for name in self.layer_norms]

    def attention(self, index: int) -> Iterable[WeightModule]:
        """A layer's attention weights."""
        yield linear(f"{ATTENTION}.qkv_proj", self.qkv, self.hidden, stored=SEPARATE_QKV, bias=self.qkv_bias)
        yield linear(f"{ATTENTION}.o_proj", self.hidden, self.heads, bias=self.o_bias)
        if self.qk_norm:
            yield norm(f"{ATTENTION}.q_norm", self.heads.width)
            yield norm(f"{ATTENTION}.k_norm", self.heads.width)
        yield self.cache_scales

    @cached_property
    def cache_scales(self) -> WeightModule:
        """The scales of a quantized KV cache: scalars, unless the config says that each head has its own."""
        if not _scales_each_head(self.config.quantization_config or {}):
            return cache_scales()
        return cache_scales(query=(Heads(self.heads.count), 1, 1), cache=(kv_heads(self.kv_heads.count), 1, 1))

    def feed_forward(self, index: int) -> Iterable[WeightModule]:
        """A layer's FFN, dense or with experts."""
        return self.gated_ffn(MLP, self.ffn)

    def gated_ffn(self, name: str, width: Dim) -> Iterable[WeightModule]:
        """The gate, up and down projections under the module `name`."""
        bias, stored = self.flag("mlp_bias"), [f"{name}.gate_proj", f"{name}.up_proj"]
        yield linear(f"{name}.gate_up_proj", Fused(gate=width, up=width), self.hidden, stored=stored, bias=bias)
        yield linear(f"{name}.down_proj", self.hidden, width, bias=bias)

    def outputs(self) -> Iterable[WeightModule]:
        return (self.final_norm(), self.head())

    def final_norm(self) -> WeightModule:
        """The norm before the head."""
        return norm("model.norm", self.hidden)

    def head(self) -> WeightModule:
        """`lm_head`, tied to the embedding if the config says so."""
        tied_to = self.stored_embedding if self._tied and not is_for_another_task(self.config) else ()
        info = CkptWeightInfo(self.stored_head, tied_to=tied_to, optional=self._may_lack_head)
        return AtomicWeight("lm_head.weight", [info], split=self._embedding_axes, quantizable=False)

    def ignored(self) -> Iterable[str]:
        # Buffers that older versions of transformers saved, and that follow from the config.
        yield r"(^|\.)rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$"
        yield r"\.(self_attn|attn|attention)\.(masked_)?bias$|(^|\.)(causal_mask|position_ids)$"
        yield from self.draft_patterns()

    def locate(self, checkpoint: Checkpoint) -> None:
        super().locate(checkpoint)
        self._root = self.root_in(checkpoint)
        if self.is_wrapped and self._root not in ("", "model."):
            # The head is in one of the modules around the root.
            parts, head = self._root.split("."), self.stored_head[0]
            around = (".".join([*parts[:n], head]) for n in range(1, len(parts)))
            self.stored_head = (*self.stored_head, *map(Verbatim, around))

    def root_in(self, checkpoint: Checkpoint) -> str:
        """A wrapper may call it anything. It has an embedding beside its layers, which a tower does not."""
        root, names = super().root_in(checkpoint), checkpoint.tensors
        if not self.is_wrapped or any(name.startswith(root + self.layer_prefix) for name in names):
            return root
        embedding = next(iter(self._group("inputs", self.inputs()).get_components())).declaration.weights[0]
        modules = [f".{module_of(name).removeprefix(self.roots[0])}." for name in embedding.spellings]
        embedded = {name[: name.index(module) + 1] for module in modules for name in names if module in name}
        last = f"{self.layer_prefix}{self.num_layers - 1}."
        found = [other for other in embedded if any(name.startswith(other + last) for name in names)]
        return found[0] if len(found) == 1 else root

    def is_outside(self, name: str) -> bool:
        heads = tuple(head.removesuffix("weight") for head in self.stored_head)
        if not self.is_wrapped or name.startswith((self._root, *heads)) or re.search(MTP_MODULE, name):
            return False
        return not TASK_HEAD.match(name) or bool(OTHER_MODALITY.search(name))

    def is_task_head(self, name: str) -> bool:
        if TASK_HEAD.match(name):
            return True
        own = (self._root or self.layer_prefix, *(head.removesuffix("weight") for head in self.stored_head))
        return announces_other_heads(self.config) and not name.startswith(own)

    def draft_patterns(self) -> Iterable[str]:
        """Speculative layers are in a module of their own, or numbered on from the model's."""
        if self._announced_drafts:
            yield MTP_MODULE
        for index in range(self.num_layers, self.num_layers + self._announced_drafts):
            yield rf"(^|\.){re.escape(self.layer_prefix)}{index}\."

    def drafts(self) -> Iterable[LayerStack]:
        # Configs count a module's layers in too many ways, or not at all.
        numbers = [int(found[1]) for name in self._tensors if (found := _MTP_NUMBER.search(name))]
        depth = max(numbers, default=-1) + 1 or self._announced_drafts
        period = self.draft_period or depth

        def layer(index: int) -> Iterable[WeightModule]:
            n = index - self.num_layers
            before = self.draft_inputs() if n % period == 0 else ()
            after = self.draft_outputs() if (n + 1) % period == 0 else ()
            group: WeightModule = CompositeWeight("draft", (*before, *self.draft_layer(index), *after))
            place = {LAYER: "|".join(f"{prefix}.{n}" for prefix in _MTP_PREFIXES)} if numbers else {}
            return [with_stored_names(group, table) if (table := {**place, **self.draft_names}) else group]

        return [LayerStack(DRAFT, depth, layer, first=self.num_layers)]

    def draft_inputs(self) -> Iterable[WeightModule]:
        """What joins the next token's embedding to the hidden state. Some releases repeat the embedding here."""
        yield parameter(f"{LAYER}.embed_tokens.weight", self.vocab, self.hidden, optional=True)
        yield norm(f"{LAYER}.enorm", self.hidden)
        yield norm(f"{LAYER}.hnorm", self.hidden)
        yield linear(f"{LAYER}.eh_proj", self.hidden, Dim(2 * self.hidden.extent), quantizable=False)

    def draft_layer(self, index: int) -> Iterable[WeightModule]:
        return self.layer(index)

    def draft_outputs(self) -> Iterable[WeightModule]:
        yield norm(f"{LAYER}.shared_head.norm", self.hidden)
        yield parameter(f"{LAYER}.shared_head.head.weight", self.vocab, self.hidden, optional=True)

    @property
    def _announced_drafts(self) -> int:
        keys = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
        return min(max(map(self.count, keys)), _MOST_MTP_LAYERS)

    def _group(self, name: str, weights: Iterable[WeightModule]) -> WeightModule:
        group = super()._group(name, weights)
        return with_infos(group, partial(replace, in_pieces=True)) if self.in_pieces else group

    @property
    def _may_lack_head(self) -> bool:
        """An ordinary causal model may not. One that was saved through its base class shows it in its root."""
        if is_base_model(self.config) or is_for_another_task(self.config):
            return True
        if not self._tensors or self._tied or any(name in self._tensors for name in self.stored_head):
            return False
        is_bare = self._root != self.roots[0] and self._root in ("", "language_model.")
        return is_bare or any(TASK_HEAD.match(name) and not self.is_wrapped for name in self._tensors)

    @property
    def _embedding_axes(self) -> tuple[Dim, Dim]:
        return self.vocab, self.hidden

    @property
    def _tied(self) -> bool:
        # A multimodal config has the flag at two levels, and either one ties.
        return bool(self.config.tie_word_embeddings) or self.config.raw.get("tie_word_embeddings") is True


def dense_ffn(width: int) -> Dim:
    return Even(width, name="FFN width", over="ffn_tp", paddable=True)


def _scales_each_head(quantization: Mapping[str, Any]) -> bool:
    """compressed-tensors says so in its scheme for the cache, or in a group that targets the attention."""
    groups = quantization.get("config_groups")
    schemes = [quantization.get("kv_cache_scheme")]
    if isinstance(groups, Mapping):
        schemes += [group.get("input_activations") for group in groups.values() if isinstance(group, Mapping)]
    return any(isinstance(scheme, Mapping) and scheme.get("strategy") == "attn_head" for scheme in schemes)
