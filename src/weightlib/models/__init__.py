"""Model families, grouped by maker, and the vocabulary for declaring another."""

from weightlib.models.blocks import ATTENTION, LAYER, MLP, linear, norm, parameter
from weightlib.models.decoder import Decoder
from weightlib.models.moe import MoeDecoder
from weightlib.weights.family import Family

__all__ = ["ATTENTION", "LAYER", "MLP", "Decoder", "Family", "MoeDecoder", "linear", "norm", "parameter"]
