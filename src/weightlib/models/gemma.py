"""Gemma 1, 2 and 3. Their norms are returned as stored: the model adds 1 to them."""

from weightlib.models.decoder import Decoder

_SANDWICH = (*Decoder.layer_norms, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_DEFAULTS = {"head_dim": 256, "tie_word_embeddings": True}
_SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}


class Gemma(Decoder):
    model_types = ("gemma",)
    defaults = _DEFAULTS


class Gemma2(Decoder):
    model_types = ("gemma2",)
    defaults = _DEFAULTS
    nested_defaults = _SIZES | {"vocab_size": 256000}
    layer_norms = _SANDWICH


class Gemma3(Decoder):
    model_types = ("gemma3", "gemma3_text")
    defaults = _DEFAULTS
    nested_defaults = _SIZES | {"vocab_size": 262208}
    layer_norms = _SANDWICH
    qk_norm = True
