"""Descriptions of tensors that have not been read yet. Nothing here touches data."""

from weightlib.lazy.flags import holds
from weightlib.lazy.steps import Operand, Result, Step, check, reshape
from weightlib.lazy.tensor import Lazy, Shape

# What a plugin needs to compute a stored tensor tile by tile, or to check its data.
__all__ = ["Lazy", "Operand", "Result", "Shape", "Step", "check", "holds", "reshape"]
