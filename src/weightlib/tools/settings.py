"""Reads YAML and JSON files, and lays settings over one another. Importing this does not import torch."""

import json
import os
import re
from collections.abc import Hashable, Mapping
from typing import Any

import yaml

from weightlib.errors import ConfigError

_MAX_BYTES = 16 << 20
_MAX_VALUES = 2_000_000
_MAX_DEPTH = 64


class _Loader(yaml.SafeLoader):
    """YAML as people expect it: 1e-5 is a number, a date is text, and a key cannot have two values."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        own = [(key, value) for key, value in node.value if key.tag != "tag:yaml.org,2002:merge"]
        _unique([(self.construct_object(k, True), self.construct_object(v, True)) for k, v in own])
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: str(node.value))


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a YAML or JSON file, in any Unicode encoding."""
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {name}: {getattr(error, 'strerror', error)}. Check the path") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{name} is over the limit of {_MAX_BYTES:,} bytes for settings. Check the path")
    try:
        text = data.decode(json.detect_encoding(data)).lstrip("\ufeff").rstrip("\x1a\0")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name} is not Unicode text (at byte {error.start}). Save it as UTF-8") from None
    if not text.strip():
        raise ConfigError(f"{name} is empty. Write the settings in it, or leave it out")
    value = parse_value(text, name, json_only=name.lower().endswith(".json"))
    if value is not None and not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
        raise ConfigError(f"{name} must hold names with their values, such as 'tp_size: 8'. Correct it")
    return value or {}


def parse_value(text: str, name: str, json_only: bool = False) -> Any:
    """JSON, or else YAML. `name` stands for the text in errors."""
    try:
        try:
            value = json.loads(text, object_pairs_hook=_unique)
        except json.JSONDecodeError:
            if json_only:
                raise
            value = yaml.load(text, _Loader)
        _check_plain(value)
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        reason = "it is nested too deep" if isinstance(error, RecursionError) else " ".join(str(error).split())
        reason = reason.replace('in "<unicode string>",', "at")
        raise ConfigError(f"{name} is not valid {'JSON' if json_only else 'YAML'}: {reason}. Correct it") from None
    return value


def merged(base: Mapping[Any, Any], changes: Mapping[Any, Any]) -> dict[Any, Any]:
    """`base` with `changes` laid over it. Mappings are merged key by key; other values are replaced."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    result = dict(pairs)
    for key, value in pairs:
        if result[key] is not value:
            _check_plain([value, result[key]])
            if result[key] != value:
                raise ValueError(f"the key {key!r} is given twice, with different values")
    return result


def _check_plain(value: object) -> None:
    """YAML's aliases can make a few lines stand for billions of values, or for a cycle."""
    level, count = [value], 0
    for _ in range(_MAX_DEPTH):
        below: list[object] = []
        for item in level:
            if isinstance(item, dict | list):
                below += item.values() if isinstance(item, dict) else item
                if (count := count + len(item)) > _MAX_VALUES:
                    raise ValueError(f"it has more than {_MAX_VALUES:,} values")
            elif not isinstance(item, str | int | float | None):
                raise ValueError(f"it holds a {type(item).__name__}, which is not a plain value")
        if not (level := below):
            return
    raise RecursionError
