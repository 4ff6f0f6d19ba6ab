"""Adapters: from the `lora` option and PEFT's files to the blocks that they change, and the root of their kinds."""

from weightlib.lora.factors import BlockUpdate

__all__ = ["BlockUpdate"]
