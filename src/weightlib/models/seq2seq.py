"""Encoder-decoder models, and the decoders that took BART's names. The decoder is the text model."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

from weightlib import ModelConfig, WeightModule
from weightlib.models.blocks import ATTENTION, parameter
from weightlib.models.rows import TIED, Extras, flag_of
from weightlib.models.task_rows import CROSS_ATTENTION, Seq2Seq, TaskRow, optional_modules
from weightlib.splits import Dim, Heads

_FAIRSEQ_NAMES = {
    "embed_norm": "layernorm_embedding",
    "o_proj": "out_proj",
    "attn_norm": "self_attn_layer_norm",
    "cross_attn": "encoder_attn",
    "cross_attn_norm": "encoder_attn_layer_norm",
    "mlp.up_proj": "fc1",
    "mlp.down_proj": "fc2",
    "mlp_norm": "final_layer_norm",
    "norm": "layer_norm",
}
_POSITIONS = {"model.embed_positions.weight": [None, "hidden"]}  # Some have rows before position 0.


class Xglm(TaskRow):
    model_types = ("xglm", "biogpt")
    roots = ("model.", "biogpt.", "")
    stored_head = ("lm_head.weight", "output_projection.weight")
    stored_names = _FAIRSEQ_NAMES
    input_extras = optional_modules("model.embed_positions")  # XGLM's are computed.


class Opt(TaskRow):
    model_types = ("opt",)
    defaults = TIED | dict.fromkeys(("enable_bias", "do_layer_norm_before", "layer_norm_elementwise_affine"), True)
    roots = ("model.decoder.", "decoder.", "language_model.model.decoder.")
    stored_names = _FAIRSEQ_NAMES | {"model": "model.decoder", "norm": "final_layer_norm"}
    input_extras = {**_POSITIONS, **optional_modules("model.project_in")}
    output_extras = optional_modules("model.project_out")
    qkv_bias = o_bias = ffn_bias = flag_of("enable_bias")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        is_applied = self.flag("do_layer_norm_before") and not self.flag("_remove_final_layer_norm")
        self.has_final_norm = is_applied and self.flag("layer_norm_elementwise_affine")

    def norm_names(self, index: int) -> Sequence[str]:
        return self.layer_norms if self.flag("layer_norm_elementwise_affine") else ()


class Bart(Seq2Seq):
    model_types: ClassVar[tuple[str, ...]] = ("bart", "blenderbot-small", "mvp", "plbart")
    roots, layer_prefix = ("model.", "model.language_model.", ""), "decoder.layers."
    input_extras: ClassVar[Extras] = {**_POSITIONS, "model.version?": [None]}
    output_extras = {"final_logits_bias?": [1, "vocab"]}
    has_embed_norm, has_final_norm = True, False

    def __init__(self, config: ModelConfig, side: str = "decoder") -> None:
        super().__init__(config, side)
        self.stored_names = _FAIRSEQ_NAMES | {"model": f"model.{side}"}

    @property
    def num_layers(self) -> int:
        return self.size(f"{self.side}_layers")

    @property
    def ffn_width(self) -> int:
        return self.size(f"{self.side}_ffn_dim")

    @cached_property
    def heads(self) -> Heads:
        count = self.size(f"{self.side}_attention_heads")
        return Heads(count, self.hidden.extent // count)


class MBart(Bart):
    model_types = ("mbart",)
    has_final_norm = True


class Marian(Bart):
    model_types: ClassVar[tuple[str, ...]] = ("marian",)
    input_extras = optional_modules("model.embed_positions")  # They are computed, and some writers store them.
    has_embed_norm = False


class Pegasus(Marian):
    model_types = ("blenderbot", "m2m_100", "pegasus")
    has_final_norm = True


class Whisper(Bart):
    model_types = ("whisper",)
    stored_head = ("proj_out.weight",)
    has_embed_norm, has_final_norm, k_bias = False, True, False

    def own_inputs(self) -> Iterable[WeightModule]:
        for name in ("model.conv1", "model.conv2"):
            yield from self.extras(name, {".weight": ["hidden_size", None, None], ".bias": ["hidden_size"]})
        yield from super().own_inputs()


class T5(Seq2Seq):
    model_types = ("t5", "mt5", "umt5")
    roots, layer_prefix = ("",), "decoder.block."
    qkv_bias = o_bias = ffn_bias = norm_bias = False

    def __init__(self, config: ModelConfig, side: str = "decoder") -> None:
        super().__init__(config, side)
        ffn = f"layer.{2 if side == 'decoder' else 1}"
        self.is_gated = str(self.config.get("feed_forward_proj")).startswith("gated")
        self.stored_names = {f"{part}_proj": part for part in "qkvo"} | {
            "model": side,
            "model.embed_tokens": "shared",
            "norm": "final_layer_norm",
            "layers": "block",
            "self_attn": "layer.0.SelfAttention",
            "attn_norm": "layer.0.layer_norm",
            "cross_attn": "layer.1.EncDecAttention",
            "cross_attn_norm": "layer.1.layer_norm",
            "mlp": f"{ffn}.DenseReluDense",
            "mlp_norm": f"{ffn}.layer_norm",
            "gate_proj": "wi_0",
            "up_proj": "wi_1" if self.is_gated else "wi",
            "down_proj": "wo",
        }

    @property
    def num_layers(self) -> int:
        return (self.side == "decoder" and self.count("num_decoder_layers")) or super().num_layers

    def attention(self, index: int) -> Iterable[WeightModule]:
        yield from super().attention(index)
        # The first layer's serves them all, except in UMT5. The first releases store an unused one as well.
        name, axes = "relative_attention_bias.weight", (Dim(), self.each_head)
        if index == 0 or self.config.text_model_type == "umt5":
            yield parameter(f"{ATTENTION}.{name}", *axes)
        yield parameter(f"{CROSS_ATTENTION}.{name}", *axes, optional=True)


class T5Encoder(T5):
    """The encoder alone, as embedders and image generators use it."""

    layer_prefix = "encoder.block."

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, "encoder")

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        names = config.architectures or ()
        return T5.support(config) and any(name.endswith("EncoderModel") for name in names)
