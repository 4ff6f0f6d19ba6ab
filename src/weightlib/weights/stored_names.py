"""Applies a family's table of stored names, so that one structure serves every spelling of it."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

from weightlib.weights.atomic import AtomicWeight
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.module import Leaf, WeightModule
from weightlib.weights.names import Verbatim


def with_stored_names(weight: WeightModule, table: Mapping[str, str]) -> WeightModule:
    """`weight`, reading the tensors that `table` names. Keys match whole dotted parts, and the longest wins.

    A value may list spellings, as in "w1|gate_proj", of which a checkpoint uses one.
    """
    stored = partial(_spellings, tuple(table.items()))
    return with_infos(weight, lambda i: replace(i, name=stored(*i.spellings), tied_to=stored(*i.ties)))


def renamed(weight: WeightModule, old: str, new: str) -> WeightModule:
    """`weight`, with `new` for the first `old` in its outputs' names. It reads the same tensors."""

    def changed(leaf: Leaf) -> Leaf:
        leaf = copy.copy(leaf)
        leaf.name = leaf.name.replace(old, new, 1)
        return leaf

    return weight._map(changed)


def with_infos(weight: WeightModule, change: Callable[[CkptWeightInfo], CkptWeightInfo]) -> WeightModule:
    """`weight`, with `change` applied to what its declarations say of each stored tensor."""

    def changed(leaf: Leaf) -> Leaf:
        if isinstance(leaf, AtomicWeight):
            leaf = copy.copy(leaf)
            leaf.weights = list(map(change, leaf.weights))
            leaf.alternatives = [list(map(change, infos)) for infos in leaf.alternatives]
        return leaf

    return weight._map(changed)


@lru_cache(maxsize=1024, typed=True)  # Every layer asks the same.
def _spellings(table: tuple[tuple[str, str], ...], *names: str) -> tuple[str, ...]:
    choices = {key: stored.split("|") for key, stored in table}
    keys = "|".join(map(re.escape, sorted(choices, key=len, reverse=True)))
    found: list[str] = []
    for name in names:
        if isinstance(name, Verbatim):
            found.append(name)
            continue
        pieces = re.split(rf"(?<![^.])({keys})(?![^.])", name)
        found += map("".join, product(*(choices[piece] if n % 2 else (piece,) for n, piece in enumerate(pieces))))
    return tuple(dict.fromkeys(found))
