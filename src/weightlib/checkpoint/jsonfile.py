"""Reads JSON in the forms that people and Windows save it, within limits."""

import json
import os
from collections import Counter
from itertools import chain, compress, islice
from typing import Any

from weightlib.checkpoint import limits
from weightlib.checkpoint.damage import describe_impostor, within_memory
from weightlib.collector import collector_paused
from weightlib.errors import CheckpointError, WeightlibError

_CHUNK = 1 << 20


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without byte-order marks. Raises `UnicodeDecodeError`."""
    return data.decode(json.detect_encoding(data)).lstrip("\ufeff")


def parse_json(data: bytes, name: str, error: type[WeightlibError] = CheckpointError) -> dict[str, Any]:
    """Parse a JSON object. Any fault is raised as `error`, naming the file `name`."""
    try:
        check_json_size(data)
        with within_memory(name, error), collector_paused():
            # A DOS end-of-file mark or NUL padding may follow the text.
            value = json.loads(decode_text(data).rstrip("\x1a\0"), object_pairs_hook=_without_conflicts)
            _check_depth(value)
    except WeightlibError:
        raise
    except RecursionError:
        raise error(f"{name} is nested more than {limits.MAX_JSON_DEPTH} deep. Replace the file") from None
    except UnicodeDecodeError as cause:
        raise error(f"{name} is not Unicode text (at byte {cause.start}). Save it as UTF-8") from None
    except ValueError as cause:
        fault = describe_impostor(data) or f"is not valid JSON: {cause}. Correct it, or download it again"
        raise error(f"{name} {fault}") from None
    if not isinstance(value, dict):
        raise error(f"{name} must hold a JSON object, not {type(value).__name__}. Replace the file")
    return value


def read_json_file(path: str | os.PathLike[str], error: type[WeightlibError] = CheckpointError) -> dict[str, Any]:
    """`parse_json` for a local file."""
    try:
        with open(os.path.expanduser(path), "rb") as file, within_memory(os.fspath(path), error):
            # One read up to the limit would allocate all of it, however short the file.
            data = b"".join(islice(iter(lambda: file.read(_CHUNK), b""), limits.MAX_HEADER_BYTES // _CHUNK + 1))
    except WeightlibError:
        raise
    except (OSError, ValueError) as cause:
        reason = getattr(cause, "strerror", cause)
        raise error(f"cannot read {os.fspath(path)}: {reason}. Check the path") from None
    return parse_json(data, os.fspath(path), error)


def check_json_size(data: bytes) -> None:
    """Raise `ValueError` if parsing `data` could take gigabytes. Two bytes of text can cost a hundred."""
    if len(data) > limits.MAX_HEADER_BYTES:
        raise ValueError(f"it is over the limit of {limits.MAX_HEADER_BYTES:,} bytes")
    if len(data) > limits.MAX_JSON_CONTAINERS:
        if data.count(b"[") + data.count(b"{") > limits.MAX_JSON_CONTAINERS:
            raise ValueError(f"it is over the limit of {limits.MAX_JSON_CONTAINERS:,} arrays and objects")
        if data.count(b",") > limits.MAX_JSON_VALUES:
            raise ValueError(f"it is over the limit of {limits.MAX_JSON_VALUES:,} values")


def repeated_key(pairs: list[tuple[str, Any]]) -> str:
    return Counter(key for key, _ in pairs).most_common(1)[0][0]


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        for key, value in pairs:
            if result[key] is not value and result[key] != value:
                raise ValueError(f"the key {key!r} is given twice, with different values")
    return result


def _check_depth(value: object) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.MAX_JSON_DEPTH):
        children = list(chain.from_iterable(p.values() if isinstance(p, dict) else p for p in level))
        level = list(compress(children, map({dict, list}.__contains__, map(type, children))))
        if not level:
            return
    raise RecursionError
