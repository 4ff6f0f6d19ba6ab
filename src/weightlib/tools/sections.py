"""Sorts a model's modules by the ranks that they depend on, so that no share is written twice.

With TP 8 and EP 8, a rank may have any of 64 pairs of numbers, but there are only 8 dense and 8 expert shares.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from weightlib.options import LoadConfig, mesh_of
from weightlib.planner.arranging import arranged
from weightlib.planner.binding import Bound
from weightlib.planner.planner import Planner
from weightlib.splits.fused import segments
from weightlib.weights.names import module_of

DENSE = "dense"
_KINDS = ("pp", "tp", "hidden_tp", "ffn_tp", "ep", "moe_tp")


class RankFile(NamedTuple):
    section: str
    #: By kind of parallelism. The file serves any rank of a kind that is left out.
    ranks: dict[str, int]


class Sections:
    def __init__(self, planner: Planner, has_callables: bool) -> None:
        """A callable may look at any rank, so nothing can be shared."""
        self._sizes = {kind: part.size for kind, part in mesh_of(planner.options).parts.items()}
        self._own = _independent_kinds(planner.options)
        by_module: dict[str, set[str]] = defaultdict(set)
        for bound in planner.bound:
            kinds = _kinds(bound)
            for module in _modules(bound, planner.options):
                by_module[module] |= kinds
        self._of_module: dict[str, str] = {}
        self._kinds: dict[str, set[str]] = defaultdict(set, {DENSE: set(_KINDS) if has_callables else {"tp"}})
        for module, kinds in by_module.items():
            own = set() if has_callables else kinds & self._own
            section = self._of_module[module] = "experts" if own - {"ffn_tp"} else "ffn" if own else DENSE
            self._kinds[section] |= kinds

    def of(self, module: str) -> str:
        return self._of_module.get(module, DENSE)

    @property
    def of_experts(self) -> str:
        """The section whose files know which experts they hold."""
        return "experts" if "experts" in self._kinds else DENSE

    def files(self) -> dict[str, RankFile]:
        files = {}
        for section, used in self._kinds.items():
            kinds = [kind for kind in _KINDS if kind in {"pp", *used} and self._sizes[kind] > 1]
            followers = {"ffn_tp", "moe_tp"} - self._own if "tp" in kinds else set()
            free = [kind for kind in kinds if kind not in followers]
            for numbers in itertools.product(*(range(self._sizes[kind]) for kind in free)):
                ranks = dict(zip(free, numbers, strict=True))
                name = "-".join([section, *(f"{kind}{rank}" for kind, rank in ranks.items())])
                ranks = {kind: ranks[kind if kind in free else "tp"] for kind in kinds}
                files[f"{name}.safetensors"] = RankFile(section, ranks)
        return files


def _independent_kinds(options: LoadConfig) -> set[str]:
    """The kinds whose ranks are not simply the TP rank."""
    parts = mesh_of(options).parts
    own = {kind for kind in ("ffn_tp", "moe_tp") if parts[kind].size != options.tp_size}
    return own | {"ep"} if options.ep_size > 1 else own


def _kinds(bound: Bound) -> set[str]:
    dims = [s.dim for experts in bound.parts for axis in experts[0].axes for s in segments(axis)]
    if bound.declaration.summed_over is not None:
        dims.append(bound.declaration.summed_over)
    return {"tp" if dim.over == "vocab_tp" else dim.over for dim in dims}


def _modules(bound: Bound, options: LoadConfig) -> Iterator[str]:
    if options.layout != "checkpoint":
        yield from (module_of(one.name) for one in arranged(bound, options.layout))
    else:
        for part in bound.modules:
            yield from map(module_of, part.stored.own_names())
