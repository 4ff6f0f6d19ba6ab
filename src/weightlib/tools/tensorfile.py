"""Lays out safetensors files, so that they can be written as a stream.

The safetensors package writes a file only from tensors that are all in memory, and a rank's file may not fit.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from weightlib.checkpoint.containers.safetensors_file import DTYPES
from weightlib.errors import ConfigError

INDEX = "model.safetensors.index.json"
DEFAULT_SHARD_BYTES = 5 * 10**9
_CODES = {dtype: code for code, dtype in DTYPES.items()}
#: Data begins at a multiple of this, which suits every dtype and unbuffered reads.
_ALIGNMENT = 4096


class Spec(NamedTuple):
    """A tensor's entry in a header."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def in_file_order(specs: Iterable[Spec]) -> list[Spec]:
    """Wider dtypes first: the format allows no gaps, and this keeps every tensor aligned."""
    return sorted(specs, key=lambda spec: -spec.dtype.itemsize)


def header(specs: Sequence[Spec], metadata: Mapping[str, str] = {}) -> bytes:
    """All that precedes the data of these tensors, which must follow in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for spec in specs:
        if spec.dtype not in _CODES:
            raise ConfigError(f"{spec.name} is {spec.dtype}, which safetensors cannot hold: convert or drop it")
        shape = spec.shape
        if _CODES[spec.dtype] == "F4":
            shape = (*shape[:-1], 2 * shape[-1])
        span = [offset, offset := offset + spec.nbytes]
        entries[spec.name] = {"dtype": _CODES[spec.dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def standard_files(
    specs: Sequence[Spec], shards: int | None = None, shard_size: int | str | None = None
) -> dict[str, list[Spec]]:
    """The tensors of each file, under the names that transformers looks for."""
    if shards is not None and shard_size is not None:
        raise ConfigError("shards and shard_size exclude each other: give one")
    if shards is None:
        groups = _by_size(specs, DEFAULT_SHARD_BYTES if shard_size is None else parse_size(shard_size))
    else:
        groups = _by_count(specs, shards)
    if len(groups) == 1:
        return {"model.safetensors": in_file_order(groups[0])}
    names = (f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups)))
    return dict(zip(names, map(in_file_order, groups), strict=True))


def index_of(files: Mapping[str, Sequence[Spec]]) -> dict[str, bytes]:
    """The index by its file name, or nothing if there is only one file."""
    if len(files) == 1:
        return {}
    total = sum(spec.nbytes for specs in files.values() for spec in specs)
    weight_map = {spec.name: file for file, specs in files.items() for spec in specs}
    return {INDEX: to_json({"metadata": {"total_size": total}, "weight_map": weight_map})}


def to_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "5GB" or "1.5 GiB"."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match:
        power = "kmgt".index(match[2]) + 1 if match[2] else 0
        if nbytes := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return nbytes
    raise ConfigError(f"{size!r} is not a size: give a positive number of bytes, or such as 500MB or 80GiB")


def _by_size(specs: Sequence[Spec], limit: int) -> list[list[Spec]]:
    groups: list[list[Spec]] = [[]]
    used = 0
    for spec in specs:
        if groups[-1] and used + spec.nbytes > limit:
            groups.append([])
            used = 0
        groups[-1].append(spec)
        used += spec.nbytes
    return groups


def _by_count(specs: Sequence[Spec], count: int) -> list[list[Spec]]:
    if not 1 <= count <= len(specs):
        raise ConfigError(f"shards={count}: {len(specs)} tensors make from 1 to {len(specs)} shards")
    ends = list(accumulate(spec.nbytes for spec in specs))
    groups: list[list[Spec]] = [[]]
    for n, spec in enumerate(specs):
        is_full = (ends[n] - spec.nbytes / 2) * count > ends[-1] * len(groups)
        still_to_open = count - len(groups)
        if groups[-1] and still_to_open and (is_full or len(specs) - n == still_to_open):
            groups.append([])
        groups[-1].append(spec)
    return groups
