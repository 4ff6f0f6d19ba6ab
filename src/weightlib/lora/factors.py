"""Brings an adapter's tensors for a block of a module to one form, whatever layout they were trained on."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch

from weightlib.errors import AdapterError
from weightlib.lazy.flags import holds, is_within
from weightlib.lazy.geometry import IN, OUT, Along, elementwise
from weightlib.lazy.steps import Box, Operand, Result, Step, reshape
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.lora.keys import A, B
from weightlib.lora.targets import Origin, Target
from weightlib.models.conventions import UNMARKED_TRANSPOSED_EXPERTS

_LARGEST_UPDATE = torch.finfo(torch.float32).max


class BlockUpdate:
    """What an adapter holds for one block of a module. It may be passed to a step's function, and pickles with it.

    Public: `step`, `added`, `scale`, `rank`, `shape`, `stored_shape`, `operand`, `indices`, `require`.
    """

    #: The module's (outputs, inputs), as it was trained. The block may have only some of the outputs.
    shape: Shape

    def __init__(self, target: Target, whole: Shape, turned: bool, pair: Sequence[Lazy] = ()) -> None:
        self.target, self.origin = target, target.origin
        #: What PEFT calls the outputs are the module's columns, as in an embedding.
        self.turned = turned
        #: A and B, if the kind has them: [rank, in] and [out, rank], after the expert axis of a stack.
        self.pair = pair
        self.shape = whole[:-3:-1] if turned else whole[-2:]
        self._scale = target.entry.scale
        #: The leading axis that the adapter's own tensors have.
        self._stack = () if target.per_expert else whole[:-2]

    def __getstate__(self) -> dict[str, object]:
        """Tiles need no more than this, and the target leads to all of the model's declarations."""
        return {"origin": self.origin, "shape": self.shape, "_scale": self._scale}

    @property
    def a(self) -> Lazy:
        return self.pair[0]

    @property
    def b(self) -> Lazy:
        return self.pair[1]

    @property
    def rank(self) -> int:
        """The module's `r`."""
        return self.origin.rank or self._from_config()[0]

    @property
    def scale(self) -> float:
        """From the module's alpha and rank, without the adapter's weight."""
        return self._scale if self.origin.rank else self._from_config()[1]

    def stored_shape(self, name: str) -> Shape | None:
        """The shape of one of the kind's `tensor_names`, or `None` if the adapter has none for this module."""
        tensor = self.target.entry.parts.get(name)
        return None if tensor is None else tensor.shape

    def operand(self, name: str, *axes: int) -> Operand:
        """One of the kind's `tensor_names`, for `step`. Each axis is `OUT`, `IN` or a size; the first two shard."""
        target, value = self.target, self.target.part(name)
        expected = (*self._stack, *(self.shape[axis] if axis < 0 else axis for axis in axes))
        if self.stored_shape(name) != expected:
            raise target.misfit(name, expected)
        return self._in_block(value, axes)

    def indices(self, axis: int) -> Operand:
        """For `step`: the numbers that a tile's rows (`OUT`) or columns (`IN`) have in the trained module."""
        numbers = _numbers(self.shape[axis])
        if self.target.stored.is_stack:
            numbers = numbers.expand(*self._stack or [len(self.target.entries)], -1)
        return self._in_block(Lazy.constant(numbers), (axis,))

    def step(
        self,
        label: str,
        function: Callable[..., torch.Tensor],
        values: Lazy,
        *more: Operand | Lazy,
        reduces: tuple[int, ...] = (),
        any_device: bool = False,
    ) -> Lazy:
        """New values for the block, from `function(box, tile of values, tile of b, tile of a, *tiles of more)`.

        A kind with no A and B gets neither. With `more`, which holds operands or other blocks, all tiles are
        [outputs, inputs] as in PEFT. They are CPU tensors, unless `any_device` lets them be on the load's device.
        """
        matrix, turns = elementwise(2), self.turned and bool(more)

        def oriented(block: Lazy) -> Lazy:
            return block.transposed() if turns else block

        operands = [Operand(oriented(values), matrix)]
        if self.pair:
            b, a = (self.a.transposed(), self.b.transposed()) if turns else (self.b, self.a)
            operands += [Operand(b, (Along(OUT), self.rank)), Operand(a, (self.rank, Along(IN)))]
        operands += [Operand(oriented(one), matrix) if isinstance(one, Lazy) else one for one in more]
        if more:
            function = partial(_kept_finite, self.origin, function)
        label, shape = f"{label} into {self.target.stored.label()}", operands[0].value.shape
        results = [Result(accumulator(values.dtype), matrix)]
        step = Step(label, shape[-2:], operands, results, function, reduces, shape[:-2], any_device)
        return oriented(step.outputs()[0])

    def added(self, tile: torch.Tensor, b: torch.Tensor, a: torch.Tensor, weight: float = 1.0) -> torch.Tensor:
        """`tile + weight * scale * b @ a`, in at least float32."""
        return add_product(self.origin, weight * self.scale, tile, b, a)

    def require(self, condition: torch.Tensor | bool, problem: str) -> None:
        """Unless `condition` holds, raise an `AdapterError` that names the adapter, the module and the `problem`."""
        if not (condition if isinstance(condition, bool) else holds(condition)):
            raise AdapterError(f"{self.origin.adapter} cannot be merged into {self.origin.module}: {problem}")

    def _from_config(self) -> tuple[int, float]:
        return self.target.adapter.config.rank_and_scale(self.origin.module)

    def _in_block(self, value: Lazy, axes: Sequence[int]) -> Operand:
        rows = IN if self.turned else OUT
        if rows in axes:
            order = list(range(len(value.shape)))
            first, own = len(order) - len(axes), axes.index(rows) - len(axes)
            order[first], order[own] = order[own], order[first]
            value = self.target.in_block(value.permuted(order)).permuted(order)
        elif not self.target.per_expert and (experts := self.target.stored.experts):
            value = value.narrow(0, experts.start, experts.stop)
        return Operand(value, tuple(Along(axis) if axis < 0 else axis for axis in axes))


@lru_cache(maxsize=16)
def _numbers(count: int) -> torch.Tensor:
    return torch.arange(count, device="cpu")


def _kept_finite(origin: Origin, function: Callable[..., torch.Tensor], box: Box, *tiles: torch.Tensor) -> torch.Tensor:
    merged = function(box, *tiles)
    if not _is_finite(merged) and _is_finite(tiles[0]):
        check_finite(origin, merged)
    return merged


def _is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu and is_within(tensor, _LARGEST_UPDATE):
        return True
    # A sum is the cheapest test. If only the sum overflows, the full one follows.
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def add_product(origin: Origin, scale: float, tile: torch.Tensor, b: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    check_fits(origin, scale, b, a)
    total = tile.to(accumulator(tile.dtype), copy=True)
    if not a.dtype == b.dtype == total.dtype:
        a, b = a.to(total.dtype), b.to(total.dtype)
    if total.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        # The process has let cuBLAS round float32 factors to ten bits, and that setting is not ours to change.
        return total.add_((b * scale).double() @ a.double())
    # Not as `alpha`: MKL applies that before or after the sum by the tile's shape, so a split would change bits.
    return total.addmm_(b * scale, a)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def check_finite(origin: Origin, *tensors: torch.Tensor) -> None:
    if not all(map(_is_finite, tensors)):
        others = " or a later expert" * origin.has_several_experts
        raise AdapterError(
            f"{origin.adapter} holds NaN or infinity for {origin.module}{others}. "
            "Its training diverged or the file is damaged: use another copy"
        )


def check_fits(origin: Origin, scale: float, *factors: torch.Tensor) -> None:
    """Refuse factors whose scaled product may not be finite, which is far cheaper than testing the product."""
    bound = max(abs(scale), 1.0) * origin.rank
    harmless = (_LARGEST_UPDATE / bound / 2) ** (1 / len(factors))
    if not factors[0].is_cpu and harmless >= 1 and all(is_within(factor, harmless) for factor in factors):
        return
    for factor in factors:
        low, high = factor.aminmax()
        bound *= max(high.item(), -low.item(), 1.0)  # NaN, being first, wins.
    if not bound < _LARGEST_UPDATE:
        check_finite(origin, *factors)
        raise AdapterError(
            f"{origin.adapter} has factors for {origin.module} that overflow float32 at a scale of "
            f"{scale:g}. Check lora_alpha, the adapter's weight, and that its training did not diverge"
        )


def update_of(target: Target, whole: Shape) -> BlockUpdate:
    """The target's factors, checked against a module of shape `whole`."""
    entry, shape = target.entry, target.entry_shape(whole)
    if not target.adapter.config.kind.has_pair:
        return _unpaired(target, shape)
    a, b = target.part(A), target.part(B)
    own_a, own_b = entry.parts[A].shape, entry.parts[B].shape
    if len(shape) not in (2, 3) or len(own_a) > 2:
        raise AdapterError(
            f"{entry.parts[A].name} in {target.adapter.name} adapts {target.stored.label()}, of shape {list(whole)}, "
            "but only matrices and stacks of experts are supported, not convolutions. Merge it with PEFT"
        )
    is_stacked = len(shape) == 3 and not target.per_expert
    rank = entry.rank * (shape[0] if is_stacked else 1)
    rows, columns = shape[-2:]
    fits_turned = (own_a, own_b) == ((rank, rows), (columns, rank))
    turned = _is_turned(target, is_stacked, fits_turned, square=rows == columns)
    outputs, inputs = (columns, rows) if turned else (rows, columns)
    for part, expected in ((A, (rank, inputs)), (B, (outputs, rank))):
        if entry.parts[part].shape != expected:
            raise target.misfit(part, expected)
    if is_stacked:
        a, b = _unstacked(target, shape[0])
    if turned:
        a, b = b.transposed(), a.transposed()
    if is_stacked and (experts := target.stored.experts):
        a = a.narrow(0, experts.start, experts.stop)
    return BlockUpdate(target, shape, turned, (a, target.in_block(b)))


def bias_update(target: Target, whole: Shape) -> BlockUpdate:
    """For a bias of shape `whole`, which is seen as a matrix of one column."""
    return BlockUpdate(target, (*target.entry_shape(whole), 1), turned=False)


def _unpaired(target: Target, shape: Shape) -> BlockUpdate:
    if len(shape) != 2 + target.per_expert:
        raise AdapterError(
            f"{target.adapter.name} adapts {target.stored.label()}, of shape {list(shape)}, but its kind is only "
            "supported on matrices, not on convolutions or whole stacks of experts. Merge it with PEFT"
        )
    return BlockUpdate(target, shape, _is_turned(target, is_stacked=False, fits_turned=True, square=False))


def _is_turned(target: Target, is_stacked: bool, fits_turned: bool, square: bool) -> bool:
    if target.entry.outputs_are_columns is not None:
        return target.entry.outputs_are_columns != target.stored.info.transposed
    if target.entry.is_embedding:
        return True
    if is_stacked:
        return _square_stack_is_turned(target) if square and fits_turned else fits_turned
    # PEFT goes by the layer's class, whatever fan_in_fan_out says, and so does a family.
    return not _is_oriented(target) and target.adapter.config.fan_in_fan_out and fits_turned


def _is_oriented(target: Target) -> bool:
    """Whether the module is known to be [out, in], rather than in whatever order it was stored."""
    return target.stored.info.transposed or (target.adapter.has_family and target.stored.axes is not None)


def _square_stack_is_turned(target: Target) -> bool:
    stored, config = target.stored, target.adapter.config
    model = stored.names.checkpoint.config
    if stored.info.transposed and not (model and model.model_type in UNMARKED_TRANSPOSED_EXPERTS):
        return False
    if config.orients_experts is False:
        return not stored.info.transposed
    if config.orients_experts and stored.is_stack:
        return stored.info.transposed
    remedy = "Set peft_version to the version that trained it" if stored.is_stack else "Declare the model's family"
    raise AdapterError(
        f"{target.entry.name} in {target.adapter.name} is square for each expert, and PEFT has saved such factors "
        f"in both orientations (peft_version is {config.peft_version!r}). {remedy}, or merge it with PEFT"
    )


def _unstacked(target: Target, experts: int) -> tuple[Lazy, Lazy]:
    """Expert e has the e-th block of A's rows, but every `experts`-th column of B, from the e-th on."""
    a, b, rank = target.part(A), target.part(B), target.entry.rank
    return reshape(a, (experts, rank, a.shape[1])), reshape(b, (b.shape[0], rank, experts)).permuted((2, 0, 1))
