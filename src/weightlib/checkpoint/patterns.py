"""Matches regular expressions that come from a config, under a time limit."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Literal

from weightlib.checkpoint import limits
from weightlib.errors import ConfigError

_MAX_EXPANDED_LENGTH = 1_000_000
#: Up to this many patterns, trying each is quicker than a shortlist.
_FEW = 16
#: One element of a pattern with its quantifier. Nested groups, flags and alternatives at the top are not covered.
_ELEMENT = re.compile(
    r"""
    (?: (?P<character> [^][\\(){}|*+?^$] | \\\W )
      | [$^] | \\[AbBdDsSwWZ] | \[\^?[^][\\^]+\] | \( (?:\?:|(?!\?)) (?:[^][\\()]|\\.)* \)
    )
    (?P<quantifier> (?:[*+?]|\{\d+(?:,\d*)?\}) \?? )?
    """,
    re.VERBOSE,
)
_ANY, _END = "any", "end"  # Longer than a character, so that neither can be one.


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


class Patterns:
    """A config's regular expressions, however many or slow they are. `where` names their origin in errors."""

    def __init__(
        self, patterns: Iterable[str], where: str, mode: Literal["fullmatch", "match", "search"] = "fullmatch"
    ) -> None:
        self._patterns, self._where, self._mode = list(patterns), where, mode
        self._shortlist = Shortlist(self._patterns)

    def first(self, name: str) -> int | None:
        """The position of the first pattern for which `re.<mode>(pattern, name)` would match."""
        likely = self._shortlist.for_name(name)
        return next((n for n in likely if matches(self._patterns[n], name, where=self._where, mode=self._mode)), None)


class Shortlist:
    """Finds the few patterns that could match a name, since a config may have one for each module.

    A pattern is filed in a trie under a run of characters that its matches must hold, such as `layers.3.mlp`.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        patterns = list(patterns)
        self._exact: dict[str, list[int]] = {}
        self._always: list[int] = []
        self._trie: dict[str, Any] = {}
        runs = [list(_required_runs(pattern)) if len(patterns) > _FEW else [] for pattern in patterns]
        uses = Counter(run for own in runs for run in own)
        for number, own in enumerate(runs):
            if not own:
                self._always.append(number)
                continue
            self._exact.setdefault(patterns[number], []).append(number)
            node = self._trie
            for character in min(own, key=lambda run: (uses[run], -len(run))):
                node = node.setdefault(character, {})
            node.setdefault(_END, []).append(number)

    def for_name(self, name: str) -> list[int]:
        """The positions, in order, of all patterns that equal `name` or match any part of it, and of a few more."""
        found = {*self._always, *self._exact.get(name, ())}
        nodes: list[dict[str, Any]] = []
        for character in name if self._trie else ():
            nodes = [node[key] for node in (*nodes, self._trie) for key in (character, _ANY) if key in node]
            found.update(number for node in nodes for number in node.get(_END, ()))
        return sorted(found)


def _required_runs(pattern: str) -> Iterator[tuple[str, ...]]:
    """Nothing, for a pattern that is not understood."""
    runs: list[list[str]] = [[]]
    position = 0
    while position < len(pattern):
        if not (element := _ELEMENT.match(pattern, position)):
            return
        position, character = element.end(), element["character"]
        if character and not element["quantifier"]:
            runs[-1].append(_ANY if character == "." else character[-1])
        else:
            runs.append([])
    yield from (tuple(run) for run in runs if run)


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
