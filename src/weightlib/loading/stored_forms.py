"""The forms in which a declaration says that a weight may be stored, and turning one into another.

Forms differ in their names, in whether experts are stacked and segments joined, and in their orientation.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter
from typing import NamedTuple

import torch

from weightlib.checkpoint import StoredTensor
from weightlib.errors import CheckpointError
from weightlib.lazy.steps import scattered
from weightlib.lazy.tensor import Lazy, Shape, concat, in_memory, patchwork, stack
from weightlib.lora.targets import segment_spans, span_selection
from weightlib.planner.binding import Bound
from weightlib.planner.outputs import Output
from weightlib.splits import Fused, Run
from weightlib.weights.contents import can_cast, is_ordinary_float
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.names import EXPERT, fill_layer
from weightlib.weights.stored import StoredModule


class FormTensor(NamedTuple):
    """The tensor `infos[number]` of one form of a weight. `bound` has the form that the loaded checkpoint uses."""

    bound: Bound
    infos: Sequence[CkptWeightInfo]
    number: int

    @property
    def info(self) -> CkptWeightInfo:
        return self.infos[self.number]

    @property
    def is_per_expert(self) -> bool:
        return EXPERT in self.info.spellings[0]

    @property
    def loaded(self) -> StoredModule:
        """The loaded form's module for it, or the first of several."""
        return _module(self.bound, self.number)

    @property
    def differs_only_in_name(self) -> bool:
        own = len(self.infos), self.is_per_expert, self.info.transposed
        return own == (len(self.bound.parts), self.loaded.experts is not None, self.loaded.info.transposed)

    @property
    def row_axis(self) -> int:
        return 0 if self.is_per_expert else self.bound.first.row_axis

    @property
    def is_stacked_when_loaded(self) -> bool:
        return self.is_per_expert and self.loaded.experts is None

    @property
    def piece_count(self) -> int:
        """How many tensors of its form make one of the loaded form."""
        experts = self.bound.first.axes[0].extent if self.is_stacked_when_loaded else 1
        return experts * (len(self.infos) if len(self.bound.parts) == 1 else 1)

    @property
    def shape(self) -> Shape:
        """As it is stored."""
        sizes, at = list(self.bound.first.content.shape), self.bound.first.row_axis
        if len(self.infos) == len(self.bound.parts):
            sizes = list(self.bound.parts[self.number][0].content.shape)
        else:
            spans = list(row_spans(self.bound).values())
            sizes[at] = sum(map(len, spans)) if len(self.infos) == 1 else len(spans[self.number])
        if at:
            sizes[:1] = [] if self.is_per_expert else [self.bound.first.axes[0].extent]
        return self.info.in_stored_order(tuple(sizes))

    def names(self, roots: Sequence[str]) -> Iterator[str]:
        """Its spellings, under each of the family's roots."""
        for spelling in self.info.spellings:
            name = fill_layer(spelling, self.bound.layer)
            yield name
            if name.startswith(roots[0]):
                yield from (root + name.removeprefix(roots[0]) for root in roots[1:])

    def of_fused(self, fused: Output) -> Output:
        """A stack of the fused layout in this form, which has it as one tensor."""
        value = fused.value
        if fused.segments:
            stops = list(accumulate(size for _, size in fused.segments))
            value = joined_rows(self.bound, list(map(partial(value.narrow, 1), [0, *stops], stops)), 1)
        value = value.transposed() if self.info.transposed else value
        return fused._replace(shape=value.shape, source=value, transposed=self.info.transposed)


def form_tensors(bound: Bound) -> Iterator[FormTensor]:
    """Those of every form whose rows can be matched with the loaded form's."""
    for infos in (bound.declaration.weights, *bound.declaration.alternatives):
        counts = {len(infos), len(bound.parts)}
        if len(counts) == 1 or counts == {1, len(row_spans(bound))}:
            yield from (FormTensor(bound, infos, number) for number in range(len(infos)))


def row_spans(bound: Bound) -> dict[str, range]:
    """Where each segment lies among the rows of a tensor that holds them all. Empty if ranges cannot say."""
    axes, at = bound.declaration.axes or (), bound.first.row_axis
    rows = axes[at] if len(axes) == len(bound.first.axes) > at else None
    return segment_spans(rows) if isinstance(rows, Fused) else {}


def joined_rows(bound: Bound, segments: Sequence[Lazy], axis: int) -> Lazy:
    """The segments, or a rank's shards of them, as one stored tensor has them: in blocks, or alternating."""
    joined = concat(segments, axis)
    if len(segments) == 1 or all(span.step == 1 for span in row_spans(bound).values()):
        return joined
    # A step fixes its operand's dtype, and the values must be rounded only once.
    wide = torch.promote_types(joined.dtype, torch.float32) if is_ordinary_float(joined.dtype) else joined.dtype
    pieces = [(Run(n, 1, rows.shape[axis], len(segments)), rows.to(wide)) for n, rows in enumerate(segments)]
    return scattered(pieces, axis, joined.shape[axis]).to(joined.dtype)


class Regrouping:
    """Turns one update's tensors into those of the loaded form. It holds pieces until their tensor is complete."""

    def __init__(self) -> None:
        #: By the loaded form's name: the form that its pieces come in, and those that have, by expert and segment.
        self._waiting: dict[str, tuple[FormTensor, dict[tuple[int, int], Lazy]]] = {}

    def add(self, given: FormTensor, tensor: StoredTensor, expert: int, *, copy: bool) -> Iterator[StoredTensor]:
        """The tensors that `tensor` completes. `expert` is 0 in a form that does not have them one by one.

        With `copy`, no piece that is held refers to the caller's memory.
        """
        if not given.differs_only_in_name:
            _check_fits(given, tensor)
        count = given.piece_count
        if copy and count > 1 and isinstance(tensor.storage, torch.Tensor):
            tensor = in_memory(tensor.storage.clone(), tensor.name)
        for own_expert, segment, piece in _divided(given, tensor, expert):
            stored = _module(given.bound, segment)
            name = stored.label() if stored.experts is None else stored.template.replace(EXPERT, str(own_expert))
            if count > 1 or given.is_stacked_when_loaded:
                first, pieces = self._waiting.setdefault(name, (given, {}))
                if first.infos is not given.infos or (own_expert, segment) in pieces:
                    raise CheckpointError(f"{tensor.name} came twice, or in two forms: pass each piece of {name} once")
                pieces[own_expert, segment] = Lazy.stored(piece)
                if len(pieces) < count:
                    continue
                piece = patchwork(name, _joined(*self._waiting.pop(name)))
            yield (_transposed(piece) if stored.info.transposed else piece)._replace(name=name)

    def check_complete(self) -> None:
        problems = [
            f"the loaded model has {name} as one tensor, and only {len(pieces)} of its {given.piece_count} pieces "
            "came: pass all of them in one update, or the whole tensor"
            for name, (given, pieces) in self._waiting.items()
        ]
        if problems:
            raise CheckpointError(*problems)


def _module(bound: Bound, segment: int) -> StoredModule:
    return bound.parts[segment if len(bound.parts) > 1 else 0][0].stored


def _divided(given: FormTensor, tensor: StoredTensor, expert: int) -> Iterator[tuple[int, int, StoredTensor]]:
    """As [out, in], in pieces that each lie in one tensor of the loaded form, with their expert and segment."""
    whole = _transposed(tensor) if given.info.transposed else tensor
    segments = {given.number: whole}
    if len(given.infos) < len(given.bound.parts):
        segments = {n: _rows(whole, given.row_axis, span) for n, span in enumerate(row_spans(given.bound).values())}
    for segment, rows in segments.items():
        if given.is_per_expert or given.loaded.experts is None:
            yield expert, segment, rows
        else:
            yield from ((n, segment, element) for n, element in enumerate(_elements(rows)))


def _check_fits(given: FormTensor, tensor: StoredTensor) -> None:
    for stored, content, *_ in (experts[0] for experts in given.bound.parts):
        header, shape = stored.header(), content.shape[stored.experts is not None :]
        if header is None or header.shape != stored.info.in_stored_order(shape):
            raise CheckpointError(
                f"{tensor.name} is another form of {stored.label()}, which is stored packed: "
                "pass the tensors in the form that the checkpoint has"
            )
        if tensor.shape != given.shape or not can_cast(tensor.dtype, header.dtype):
            raise CheckpointError(
                f"{tensor.name} is {list(tensor.shape)} {tensor.dtype}, but the loaded model's would be "
                f"{list(given.shape)} {header.dtype}: pass the full tensor, not a rank's share"
            )


def _joined(given: FormTensor, pieces: Mapping[tuple[int, int], Lazy]) -> Lazy:
    by_expert = groupby(sorted(pieces), itemgetter(0))
    each = [joined_rows(given.bound, [pieces[key] for key in keys], given.row_axis) for _, keys in by_expert]
    return stack(each) if given.is_stacked_when_loaded else each[0]


# A tensor in memory gives views, which are far quicker to plan with than patchworks.


def _transposed(tensor: StoredTensor) -> StoredTensor:
    if isinstance(tensor.storage, torch.Tensor):
        return in_memory(tensor.storage.mT, tensor.name)
    return patchwork(tensor.name, Lazy.stored(tensor).transposed())


def _rows(tensor: StoredTensor, axis: int, span: range) -> StoredTensor:
    if isinstance(tensor.storage, torch.Tensor):
        return in_memory(tensor.storage[(*[slice(None)] * axis, slice(span.start, span.stop, span.step))], tensor.name)
    return patchwork(tensor.name, Lazy.stored(tensor).take(axis, span_selection(span)))


def _elements(tensor: StoredTensor) -> list[StoredTensor]:
    if isinstance(tensor.storage, torch.Tensor):
        return [in_memory(element, tensor.name) for element in tensor.storage.unbind()]
    return [patchwork(tensor.name, Lazy.stored(tensor).element(n)) for n in range(tensor.shape[0])]
