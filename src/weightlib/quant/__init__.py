"""Quantization formats, one to a file, and the vocabulary that they are written in."""

from weightlib.checkpoint.patterns import Patterns
from weightlib.lazy.geometry import IN, OUT, Along
from weightlib.quant.codes import unpack
from weightlib.quant.grid import Grid
from weightlib.weights.contents import FLOATS, Component, QuantFormat
from weightlib.weights.quant import QuantWeight, Settings
from weightlib.weights.quantizer import Quantizer
from weightlib.weights.stored import StoredModule

__all__ = [
    "FLOATS",
    "IN",
    "OUT",
    "Along",
    "Component",
    "Grid",
    "Patterns",
    "QuantFormat",
    "QuantWeight",
    "Quantizer",
    "Settings",
    "StoredModule",
    "unpack",
]
