"""What `--model-loader-extra-config` may hold."""

from collections.abc import Mapping
from typing import NamedTuple

from weightlib.errors import ConfigError, did_you_mean
from weightlib.options import LoadConfig

_LOAD_OPTIONS = ("lora", "dequantize", "reader", "compute")
_KEYS = (*_LOAD_OPTIONS, "trace", "allow_unfilled")


class Settings(NamedTuple):
    options: LoadConfig
    trace: bool
    allow_unfilled: list[str]


def parse_settings(extra: object) -> Settings:
    if not isinstance(extra, Mapping):
        raise ConfigError(f"model_loader_extra_config must be a JSON object, not a {type(extra).__name__}")
    problems = [_why_refused(str(key)) for key in extra if key not in _KEYS]
    trace, allowed = extra.get("trace", True), extra.get("allow_unfilled", [])
    if not isinstance(trace, bool):
        problems.append(f"trace={trace!r} in model_loader_extra_config: expected true or false")
    if not isinstance(allowed, list | tuple) or not all(isinstance(pattern, str) for pattern in allowed):
        problems.append(
            f"allow_unfilled={allowed!r} in model_loader_extra_config: expected a list of regular expressions"
        )
    if problems:
        raise ConfigError(*problems)
    return Settings(LoadConfig(**{key: extra[key] for key in _LOAD_OPTIONS if key in extra}), trace, allowed)


def _why_refused(key: str) -> str:
    if key in LoadConfig.model_fields:
        return f"{key} cannot be set in model_loader_extra_config, since vLLM decides it. Use vLLM's own flags"
    return (
        f"unknown key {key!r} in model_loader_extra_config{did_you_mean(key, _KEYS)}. The keys are {', '.join(_KEYS)}"
    )
