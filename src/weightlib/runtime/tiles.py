"""Which parts of a step must be computed, and their division into tiles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from weightlib.lazy.geometry import following
from weightlib.lazy.steps import Box, Step
from weightlib.splits import Run


class ResultPart(NamedTuple):
    """A part of a step's result, and where it goes. `target` has the result's axes."""

    result: int
    runs: tuple[Run, ...]
    target: torch.Tensor


def boxes(step: Step, parts: Sequence[ResultPart]) -> Iterator[Box]:
    """Disjoint boxes, aligned to the step's grain, that cover the wanted parts."""
    spans: list[list[range]] = [[] for _ in step.shape]
    for part in parts:
        geometry = step.results[part.result].geometry
        needed = [range(size) for size in step.shape]
        for position, along in following(geometry):
            run, grain = part.runs[position + len(geometry)], step.grain[along.axis]
            start = run.start // along.cells * along.elements
            stop = -(-run.stop // along.cells) * along.elements
            needed[along.axis] = range(start - start % grain, min(stop + -stop % grain, step.shape[along.axis]))
        for axis, span in enumerate(needed):
            spans[axis].append(span)
    return itertools.product(*map(_merged, spans))


def _merged(spans: list[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def tiles(step: Step, box: Box, limit: int) -> Iterator[Box]:
    """Slabs of `box` of about `limit` elements, across the axis that keeps their bytes together."""
    divisible = [axis for axis in range(-len(box), 0) if len(box[axis]) > step.grain[axis]]
    elements = math.prod(map(len, box))
    if elements <= limit or not divisible:
        yield box
        return
    axis = step.slow_axis if step.slow_axis in divisible else divisible[0]
    edges, grain = box[axis], step.grain[axis]
    thickness = max(limit * len(edges) // elements // grain, 1) * grain
    tile = list(box)
    for start in range(edges.start, edges.stop, thickness):
        tile[axis] = range(start, min(start + thickness, edges.stop))
        yield from tiles(step, tuple(tile), limit)
