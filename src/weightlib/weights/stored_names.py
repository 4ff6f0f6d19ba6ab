"""Applies a family's table of stored names, so that one structure serves every spelling of it."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial

from weightlib.weights.atomic import AtomicWeight
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.module import Leaf, WeightModule


def with_stored_names(weight: WeightModule, table: Mapping[str, str]) -> WeightModule:
    """`weight`, reading the tensors that `table` names. Keys match whole dotted parts, and the longest wins."""
    stored = partial(_stored_name, tuple(table.items()))
    return with_infos(weight, lambda i: replace(i, name=[*map(stored, i.spellings)], tied_to=[*map(stored, i.ties)]))


def with_infos(weight: WeightModule, change: Callable[[CkptWeightInfo], CkptWeightInfo]) -> WeightModule:
    """`weight`, with `change` applied to what its declarations say of each stored tensor."""

    def changed(leaf: Leaf) -> Leaf:
        if isinstance(leaf, AtomicWeight):
            leaf = copy.copy(leaf)
            leaf.weights = list(map(change, leaf.weights))
            leaf.alternatives = [list(map(change, infos)) for infos in leaf.alternatives]
        return leaf

    return weight._map(changed)


@lru_cache(maxsize=1024)  # Every layer asks the same.
def _stored_name(table: tuple[tuple[str, str], ...], name: str) -> str:
    spellings = dict(table)
    keys = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.sub(rf"(?<![^.])(?:{keys})(?![^.])", lambda match: spellings[match[0]], name)
