"""Adapters as PEFT saves them."""

from typing import Any

from weightlib.errors import AdapterError


def open_adapters(lora: object) -> list[Any]:
    if lora is not None:
        raise AdapterError("adapters cannot be merged yet")
    return []
