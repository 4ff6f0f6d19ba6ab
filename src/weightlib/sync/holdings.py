"""Which blocks of the whole model's tensors a sender holds, found by turning a plan's patches around."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from weightlib.lazy.sources import indices
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Computed, Lazy, Shape, Stack
from weightlib.runtime.tasks import region_of
from weightlib.splits import Run


@dataclass
class HeldTensor:
    """One tensor of the whole model, as far as this rank has it."""

    dtype: torch.dtype
    shape: Shape
    #: The shape that the corners count in. It differs for a tensor that is stored flat but sharded as a matrix.
    laid_out: Shape
    #: Views of the sender's own memory, each with its corner.
    blocks: list[tuple[Shape, torch.Tensor]] = field(default_factory=list)


@dataclass
class Holdings:
    tensors: dict[str, HeldTensor] = field(default_factory=dict)
    #: The keys of config.json.
    config: dict[str, Any] | None = None
    #: Each adapter that receivers are to merge: its config and its tensors.
    adapters: list[tuple[dict[str, Any], dict[str, HeldTensor]]] = field(default_factory=list)
    #: The `quantize` option that the tensors have already been through.
    quantized_to: str | None = None


def blocks_in(value: Lazy, live: torch.Tensor) -> Iterator[tuple[StoredTensor, Shape, torch.Tensor]]:
    """`live` holds `value`, which only copies. For each block: its source, its corner there, and its view of `live`."""
    for patch in value.patches:
        assert not isinstance(patch.source, Computed)
        region = region_of(patch, live)
        if isinstance(patch.source, Stack):
            for index, element in zip(indices(patch.runs[0]), region.unbind(), strict=True):
                yield from _unstrided(patch.source.tensors[index], patch.runs[1:], element)
        elif patch.source is not None:
            yield from _unstrided(patch.source, patch.runs, region)


def _unstrided(
    source: StoredTensor, runs: tuple[Run, ...], region: torch.Tensor
) -> Iterator[tuple[StoredTensor, Shape, torch.Tensor]]:
    runs = runs[: len(source.shape)]
    sizes, strides, first = [run.length for run in runs], region.stride()[: len(runs)], int(region.storage_offset())
    for repeats in itertools.product(*(range(run.repeat) for run in runs)):
        corner = tuple([run.start + n * run.stride for run, n in zip(runs, repeats, strict=True)])
        offset = sum([n * size * stride for n, size, stride in zip(repeats, sizes, strides, strict=True)])
        yield source, corner, region.as_strided(sizes, strides, first + offset)
