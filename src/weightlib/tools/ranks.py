"""Which process this is, among those that a launcher started. Importing this does not import torch."""

import os

from weightlib.errors import ConfigError


def process_rank(rank: int | None = None) -> int:
    """`rank`, or else torchrun's RANK, or else 0."""
    return _number("rank", rank, "RANK", 0)


def process_place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    rank, world_size = process_rank(rank), _number("world_size", world_size, "WORLD_SIZE", 1)
    if rank >= world_size:
        raise ConfigError(f"rank={rank} is outside world_size={world_size}: give both, with ranks from 0")
    return rank, world_size


def _number(name: str, given: int | None, variable: str, least: int) -> int:
    text = str(given) if given is not None else os.environ.get(variable, "").strip() or str(least)
    if not text.isdecimal() or int(text) < least:
        raise ConfigError(f"{name if given is not None else variable} is {text!r}: give a whole number from {least}")
    return int(text)
