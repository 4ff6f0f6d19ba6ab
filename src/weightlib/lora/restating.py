"""Restates an adapter's entries, which are for the tensors that transformers holds, for the stored tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from weightlib.conversions.origins import Extent, Origins, StoredBlock
from weightlib.errors import AdapterError, Problems
from weightlib.lazy.steps import scaled, scattered
from weightlib.lazy.tensor import Lazy, Shape, concat, patchwork
from weightlib.lora.adapter_config import AdapterConfig
from weightlib.lora.keys import B_BIAS, BASE, SAVED, TOKENS, A, B, Entry
from weightlib.splits import Run, Selection


class _Portion(NamedTuple):
    """The blocks of an entry's tensor that come from one stored tensor."""

    entry: Entry
    #: Of the entry's tensor, in the model.
    shape: Shape
    blocks: list[StoredBlock]
    #: The axis of that tensor along which B's rows lie.
    outputs: int = 0

    @property
    def inputs(self) -> int:
        return 2 * len(self.shape) - 3 - self.outputs

    @property
    def expert(self) -> int | None:
        """Its place in the model's stack, if the stored tensor is a single expert."""
        first = self.blocks[0].extents[0]
        return first.start if len(self.shape) == 3 and first.axis is None else None

    def extents(self, axis: int) -> list[Extent]:
        return list(dict.fromkeys(block.extents[axis] for block in self.blocks))


def restate(
    entries: Sequence[Entry], origins: Origins, config: AdapterConfig, rootless: Callable[[str], str]
) -> list[Entry]:
    """Entries that name none of the model's tensors stay as they are."""
    spellings = defaultdict(list)
    for name in origins.shapes:
        spellings[rootless(name)].append(name)
    restated: list[Entry] = []
    portions: dict[str, list[_Portion]] = defaultdict(list)
    problems = Problems()
    for entry in entries:
        names = [entry.name] if entry.name in origins.shapes else spellings[rootless(entry.name)]
        if len(names) != 1 or (name := names[0]) not in origins:
            restated.append(entry)
        elif name in origins.unchanged and (len(origins.shapes[name]) != 3 or not _has_matrices(entry)):
            restated.append(replace(entry, name=origins.unchanged[name]))
        else:
            with problems.collect():
                for portion in _portions(entry, name, origins, config):
                    portions[portion.blocks[0].stored].append(portion)
    for stored, own in portions.items():
        with problems.collect():
            restated.append(_joined(stored, origins.stored_shapes[stored], own))
    problems.raise_any()
    seen: dict[str, Entry] = {}
    for entry in restated:
        if (other := seen.setdefault(entry.name, entry)) is not entry:
            raise AdapterError(f"{other.module} and {entry.module} are both adapted as {entry.name}. Keep one of them")
    return restated


def _has_matrices(entry: Entry) -> bool:
    return A in entry.parts and len(entry.parts[A].shape) == 2


def _portions(entry: Entry, name: str, origins: Origins, config: AdapterConfig) -> Iterator[_Portion]:
    shape, by_stored = origins.shapes[name], defaultdict(list)
    for block in origins.blocks(name):
        by_stored[block.stored].append(block)
    outputs = _output_axis(entry, name, origins, config) if A in entry.parts else 0
    return (_Portion(entry, shape, blocks, outputs) for blocks in by_stored.values())


def _output_axis(entry: Entry, name: str, origins: Origins, config: AdapterConfig) -> int:
    """Shapes tell, unless the matrix is square. Then it is as PEFT decides, by the class of the module."""
    shape, a, b = origins.shapes[name], entry.parts[A], entry.parts[B]
    rank, last = entry.rank * (shape[0] if len(shape) == 3 else 1), len(shape) - 1
    choices = {last - 1: shape[-2:], last: shape[:-3:-1]} if len(shape) in (2, 3) else {}
    fitting = [
        axis for axis, (rows, columns) in choices.items() if (a.shape, b.shape) == ((rank, columns), (rows, rank))
    ]
    owner = origins.model.get_submodule(name.rpartition(".")[0])
    if len(shape) == 2:
        axis = int(entry.is_embedding or type(owner).__name__ == "Conv1D")
        fitting = [axis] if axis in fitting else []
    if not fitting:
        raise AdapterError(
            f"{a.name} and {b.name} have shapes {list(a.shape)} and {list(b.shape)}, which at rank {entry.rank} do not "
            f"fit {name}, of shape {list(shape)}. Check that the adapter was trained on this model, and that the "
            "config was saved with it"
        )
    if len(fitting) == 1:
        return fitting[0]
    if getattr(owner, "is_transposed", False) or config.orients_experts is False:
        return last
    if config.orients_experts:
        return last - 1
    raise AdapterError(
        f"{entry.name} is square for each expert, and PEFT has saved such factors in both orientations (peft_version "
        f"is {config.peft_version!r}). Set peft_version to the version that trained it, or merge it with PEFT"
    )


def _joined(stored: str, shape: Shape, portions: Sequence[_Portion]) -> Entry:
    """One entry for a stored tensor, however many of the model's tensors it holds."""
    first = portions[0].entry
    entry, values = Entry(stored, first.module), {}
    if trained := [portion for portion in portions if A in portion.entry.parts]:
        # The largest scale, as a scale of zero cannot stand for the others.
        entry.scale = max((portion.entry.scale for portion in trained), key=abs)
        entry.rank = sum(portion.entry.rank for portion in trained)
        entry.outputs_are_columns = _stored_axis(trained, "outputs") == len(shape) - 1
        values[A], values[B] = _factors(trained, shape, entry.scale)
    for part in dict.fromkeys(part for portion in portions for part in portion.entry.parts if part not in (A, B)):
        holders = [portion for portion in portions if part in portion.entry.parts]
        if part in (SAVED, BASE):
            values[part] = _replacement(holders, part, shape)
        elif part == TOKENS or holders != trained:
            raise _refusal(holders[0], part)
        else:
            values[part] = _for_each_output(trained, part, shape, entry.scale)
    for part, value in values.items():
        original = next(portion.entry.parts[part] for portion in portions if part in portion.entry.parts)
        entry.parts[part] = patchwork(f"{original.name} (for {stored})", value)
    return entry


def _stored_axis(portions: Sequence[_Portion], role: str) -> int:
    """The stored tensor's axis of PEFT's inputs or outputs."""
    axes = {extent.axis for portion in portions for extent in portion.extents(getattr(portion, role))}
    if len(axes) > 1 or (axis := axes.pop()) is None:
        raise _refusal(portions[0], A)
    return axis


def _factors(portions: Sequence[_Portion], shape: Shape, scale: float) -> tuple[Lazy, Lazy]:
    """Pairs that share a stored tensor become one, of their ranks' sum. Each B is zero outside its own rows."""
    rows, columns = shape[_stored_axis(portions, "outputs")], shape[_stored_axis(portions, "inputs")]
    experts = shape[0] if len(shape) == 3 else 1
    all_a, all_b = [], []
    for portion in portions:
        entry, outputs, inputs = portion.entry, portion.extents(portion.outputs), portion.extents(portion.inputs)
        a, b = Lazy.stored(entry.parts[A]), Lazy.stored(entry.parts[B])
        if portion.expert is not None:
            a = a.narrow(0, portion.expert * entry.rank, (portion.expert + 1) * entry.rank)
            b = b.take(1, Selection.from_runs([Run(portion.expert, 1, entry.rank, portion.shape[0])]))
        keeps_experts = len(shape) == 2 or portion.extents(0) == [Extent(0, Run(0, portion.shape[0]), 0)]
        is_grid = len(portion.blocks) == len(outputs) * len(inputs)
        if not (keeps_experts and is_grid and a.shape[0] == experts * entry.rank):
            raise _refusal(portion, A)
        all_a.append(scattered(_pieces(a, 1, inputs), 1, columns))
        all_b.append(scattered(_pieces(_rescaled(b, entry.scale, scale), 0, outputs), 0, rows))
    # A's rows go expert by expert, and B's columns rank by rank.
    ranks = [portion.entry.rank for portion in portions]
    starts = [experts * sum(ranks[:n]) for n in range(len(ranks))]
    runs = (Run(start + e * rank, rank) for e in range(experts) for start, rank in zip(starts, ranks, strict=True))
    return concat(all_a).take(0, Selection.from_runs(runs)), concat(all_b, 1)


def _for_each_output(portions: Sequence[_Portion], part: str, shape: Shape, scale: float) -> Lazy:
    """B's bias adds, so it is zero elsewhere. Any other, such as DoRA's lengths, needs whole rows and all of them."""
    size, pieces = shape[_stored_axis(portions, "outputs")], []
    for portion in portions:
        value = Lazy.stored(portion.entry.parts[part])
        columns = sum(extent.run.size for extent in portion.extents(portion.inputs))
        has_whole_rows = columns == portion.shape[portion.inputs] == shape[_stored_axis(portions, "inputs")]
        if len(portion.shape) != 2 or value.shape != (portion.shape[portion.outputs],) or not has_whole_rows:
            raise _refusal(portion, part)
        value = _rescaled(value, portion.entry.scale, scale) if part == B_BIAS else value
        pieces += _pieces(value, 0, portion.extents(portion.outputs))
    if part != B_BIAS and sum(run.size for run, _ in pieces) != size:
        raise _refusal(portions[0], part)
    return scattered(pieces, 0, size)


def _replacement(portions: Sequence[_Portion], part: str, shape: Shape) -> Lazy:
    """The stored tensor that the saved tensors would be made from."""
    blocks = []
    for portion in portions:
        if portion.entry.parts[part].shape != portion.shape:
            raise _refusal(portion, part)
        for _, extents in portion.blocks:
            value = Lazy.stored(portion.entry.parts[part])
            for axis, extent in enumerate(extents):
                value = value.narrow(axis, extent.start, extent.start + extent.run.size)
            order = sorted(range(len(extents)), key=lambda n: -1 if extents[n].axis is None else extents[n].axis or 0)
            value = value.permuted(order)
            while len(value.shape) > len(shape):
                value = value.element(0)
            blocks.append(([extents[n].run for n in order[len(order) - len(shape) :]], value))
    divided = {axis for runs, _ in blocks for axis, run in enumerate(runs) if run != Run(0, shape[axis])}
    axis = min(divided, default=0)
    if len(divided) > 1 or sum(runs[axis].size for runs, _ in blocks) != shape[axis]:
        raise _refusal(portions[0], part)
    return scattered([(runs[axis], value) for runs, value in blocks], axis, shape[axis])


def _pieces(value: Lazy, axis: int, extents: Sequence[Extent]) -> list[tuple[Run, Lazy]]:
    return [(run, value.narrow(axis, start, start + run.size)) for start, run, _ in extents]


def _rescaled(value: Lazy, own: float, scale: float) -> Lazy:
    return value if own == scale else scaled(value, own / scale).to(torch.promote_types(value.dtype, torch.float32))


def _refusal(portion: _Portion, part: str) -> AdapterError:
    return AdapterError(
        f"{portion.entry.parts[part].name} is for {portion.entry.name}, which transformers makes from "
        f"{portion.blocks[0].stored}, and cannot be restated for all of that tensor. Merge the adapter with PEFT"
    )
