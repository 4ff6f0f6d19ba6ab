"""What `--model-loader-extra-config` may hold."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from weightlib.errors import ConfigError, did_you_mean
from weightlib.options import LoadConfig

#: The value of `--load-format`.
FORMAT = "weightlib"
GroupName: TypeAlias = Literal["tp", "world"]

_LOAD_OPTIONS = ("lora", "dequantize", "reader", "compute", "family", "ignore")
_KEYS = (*_LOAD_OPTIONS, "group", "trace", "allow_unfilled")


class PluginSettings(NamedTuple):
    options: LoadConfig
    group: GroupName | None
    trace: bool
    allow_unfilled: list[str]


def parse_settings(extra: Any, engine: str) -> PluginSettings:
    if not isinstance(extra, Mapping):
        raise ConfigError(f"model_loader_extra_config must be a JSON object, not a {type(extra).__name__}")
    problems = [_why_refused(str(key), engine) for key in extra if key not in _KEYS]
    group, trace, allowed = extra.get("group"), extra.get("trace", True), extra.get("allow_unfilled", [])
    if group not in (None, "tp", "world"):
        problems.append(f'group={group!r} in model_loader_extra_config: expected "tp", "world" or null')
    elif group and trace is False:
        problems.append("only a traced load can share its reading. Leave group or trace out of the extra config")
    if not isinstance(trace, bool):
        problems.append(f"trace={trace!r} in model_loader_extra_config: expected true or false")
    if not isinstance(allowed, list | tuple) or not all(isinstance(pattern, str) for pattern in allowed):
        problems.append(
            f"allow_unfilled={allowed!r} in model_loader_extra_config: expected a list of regular expressions"
        )
    if problems:
        raise ConfigError(*problems)
    options = LoadConfig(**{key: extra[key] for key in _LOAD_OPTIONS if key in extra})
    return PluginSettings(options, group, trace, [*allowed, *options.ignore])


def _why_refused(key: str, engine: str) -> str:
    if key in LoadConfig.model_fields:
        return f"{key} cannot be set in model_loader_extra_config, since {engine} decides it. Use {engine}'s own flags"
    return (
        f"unknown key {key!r} in model_loader_extra_config{did_you_mean(key, _KEYS)}. The keys are {', '.join(_KEYS)}"
    )
