"""Llama, and the models that store the same weights."""

from weightlib.models.decoder import Decoder

_SIZES = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}


class Llama(Decoder):
    model_types = ("llama",)
    nested_defaults = _SIZES | {"intermediate_size": 11008}


class Mistral(Decoder):
    model_types = ("mistral", "ministral")
    defaults = {"num_key_value_heads": 8}
    nested_defaults = _SIZES | {"intermediate_size": 14336}


class Ministral3(Decoder):
    model_types = ("ministral3",)
    defaults = {"head_dim": 128, "num_key_value_heads": 8}
