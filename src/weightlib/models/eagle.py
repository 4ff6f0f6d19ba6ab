"""EAGLE drafts: a few decoder layers behind a projection of the target model's hidden states."""

from collections.abc import Iterable
from typing import ClassVar

from weightlib import Checkpoint, ModelConfig, WeightModule
from weightlib.models.blocks import ATTENTION, LAYER, SEPARATE_QKV, linear, norm, parameter
from weightlib.models.decoder import Decoder
from weightlib.models.latent import latent_attention
from weightlib.models.rows import DecoderRow
from weightlib.splits import Dim, Vocab
from weightlib.weights.family import find_family

_PROJECTIONS = ("model.fc", "fc", "eagle_linear")


def _unnested(config: ModelConfig) -> ModelConfig:
    """The speculators library and vLLM each nest the layers' config."""
    nested = (config.raw.get(key) for key in ("transformer_layer_config", "model"))
    if inner := next((found for found in nested if isinstance(found, dict)), None):
        return ModelConfig.from_dict({**config.raw, "architectures": None, **inner})
    return config.model_copy(update={"architectures": None})


class Eagle(DecoderRow):
    """Its layers are those of the family that its config names. What it lacks of the rest, it takes from the target."""

    model_types: ClassVar[tuple[str, ...]] = ("eagle",)

    def __init__(self, config: ModelConfig) -> None:
        config = _unnested(config)
        kind = find_family(config)
        if not kind or not issubclass(kind, Decoder) or issubclass(kind, Eagle):
            kind = Decoder
        self.layers_family = kind(config)
        super().__init__(self.layers_family.config)
        self.stored_names = {**self.layers_family.stored_names, "model.fc": "|".join(_PROJECTIONS)}
        self.stored_head = self.layers_family.stored_head

    @classmethod
    def recognizes(cls, checkpoint: Checkpoint) -> bool:
        """Most have the config of an ordinary model, and only their tensors tell them apart."""
        fc = next((checkpoint[name] for module in _PROJECTIONS if (name := f"{module}.weight") in checkpoint), None)
        if fc is None or checkpoint.config is None:
            return False
        if any(name.endswith(".hidden_norm.weight") and "layer" in name for name in checkpoint):
            return cls is Eagle3
        hidden = _unnested(checkpoint.config).hidden_size or 0
        return cls is Eagle and tuple(fc.shape) == (hidden, 2 * hidden)

    def locate(self, checkpoint: Checkpoint) -> None:
        super().locate(checkpoint)
        self.layers_family.locate(checkpoint)

    def inputs(self) -> Iterable[WeightModule]:
        yield parameter("model.embed_tokens.weight", self.vocab, self.hidden, optional=True)
        yield linear("model.fc", self.hidden, Dim(), bias=bool(self.stored_shape("fc.bias")), quantizable=False)
        fc_norms = (f"fc_norm.{n}" for n in range(len(self.stored_shapes("fc_norm."))))
        for name in ("enorm", "hnorm", "input_norm", *fc_norms):
            yield parameter(f"model.{name}.weight", Dim(), optional=True)

    def layer(self, index: int) -> Iterable[WeightModule]:
        first = f"{LAYER}.input_layernorm"
        for weight in self.layers_family.layer(index):
            is_optional = index == 0 and weight.name == first
            yield parameter(f"{first}.weight", self.hidden, optional=True) if is_optional else weight

    def outputs(self) -> Iterable[WeightModule]:
        yield parameter("model.norm.weight", self.hidden, optional=True)
        yield parameter("lm_head.weight", self.vocab, self.hidden, stored=self.stored_head, optional=True)


class Eagle3(Eagle):
    """The first layer reads an embedding and a hidden state side by side, and the head has fewer tokens."""

    model_types = ("eagle3",)

    def locate(self, checkpoint: Checkpoint) -> None:
        if any("midlayer." in name for name in checkpoint) and self.num_layers == 1:
            self.layer_prefix, self.stored_names = "", {**self.stored_names, "layers.{i}": "midlayer"}
        super().locate(checkpoint)
        self.qk_norm = bool(self.stored_shape(".q_norm.weight"))

    @property
    def qkv_bias(self) -> bool:
        return bool(self.stored_shape(".q_proj.bias"))

    def layer(self, index: int) -> Iterable[WeightModule]:
        columns = Dim(2 * self.hidden.extent) if index == 0 else self.hidden
        if self.count("kv_lora_rank"):
            yield from latent_attention(self, source=columns)
        else:
            yield linear(f"{ATTENTION}.qkv_proj", self.qkv, columns, stored=SEPARATE_QKV, bias=self.qkv_bias)
            _qkv_proj, *others = self.attention(index)
            yield from others
        yield from (norm(f"{LAYER}.{name}", self.hidden) for name in (*self.layer_norms, "hidden_norm"))
        yield from self.feed_forward(index)

    def outputs(self) -> Iterable[WeightModule]:
        tokens = self.count("draft_vocab_size") or self.vocab.extent
        yield self.final_norm()
        yield parameter("lm_head.weight", Vocab(tokens), self.hidden, optional=tokens == self.vocab.extent)
        yield parameter("d2t", tokens, optional=True, keep_dtype=True)
        yield parameter("t2d", self.vocab.extent, optional=True, keep_dtype=True)
        yield parameter("mask_hidden", optional=True)
