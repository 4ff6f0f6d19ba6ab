"""Quantization formats, one to a file, and the vocabulary that they are written in."""

from weightlib.lazy.geometry import IN, OUT, Along
from weightlib.quant.codes import unpack
from weightlib.quant.grid import Grid
from weightlib.weights.contents import Component, QuantFormat
from weightlib.weights.quant import QuantWeight, Settings
from weightlib.weights.quantizer import Quantizer
from weightlib.weights.stored import StoredModule

__all__ = [
    "IN",
    "OUT",
    "Along",
    "Component",
    "Grid",
    "QuantFormat",
    "QuantWeight",
    "Quantizer",
    "Settings",
    "StoredModule",
    "unpack",
]
