"""Quantization formats, one to a file, and the vocabulary that they are written in."""

from weightlib.planning.geometry import IN, OUT, Along
from weightlib.planning.lazy import Shape
from weightlib.quant.codes import unpack
from weightlib.quant.grid import Grid
from weightlib.weights.contents import Component, QuantFormat
from weightlib.weights.quant import QuantConfig, QuantWeight, Settings
from weightlib.weights.stored import StoredModule

__all__ = [
    "IN",
    "OUT",
    "Along",
    "Component",
    "Grid",
    "QuantConfig",
    "QuantFormat",
    "QuantWeight",
    "Settings",
    "Shape",
    "StoredModule",
    "unpack",
]
