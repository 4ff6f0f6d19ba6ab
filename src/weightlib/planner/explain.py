"""Describes in words how an output is made."""

from collections.abc import Iterator

from weightlib.checkpoint import Storage, StoredTensor
from weightlib.errors import UnknownNameError, did_you_mean, printable
from weightlib.lazy.steps import Step
from weightlib.lazy.tensor import Computed, Lazy, Patch, Stack
from weightlib.planner.rank_plan import RankPlan
from weightlib.splits import Run

_SHOWN_PATCHES = 12


def explain(plan: RankPlan, name: str) -> str:
    callables = {made: weight for weight in plan.callables for made in weight.names}
    if name in callables:
        lines = [f"{name}: whole tensors, passed to the declaration's callables"]
        lines += [line for value in callables[name].values for line in _patches(value, 1)]
    elif name in plan.outputs:
        output = plan.outputs[name]
        computed = any(isinstance(patch.source, Computed) for patch in output.value.patches)
        tier = "a local step on the rank's share" if computed else "a copy"
        lines = [f"{name}: {list(output.shape)} {output.dtype}, {output.nbytes:,} bytes, {tier}"]
        if name in plan.ties.aliases:
            lines.append(f"  shares memory with {plan.ties.aliases[name]}")
        lines += _patches(output.value, 1)
    else:
        raise UnknownNameError(f"{name} is not among this rank's outputs{did_you_mean(name, plan.names)}")
    return "\n".join(map(printable, lines))


def _patches(value: Lazy, depth: int) -> Iterator[str]:
    indent = "  " * depth
    steps: dict[Step, None] = {}
    for patch in value.patches[:_SHOWN_PATCHES]:
        places = (Run(start, patch.runs[axis].size) for start, axis in zip(patch.corner, patch.axes, strict=True))
        yield f"{indent}[{', '.join(map(_run, places))}] <- {_source(patch, value)}"
        if isinstance(patch.source, Computed):
            steps[patch.source.step] = None
    if len(value.patches) > _SHOWN_PATCHES:
        yield f"{indent}... and {len(value.patches) - _SHOWN_PATCHES} more parts"
    for step in steps:
        yield f"{indent}{step.label} reads the matching tiles of:"
        for operand in step.operands:
            yield from _patches(operand.value, depth + 1)


def _source(patch: Patch, value: Lazy) -> str:
    source = patch.source
    if source is None:
        return "zeros (padding)"
    if isinstance(source, Computed):
        dtype, geometry = source.step.results[source.result]
        label, ndim = source.step.label, len(source.step.batch) + len(geometry)
    elif isinstance(source, Stack):
        first, *others = source.tensors
        label, ndim, dtype = f"stack of {first.name} and {len(others)} more", len(first.shape) + 1, first.dtype
    else:
        label, ndim, dtype = source.name, len(source.shape), source.dtype
    notes = [f"{label}[{', '.join(map(_run, patch.runs[:ndim]))}]"]
    if isinstance(source, StoredTensor) and isinstance(source.storage, Storage):
        notes.append(f"in {source.storage.name}")
    own = [axis for axis in patch.axes if axis < ndim]
    if own != sorted(own):
        notes.append("transposed")
    if dtype != value.dtype:
        notes.append(f"cast from {dtype}")
    return ", ".join(notes)


def _run(run: Run) -> str:
    text = f"{run.start}:{run.start + run.length}"
    return text if run.repeat == 1 else f"{text} x{run.repeat} every {run.stride}"
