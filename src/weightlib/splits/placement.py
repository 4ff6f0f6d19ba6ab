"""Which layers a pipeline stage holds, and which experts a rank holds."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from weightlib.errors import SplitError


class Part(NamedTuple):
    """One of `size` shares."""

    rank: int = 0
    size: int = 1


def stage_layers(layers: int, stage: Part, boundaries: Sequence[int] | None = None) -> range:
    """The layers of a pipeline stage. `boundaries` gives the first layer of each stage but the first."""
    if boundaries is not None:
        edges = [0, *boundaries, layers]
        if len(edges) != stage.size + 1 or any(a >= b for a, b in pairwise(edges)):
            raise SplitError(
                f"pp_boundaries={list(boundaries)} does not cut {layers} layers into {stage.size} stages: "
                f"give {stage.size - 1} ascending layer numbers from 1 to {layers - 1}"
            )
        return range(edges[stage.rank], edges[stage.rank + 1])
    if stage.size > max(layers, 1):
        raise SplitError(f"pp_size={stage.size} leaves a stage empty: the model has {layers} layers")
    # As in vLLM, spare layers go to the stages just before the last, which also holds the head.
    each, spare = divmod(layers, stage.size)
    counts = [each + (stage.size - 1 - spare <= rank < stage.size - 1) for rank in range(stage.size)]
    return range(sum(counts[: stage.rank]), sum(counts[: stage.rank + 1]))


def local_experts(count: int, part: Part, placement: Sequence[Sequence[int]] | None = None) -> Sequence[int]:
    """The global ids of a rank's experts. `placement` lists them for every rank, and may repeat them."""
    if placement is None:
        if part.size > count:
            raise SplitError(f"ep_size={part.size} leaves a rank empty: use at most {count}, the expert count")
        each, spare = divmod(count, part.size)
        start = part.rank * each + min(part.rank, spare)
        return range(start, start + each + (part.rank < spare))
    if len(placement) != part.size or not all(placement):
        raise SplitError(f"expert_placement must list experts for each of the ep_size={part.size} ranks")
    placed = {expert for experts in placement for expert in experts}
    if unknown := placed - set(range(count)):
        raise SplitError(f"expert_placement names experts {sorted(unknown)}, but ids run from 0 to {count - 1}")
    if absent := set(range(count)) - placed:
        raise SplitError(f"expert_placement puts experts {sorted(absent)} on no rank: place every expert")
    return placement[part.rank]
