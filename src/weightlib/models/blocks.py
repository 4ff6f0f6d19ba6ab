"""The small vocabulary that families are written in. Names are given without `.weight`."""

from collections.abc import Sequence

from weightlib.splits import Dim
from weightlib.splits.fused import Axis
from weightlib.weights.atomic import AtomicWeight, CkptWeightInfo
from weightlib.weights.module import CompositeWeight, WeightModule


def linear(
    name: str,
    stored: Sequence[str],
    rows: Axis,
    columns: Dim,
    *,
    bias: bool = False,
    transposed: bool = False,
    quantizable: bool = True,
) -> WeightModule:
    """A linear from one stored module for each segment of `rows`, or from one that holds them all."""
    infos = [CkptWeightInfo(f"{module}.weight", transposed=transposed) for module in stored]
    weights = [AtomicWeight(f"{name}.weight", infos, split=(rows, columns), quantizable=quantizable)]
    if bias:
        infos = [CkptWeightInfo(f"{module}.bias") for module in stored]
        weights.append(AtomicWeight(f"{name}.bias", infos, split=(rows,), summed_over=columns))
    return CompositeWeight(name, weights)


def norm(name: str, stored: str, size: Dim | int, *, bias: bool = False) -> WeightModule:
    kinds = ("weight", "bias") if bias else ("weight",)
    weights = [
        AtomicWeight(f"{name}.{kind}", [CkptWeightInfo(f"{stored}.{kind}")], split=(size,)) for kind in kinds
    ]
    return CompositeWeight(name, weights)
