"""Rows for models that may carry any task's head: encoders, and encoder-decoder models."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from weightlib import AtomicWeight, Checkpoint, CkptWeightInfo, ModelConfig, WeightModule
from weightlib.models.blocks import ATTENTION, LAYER, linear, norm, parameter
from weightlib.models.rows import TIED, DecoderRow, Extras
from weightlib.splits import Dim, Fused
from weightlib.weights.family import ENCODER, LayerStack
from weightlib.weights.names import Verbatim
from weightlib.weights.stored_names import renamed

CROSS_ATTENTION = f"{LAYER}.cross_attn"
#: An embedding may be stored once for each side of a model, and once for both.
_EMBEDDINGS = ("decoder.embed_tokens.weight", "shared.weight", "encoder.embed_tokens.weight")
_PREDICTS_TOKENS = re.compile("LM|PreTraining|Generation")


def optional_modules(*modules: str, ndim: int = 2) -> Extras:
    """For a row's extras: modules that a checkpoint may have, and that are never sharded."""
    return {f"{m}.{kind}?": [None] * axes for m in modules for kind, axes in (("weight", ndim), ("bias", 1))}


class TaskRow(DecoderRow):
    """A model that may have any task's head. Its norms are named for their blocks, before or after which they act."""

    defaults = TIED
    layer_norms = ("attn_norm", "mlp_norm")
    qkv_bias = o_bias = ffn_bias = norm_bias = True
    is_gated = False
    #: The embeddings' sum is normalized.
    has_embed_norm: bool = False

    @property
    def predicts_tokens(self) -> bool:
        return any(map(_PREDICTS_TOKENS.search, self.config.architectures or ["LM"]))

    def embed_norm(self) -> Iterable[WeightModule]:
        return [norm("model.embed_norm", self.embedded, bias=self.norm_bias)] if self.has_embed_norm else []

    def inputs(self) -> Iterable[WeightModule]:
        return (*super().inputs(), *self.embed_norm())

    def head(self) -> WeightModule:
        if self.predicts_tokens and self._tied:
            return super().head()
        info = CkptWeightInfo(self.stored_head, optional=not self.predicts_tokens)
        return AtomicWeight("lm_head.weight", [info], split=self._embedding_axes, quantizable=False)

    @property
    def embedded(self) -> Dim:
        """The embeddings' width, which a few models project to the hidden size."""
        width = self.count("embedding_size") or self.count("word_embed_proj_dim")
        return self.hidden if width in (0, self.hidden.extent) else Dim(width)

    @property
    def _embedding_axes(self) -> tuple[Dim, Dim]:
        return self.vocab, self.embedded


class Seq2Seq(TaskRow):
    """An instance declares one side. The decoder's makes the encoder's, whose names go under `model.encoder`."""

    defaults = TIED | {"is_encoder_decoder": True}
    #: Whether the keys have a bias, if the queries and values do.
    k_bias = True

    def __init__(self, config: ModelConfig, side: str = "decoder") -> None:
        super().__init__(config)
        self.side = side
        self._copies: dict[str, str] = {}

    def locate(self, checkpoint: Checkpoint) -> None:
        super().locate(checkpoint)
        stored = {name: Verbatim(self._root + name) for name in _EMBEDDINGS if self._root + name in checkpoint.tensors}
        if stored:
            self.stored_embedding = stored.pop(next(iter(stored)))
            self._copies.update(stored)

    def stacks(self) -> Iterable[LayerStack]:
        yield from super().stacks()
        if self.side == "decoder" and self.flag("is_encoder_decoder"):
            encoder = self._encoder
            yield LayerStack(ENCODER, encoder.num_layers, encoder.layer, encoder.own_inputs, encoder.own_outputs)

    def groups(self, stack: LayerStack) -> Iterator[tuple[int | None, WeightModule]]:
        if stack.name == ENCODER and self.side == "decoder":
            return ((n, renamed(group, "model.", "model.encoder.")) for n, group in self._encoder.groups(stack))
        return super().groups(stack)

    def inputs(self) -> Iterable[WeightModule]:
        yield from super().inputs()
        for name, stored in self._copies.items():
            yield parameter(f"model.{name}", self.vocab, self.hidden, stored=stored)

    def own_inputs(self) -> Iterable[WeightModule]:
        return (*self.extras("", self.input_extras), *self.embed_norm())

    def own_outputs(self) -> Iterable[WeightModule]:
        return [self.final_norm()] if self.has_final_norm else []

    def attention(self, index: int) -> Iterable[WeightModule]:
        hidden, heads = self.hidden, self.heads
        yield from self._projections(ATTENTION, "qkv")
        if self.side == "decoder":
            yield norm(f"{CROSS_ATTENTION}_norm", hidden, bias=self.norm_bias)
            yield from self._projections(CROSS_ATTENTION, "q", "kv")
            yield linear(f"{CROSS_ATTENTION}.o_proj", hidden, heads, bias=self.o_bias)
        yield linear(f"{ATTENTION}.o_proj", hidden, heads, bias=self.o_bias)

    def _projections(self, module: str, *groups: str) -> Iterator[WeightModule]:
        for parts in groups:
            rows, bias = Fused(1, **dict.fromkeys(parts, self.heads)), self.qkv_bias and (self.k_bias or parts == "q")
            stored = [f"{module}.{part}_proj" for part in parts]
            yield linear(f"{module}.{parts}_proj", rows, self.hidden, stored=stored, bias=bias)
            if self.qkv_bias and not bias:
                for part in parts.replace("k", ""):
                    yield parameter(f"{module}.{part}_bias", self.heads, stored=f"{module}.{part}_proj.bias")

    @cached_property
    def _encoder(self) -> "Seq2Seq":
        return type(self)(self.config, "encoder")
