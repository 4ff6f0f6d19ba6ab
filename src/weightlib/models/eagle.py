"""EAGLE drafts: a few Llama layers behind a projection of the target model's hidden states."""

from collections.abc import Iterable
from typing import ClassVar

from weightlib import Checkpoint, ModelConfig, WeightModule
from weightlib.models.blocks import ATTENTION, LAYER, linear, norm, parameter
from weightlib.models.rows import DecoderRow
from weightlib.splits import Dim, Vocab

_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "eagle", "eagle3")


class Eagle(DecoderRow):
    """A draft that has no embedding or head of its own uses the target's."""

    model_types: ClassVar[tuple[str, ...]] = ("eagle",)
    stored_names = {"model.fc": "model.fc|fc"}

    def __init__(self, config: ModelConfig) -> None:
        # The speculators library and vLLM each nest the layers' config.
        nested = (config.raw.get(key) for key in ("transformer_layer_config", "model"))
        if inner := next((found for found in nested if isinstance(found, dict)), None):
            config = ModelConfig.from_dict({**inner, **config.raw, "model_type": inner.get("model_type")})
        super().__init__(config)
        self.qk_norm = self.config.model_type == "qwen3"

    @classmethod
    def recognizes(cls, checkpoint: Checkpoint) -> bool:
        """Most have the config of a Llama or a Qwen, and only their tensors tell them apart."""
        config = checkpoint.config
        if config is None or not ("fc.weight" in checkpoint or "model.fc.weight" in checkpoint):
            return False
        is_draft = config.get("speculators_model_type") in ("eagle", "eagle3") or config.model_type in _LIKE_LLAMA
        is_third = any(name.endswith(".hidden_norm.weight") and "layer" in name for name in checkpoint)
        lacks_norm = not any(name.endswith("layers.0.input_layernorm.weight") for name in checkpoint)
        return is_draft and (is_third if issubclass(cls, Eagle3) else lacks_norm and not is_third)

    @property
    def qkv_bias(self) -> bool:
        return bool(self.stored_shape(".q_proj.bias"))

    def inputs(self) -> Iterable[WeightModule]:
        yield parameter("model.embed_tokens.weight", self.vocab, self.hidden, optional=True)
        yield linear("model.fc", self.hidden, Dim(), bias=bool(self.stored_shape("fc.bias")), quantizable=False)

    def norms(self, index: int) -> Iterable[WeightModule]:
        return list(super().norms(index))[index == 0 :]

    def outputs(self) -> Iterable[WeightModule]:
        yield parameter("model.norm.weight", self.hidden, optional=True)
        yield parameter("lm_head.weight", self.vocab, self.hidden, optional=True)


class Eagle3(Eagle):
    """The first layer reads an embedding and a hidden state side by side, and the head has fewer tokens."""

    model_types = ("eagle3",)

    def locate(self, checkpoint: Checkpoint) -> None:
        if any("midlayer." in name for name in checkpoint) and self.num_layers == 1:
            self.layer_prefix, self.stored_names = "", self.stored_names | {"layers.{i}": "midlayer"}
        super().locate(checkpoint)

    def inputs(self) -> Iterable[WeightModule]:
        yield from super().inputs()
        for name in ("input_norm", *(f"fc_norm.{n}" for n in range(len(self.stored_shapes("fc_norm."))))):
            yield parameter(f"model.{name}.weight", Dim(), optional=True)

    def layer(self, index: int) -> Iterable[WeightModule]:
        columns = Dim(2 * self.hidden.extent) if index == 0 else self.hidden
        stored = [f"{ATTENTION}.{part}_proj" for part in "qkv"]
        yield linear(f"{ATTENTION}.qkv_proj", self.qkv, columns, stored=stored, bias=self.qkv_bias)
        yield from list(self.attention(index))[1:]
        yield from (norm(f"{LAYER}.{name}", self.hidden) for name in (*self.layer_norms, "hidden_norm"))
        yield from self.feed_forward(index)

    def outputs(self) -> Iterable[WeightModule]:
        tokens = self.count("draft_vocab_size") or self.vocab.extent
        yield self.final_norm()
        yield parameter("lm_head.weight", Vocab(tokens), self.hidden, optional=tokens == self.vocab.extent)
        yield parameter("d2t", tokens, optional=True, keep_dtype=True)
        yield parameter("t2d", self.vocab.extent, optional=True, keep_dtype=True)
