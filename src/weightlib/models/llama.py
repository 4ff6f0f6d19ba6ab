"""Llama, and the models that store the same weights."""

from weightlib.models.decoder import Decoder


class Llama(Decoder):
    model_types = ("llama", "mistral")
