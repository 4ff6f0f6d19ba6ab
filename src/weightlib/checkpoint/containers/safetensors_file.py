"""Parses and validates a safetensors header."""

import json
import math
import reprlib
from operator import itemgetter
from typing import Any, NoReturn

import torch

from weightlib.checkpoint import limits
from weightlib.checkpoint.jsonfile import check_json_size, repeated_key
from weightlib.collector import collector_paused
from weightlib.errors import CheckpointError
from weightlib.lazy.storage import Handle, Storage, StoredTensor, read_bytes

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
_FIELDS = ("dtype", "shape", "data_offsets")
_REMEDY = "Download the file again, or save it again with safetensors"

_Layout = tuple[torch.dtype, tuple[int, ...], int]


def read_header(file: Storage, handle: Handle, start: bytes) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors and the metadata of `file`, whose first bytes are `start`."""
    if file.size < 8:
        raise CheckpointError(f"{file.name} is truncated: it has only {file.size} bytes. Download it again")
    length = int.from_bytes(start[:8], "little")
    if length > limits.MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{file.name} is not a safetensors or PyTorch file: its header would be {length:,} bytes long, "
            f"over the limit of {limits.MAX_HEADER_BYTES:,}. {_REMEDY}"
        )
    data_start = 8 + length
    if data_start > file.size:
        _raise_truncated(file, data_start)
    header = start[8:data_start] + read_bytes(handle, len(start), max(data_start - len(start), 0))
    try:
        with collector_paused():
            entries, metadata = _entries(header)
            return _tensors(entries, file, data_start), metadata
    except RecursionError:
        raise CheckpointError(f"{file.name} has a header that is nested too deep. {_REMEDY}") from None
    except ValueError as cause:
        raise CheckpointError(f"{file.name} has an invalid header: {cause}. {_REMEDY}") from None


def _entries(header: bytes) -> tuple[dict[str, Any], dict[str, str]]:
    check_json_size(header)
    text = header.decode()
    entries = json.loads(text)
    if not isinstance(entries, dict):
        raise ValueError("it is not a JSON object")
    keys = len(entries)
    metadata = entries.pop("__metadata__", None)
    if metadata is not None:
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("__metadata__ must map strings to strings")
        keys += len(metadata)
    if len(entries) > limits.MAX_TENSORS:
        raise ValueError(f"it lists {len(entries):,} tensors, over the limit of {limits.MAX_TENSORS:,}")
    # Each key has a colon. Unless there are more colons, no key is repeated, and the slow parse is spared.
    if header.count(b":") != keys + len(_FIELDS) * len(entries):
        json.loads(text, object_pairs_hook=_refuse_repeats)
    if "-0" in text:
        json.loads(text, parse_int=_refuse_negative_zero)
    if b"\\" in header:
        json.dumps([list(entries), metadata], ensure_ascii=False).encode()  # Fails on a lone surrogate.
    return entries, metadata or {}


def _refuse_negative_zero(digits: str) -> None:
    if digits == "-0":
        raise ValueError("it has a negative zero for a size or an offset")


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) != len(pairs):
        raise ValueError(f"the key {repeated_key(pairs)!r} is given twice")


def _tensors(entries: dict[str, Any], file: Storage, data_start: int) -> dict[str, StoredTensor]:
    """This loop runs 90,000 times for one model, so what depends on dtype and shape alone is cached."""
    layouts: dict[tuple[Any, ...], _Layout] = {}
    tensors = {}
    fields, new = itemgetter(*_FIELDS), tuple.__new__
    position, in_order = 0, True
    for name, entry in entries.items():
        try:
            code, sizes, (begin, end) = fields(entry)
            if len(entry) != 3 or type(sizes) is not list or type(begin) is not int or type(end) is not int:
                raise TypeError
            for size in sizes:
                if type(size) is not int:
                    raise TypeError
            key = (code, *sizes)
            layout = layouts.get(key)
        except (TypeError, KeyError, ValueError):
            raise ValueError(
                f"{name!r} needs exactly a dtype, a shape of integers and two data_offsets, "
                f"but has {reprlib.repr(entry)}"
            ) from None
        if layout is None:
            layout = layouts[key] = _layout(name, code, sizes)
        dtype, shape, nbytes = layout
        if end - begin != nbytes or begin < 0:
            raise ValueError(f"{name!r} is {code} {sizes}, or {nbytes:,} bytes, but has bytes {begin} to {end}")
        if begin != position:
            in_order = False
        position = end
        tensors[name] = new(StoredTensor, (name, dtype, shape, file, data_start + begin, None))
    expected_size = data_start + (position if in_order else _check_tiling(entries))
    if expected_size > file.size:
        _raise_truncated(file, expected_size)
    if expected_size < file.size:
        raise ValueError(f"it does not account for the file's last {file.size - expected_size:,} bytes")
    return tensors


def _layout(name: str, code: object, sizes: list[int]) -> _Layout:
    if code in ("F6_E2M3", "F6_E3M2"):
        raise ValueError(f"{name!r} is {code}, which torch cannot hold")
    dtype = DTYPES.get(code) if isinstance(code, str) else None
    if dtype is None:
        raise ValueError(f"{name!r} has the unknown dtype {reprlib.repr(code)}")
    if not is_possible_shape(sizes):
        raise ValueError(f"{name!r} has the impossible shape {reprlib.repr(sizes)}")
    if code == "F4":
        # The header counts values, and torch counts the bytes that hold two.
        if not sizes or sizes[-1] % 2:
            raise ValueError(f"{name!r} is F4 {sizes}, but torch needs an even last axis")
        sizes = [*sizes[:-1], sizes[-1] // 2]
    return dtype, tuple(sizes), math.prod(sizes) * dtype.itemsize


def is_possible_shape(sizes: list[int] | tuple[int, ...]) -> bool:
    """Whether torch can make such a tensor. The other axes of an empty one must not overflow either."""
    return (
        len(sizes) <= limits.MAX_AXES and min(sizes, default=0) >= 0 and math.prod(size or 1 for size in sizes) < 2**59
    )


def _check_tiling(entries: dict[str, Any]) -> int:
    """Check that the ranges have no hole or overlap, and return where they end."""
    position, previous = 0, ""
    for (begin, end), name in sorted((entry["data_offsets"], name) for name, entry in entries.items()):
        if begin < position:
            raise ValueError(f"the data of {name!r} overlaps that of {previous!r}")
        if begin > position:
            raise ValueError(f"it leaves a hole of {begin - position:,} bytes before {name!r}")
        position, previous = end, name
    return position


def _raise_truncated(file: Storage, needed: int) -> NoReturn:
    raise CheckpointError(
        f"{file.name} is truncated: it has {file.size:,} bytes, and its header calls for {needed:,}. Download it again"
    )
