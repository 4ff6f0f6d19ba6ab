"""Families as rows of data: each attribute chooses a shared piece. The makers' files hold the rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from typing_extensions import override

from weightlib import CkptWeightInfo, WeightModule
from weightlib.models.blocks import (
    ATTENTION,
    LAYER,
    MLP,
    SEPARATE_QKV,
    kv_heads,
    linear,
    norm,
    parameter,
    spanning_norm,
)
from weightlib.models.decoder import MTP_MODULE, Decoder
from weightlib.models.latent import latent_attention
from weightlib.models.moe import MoeDecoder, shared_ffn
from weightlib.splits import Dim, Fused, Heads
from weightlib.splits.fused import Axis

#: Tensors by name, each with its axes: a size, `None` for any size, an attribute of the family or a key of the
#: config. A name that ends in "?" may be absent.
Extras: TypeAlias = Mapping[str, Sequence[int | str | None]]

TIED: dict[str, Any] = {"tie_word_embeddings": True}
#: For `size_keys`, in the families that took up DeepSeek's name for the number of experts.
ROUTED_EXPERTS_KEY = {"num_experts": "n_routed_experts"}
POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
SANDWICH_NORMS = ("input_layernorm", "pre_feedforward_layernorm", *POST_NORMS)
#: Mixtral's names for the gate, up and down projections, or the usual ones.
MIXTRAL_FFN_NAMES = {"gate_proj": "w1|gate_proj", "up_proj": "w3|up_proj", "down_proj": "w2|down_proj"}
MIXTRAL_EXPERTS = (("w1", "w3", "w2"), *MoeDecoder.stored_experts)
#: The other common name of the norm after a speculative layer.
FINAL_LAYERNORM = {"shared_head.norm": "final_layernorm"}


def flag_of(key: str) -> Any:
    """For a row's attribute: a switch in the config."""
    return property(lambda family: family.flag(key))


def size_of(*keys: str) -> Any:
    """For a row's attribute: the first of these sizes that the config has."""
    return property(lambda family: family.size(next((key for key in keys if family.config.get(key)), keys[0])))


class LayerHeads(NamedTuple):
    """The heads of one layer's attention."""

    q: Heads
    k: Heads
    v: Heads

    @classmethod
    def of(cls, count: int, kv_count: int, width: int, value_width: int = 0) -> "LayerHeads":
        return cls(Heads(count, width), kv_heads(kv_count, width), kv_heads(kv_count, value_width or width))

    @property
    def output(self) -> Heads:
        return Heads(self.q.count, self.v.width)


class DecoderRow(Decoder):
    """A `Decoder` whose differences from Llama are attributes. `flag_of` and `size_of` read one from the config."""

    strict = False
    #: The norms over the hidden size have biases.
    norm_bias: bool = False
    has_final_norm: bool = True
    head_bias: bool = False
    #: What a QK norm's weight covers: one head, as [width] or as [heads, width], or all heads, which need a reduction.
    qk_norm_kind: Literal["shared", "each head", "all heads", "all heads, sharded"] = "shared"
    qk_norm_bias: bool = False
    #: The attention's output is gated: from `q_proj`, each head followed by its gate, or from `self_attn.g_proj`.
    output_gate: Literal["", "in q", "each element", "each head"] = ""
    is_latent: bool = False
    is_gated: bool = True
    ffn_bias: bool = flag_of("mlp_bias")
    #: Which of "qkv_proj" and "gate_up_proj" are stored as one tensor.
    stored_fused: tuple[str, ...] = ()
    #: Further tensors under `self_attn`, under each layer, and by their full names on the first and the last stage.
    attention_extras: ClassVar[Extras] = {}
    layer_extras: ClassVar[Extras] = {}
    input_extras: ClassVar[Extras] = {}
    output_extras: ClassVar[Extras] = {}

    @cached_property
    def each_head(self) -> Heads:
        return Heads(self.heads.count)

    def layer_heads(self, index: int) -> LayerHeads:
        return LayerHeads(self.heads, self.kv_heads, self.kv_heads)

    def per_layer(self, key: str, index: int, default: Any = None) -> Any:
        """A layer's entry in one of the config's lists. A value that is no list holds for every layer."""
        values = self.config.get(key, default)
        if not isinstance(values, list | tuple):
            return values
        if len(values) < self.num_layers:
            raise self._refuse(key, f"a list with an entry for each of the {self.num_layers} layers")
        return values[min(index, len(values) - 1)]  # A draft layer that has no entry is like the last.

    def extras(self, prefix: str, table: Extras) -> Iterator[WeightModule]:
        for name, axes in table.items():
            yield parameter(prefix + name.removesuffix("?"), *map(self._axis, axes), optional=name.endswith("?"))

    @override
    def inputs(self) -> Iterable[WeightModule]:
        return (*super().inputs(), *self.extras("", self.input_extras))

    @override
    def layer(self, index: int) -> Iterable[WeightModule]:
        extras = self.extras(f"{LAYER}.", self.layer_extras)
        return (*self.norms(index), *self.mixer(index), *self.feed_forward(index), *extras)

    @override
    def norms(self, index: int) -> Iterable[WeightModule]:
        return [norm(f"{LAYER}.{name}", self.hidden, bias=self.norm_bias) for name in self.norm_names(index)]

    def norm_names(self, index: int) -> Sequence[str]:
        """For a family whose `layer_norms` depend on the config or the layer."""
        return self.layer_norms

    def mixer(self, index: int) -> Iterable[WeightModule]:
        """What mixes a layer's tokens: its attention, or in a hybrid's other layers a recurrence."""
        return self.recurrence() if self.is_recurrent(index) else self.attention(index)

    def recurrence(self) -> Iterable[WeightModule]:
        """A hybrid sets this to a function of mixers.py."""
        raise self._refuse("layer_types", "a list of kinds of attention")

    def is_recurrent(self, index: int) -> bool:
        return index < self.num_layers and self.per_layer("layer_types", index) in ("linear_attention", "mamba", "conv")

    @override
    def attention(self, index: int) -> Iterable[WeightModule]:
        if self.is_latent:
            output = Heads(self.size("num_attention_heads"), self.size("v_head_dim"))
            yield from latent_attention(self)
        else:
            heads = self.layer_heads(index)
            output = heads.output
            yield self.qkv_projection(heads)
            yield linear(f"{ATTENTION}.o_proj", self.hidden, output, bias=self.o_bias)
            if self.qk_norm:
                yield from (self._qk_norm("q_norm", heads.q), self._qk_norm("k_norm", heads.k))
            yield self.cache_scales
        if self.output_gate in ("each element", "each head"):
            rows = output if self.output_gate == "each element" else Heads(output.count)
            yield linear(f"{ATTENTION}.g_proj", rows, self.hidden)
        yield from self.extras(f"{ATTENTION}.", self.attention_extras)

    def qkv_projection(self, heads: LayerHeads) -> WeightModule:
        if heads.q.count % heads.k.count:
            raise self._refuse("num_key_value_heads", f"a divisor of its {heads.q.count} query heads")
        q = Heads(heads.q.count, 2 * heads.q.width) if self.output_gate == "in q" else heads.q
        stored = () if "qkv_proj" in self.stored_fused else SEPARATE_QKV
        rows = Fused(q=q, k=heads.k, v=heads.v)
        return linear(f"{ATTENTION}.qkv_proj", rows, self.hidden, stored=stored, bias=self.qkv_bias)

    @override
    def gated_ffn(self, name: str, width: Dim) -> Iterable[WeightModule]:
        if self.is_gated:
            stored = [] if "gate_up_proj" in self.stored_fused else [f"{name}.gate_proj", f"{name}.up_proj"]
            rows = Fused(gate=width, up=width)
            yield linear(f"{name}.gate_up_proj", rows, self.hidden, stored=stored, bias=self.ffn_bias)
        else:
            yield linear(f"{name}.up_proj", width, self.hidden, bias=self.ffn_bias)
        yield linear(f"{name}.down_proj", self.hidden, width, bias=self.ffn_bias)

    @override
    def outputs(self) -> Iterable[WeightModule]:
        if self.has_final_norm:
            yield self.final_norm()
        yield self.head()
        if self.head_bias:
            stored = [type(name)(name.removesuffix("weight") + "bias") for name in self.stored_head]
            yield parameter("lm_head.bias", self.vocab, stored=stored)
        yield from self.extras("", self.output_extras)

    @override
    def final_norm(self) -> WeightModule:
        return norm("model.norm", self.hidden, bias=self.norm_bias)

    @override
    def draft_patterns(self) -> Iterable[str]:
        return (*super().draft_patterns(), MTP_MODULE)

    def _qk_norm(self, name: str, heads: Heads) -> WeightModule:
        name = f"{ATTENTION}.{name}"
        if self.qk_norm_kind == "shared":
            return norm(name, heads.width, bias=self.qk_norm_bias)
        if self.qk_norm_kind == "each head":
            each = Heads(heads.count, replicate=heads.replicate, name=heads.name)
            return parameter(f"{name}.weight", each, heads.width)
        return spanning_norm(name, heads, is_sharded=self.qk_norm_kind == "all heads, sharded")

    def _axis(self, axis: int | str | None) -> Axis | int:
        if isinstance(axis, str):
            return getattr(self, axis) if hasattr(type(self), axis) else self.size(axis)
        return Dim() if axis is None else axis


class MoeRow(DecoderRow, MoeDecoder):
    """A `DecoderRow` with experts. `stored_names` renames its router, `mlp.gate`, and its `mlp.shared_experts`."""

    router_bias: bool = False
    #: The config's key for the width of a latent space that the routed experts work in, if it may have one.
    latent_width_key: ClassVar[str] = ""
    #: Further tensors under the `mlp` of a layer that has experts.
    mixture_extras: ClassVar[Extras] = {}

    @property
    def num_experts(self) -> int:
        return self.experts.extent

    @property
    def shared_width(self) -> int:
        """Of `mlp.shared_experts`, or 0 if there are none."""
        return (self.count("n_shared_experts") or self.count("num_shared_experts")) * self.expert_ffn.extent

    @override
    def is_sparse(self, index: int) -> bool:
        for key in ("mlp_layer_types", "moe_layer_freq"):
            if isinstance(self.config.get(key), list | tuple):
                return self.per_layer(key, index) not in ("dense", 0)
        return bool(self.config.num_experts) and index >= self.count("num_dense_layers") and super().is_sparse(index)

    @override
    def router(self) -> Iterable[WeightModule]:
        yield from super().router()
        if self.router_bias:
            yield parameter(f"{MLP}.gate.bias", self.num_experts)
        yield from self.extras(f"{MLP}.", self.mixture_extras)

    @property
    def expert_hidden(self) -> Dim:
        """What the experts read and write, which a latent mixture narrows."""
        width = self.count(self.latent_width_key)
        return Dim(width) if width else self.hidden

    @override
    def routed_experts(self) -> Iterable[WeightModule]:
        width, hidden = self.expert_ffn, self.expert_hidden
        if hidden is not self.hidden:
            yield linear(f"{MLP}.latent_down_proj", hidden, self.hidden, bias=self.ffn_bias)
            yield linear(f"{MLP}.latent_up_proj", self.hidden, hidden, bias=self.ffn_bias)
        if self.is_gated:
            yield self._stack("gate_up_proj", Fused(gate=width, up=width), hidden)
        else:
            yield self._stack("up_proj", width, hidden)
        yield self._stack("down_proj", hidden, width)

    @override
    def shared_experts(self) -> Iterable[WeightModule]:
        return self.gated_ffn(f"{MLP}.shared_experts", shared_ffn(self.shared_width)) if self.shared_width else ()

    @override
    def _stored_forms(self, name: str) -> list[list[CkptWeightInfo]]:
        forms = super()._stored_forms(name)
        if name == "gate_up_proj":
            forms.append([*self._stacked("gate_proj")[0], *self._stacked("up_proj")[0]])
        return forms
