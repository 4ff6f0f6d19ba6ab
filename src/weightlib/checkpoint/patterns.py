"""Matches regular expressions that come from a config, under a time limit."""

import re
from functools import lru_cache
from typing import Any, Literal

from weightlib.checkpoint import limits
from weightlib.errors import ConfigError

_MAX_EXPANDED_LENGTH = 1_000_000


def matches(
    pattern: str, text: str, *, where: str, mode: Literal["fullmatch", "match", "search"] = "fullmatch"
) -> bool:
    """Whether `re.<mode>(pattern, text)` would match. `where` names the pattern's origin in errors."""
    try:
        return getattr(_compile(pattern), mode)(text, timeout=limits.MAX_PATTERN_SECONDS) is not None
    except TimeoutError:
        fault = f"takes over {limits.MAX_PATTERN_SECONDS:g} s to match {text!r}. Simplify it"
    except (re.error, ValueError, OverflowError, RecursionError) as cause:
        fault = f"is not a usable regular expression: {cause}. Correct it"
    raise ConfigError(f"{where}: the pattern {pattern[:200]!r} {fault}")


@lru_cache(maxsize=4096)
def _compile(pattern: str) -> Any:
    import regex  # Slow to import, and few configs have patterns.

    if len(pattern) > limits.MAX_PATTERN_LENGTH:
        raise ValueError(f"it is longer than {limits.MAX_PATTERN_LENGTH:,} characters")
    # Compiling has no timeout, and unrolls counted repeats, which multiply when nested.
    expanded = len(pattern)
    for count in re.findall(r"\{\s*(\d+)", pattern):
        expanded *= max(int(count), 1)
        if expanded > _MAX_EXPANDED_LENGTH:
            raise ValueError("its repeat counts are too large")
    re.compile(pattern)  # Configs are written for `re`, so the extra syntax of `regex` is a mistake.
    try:
        return regex.compile(pattern, regex.VERSION0)
    except regex.error as error:
        raise ValueError(error) from error
