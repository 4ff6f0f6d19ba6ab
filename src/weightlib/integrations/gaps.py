"""The parameters that an engine's loader left unfilled, and which of them are a fault."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from torch import nn

from weightlib.checkpoint import Checkpoint
from weightlib.checkpoint.patterns import matches
from weightlib.errors import CheckpointError, WeightlibError
from weightlib.integrations.tracing.layout import strided_parts
from weightlib.integrations.tracing.writes import Writes
from weightlib.options import LoadConfig
from weightlib.planner.resolving import plan_of


class Gap(NamedTuple):
    """A parameter that the engine did not write all of."""

    name: str
    #: The fraction that it did write.
    written: float
    #: Whether an engine may leave it so even with a complete checkpoint, as it does padding.
    may_be_spare: bool


def find_gaps(module: nn.Module, writes: Writes, loaded: object) -> Iterator[Gap]:
    """`loaded` is what the engine's loader returned, which may be the names that it filled."""
    for name, parameter in module.named_parameters():
        # Of a subclass that wraps several tensors, the largest holds the weights.
        data = max(strided_parts(parameter), key=lambda part: part.nbytes, default=None)
        if data is None:
            if isinstance(loaded, Collection) and name not in loaded:
                yield Gap(name, 0, may_be_spare=False)
        elif (written := writes.bytes_written(data)) is None:
            if data.is_meta:  # Any other new memory counts as filled.
                yield Gap(name, 0, may_be_spare=False)
        elif written < data.nbytes:
            yield Gap(name, written / data.nbytes, may_be_spare=written > 0)


def check_gaps(gaps: Iterable[Gap], checkpoint: Checkpoint, allowed: Collection[str]) -> None:
    gaps = [g for g in gaps if not any(matches(p, g.name, where="allow_unfilled", mode="search") for p in allowed)]
    if any(gap.may_be_spare for gap in gaps) and is_complete(checkpoint):
        gaps = [gap for gap in gaps if not gap.may_be_spare]
    if gaps:
        raise CheckpointError(
            *(
                f"{f'only {written:.0%} of {name} was' if written else f'{name} was not'} filled from "
                f"{checkpoint.name}. Check that the files are complete and belong to this model, "
                "or name the parameter in allow_unfilled"
                for name, written, _ in gaps
            )
        )


def is_complete(checkpoint: Checkpoint) -> bool:
    """Whether a family that weightlib knows finds every tensor there, in the right shape."""
    try:
        return bool(plan_of(checkpoint, LoadConfig()).family_roots)
    except WeightlibError:
        return False
