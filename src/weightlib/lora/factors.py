"""Brings every kind of LoRA pair to one form: `scale * b @ a` is added to a block of a module."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from weightlib.errors import AdapterError
from weightlib.lazy.flags import is_within
from weightlib.lazy.geometry import IN, OUT, Along, elementwise
from weightlib.lazy.steps import Operand, Result, Step, reshape
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.lora.keys import A, B
from weightlib.lora.targets import Origin, Target
from weightlib.models.conventions import UNMARKED_TRANSPOSED_EXPERTS

_LARGEST_UPDATE = torch.finfo(torch.float32).max


class Update(NamedTuple):
    """One pair of factors. Both have a leading axis if the block is a stack of experts.

    Public: `step`, `added`, `scale`.
    """

    target: Target
    #: [rank, in] and [out, rank], for the module as [out, in].
    a: Lazy
    b: Lazy
    #: Without the adapter's weight.
    scale: float
    #: What PEFT calls the outputs are the module's columns, as in an embedding.
    turned: bool

    def step(
        self,
        label: str,
        function: Callable[..., torch.Tensor],
        values: Lazy,
        *more: Operand,
        reduces: tuple[int, ...] = (),
        any_device: bool = False,
    ) -> Lazy:
        """New values for the block, from `function(box, tile of values, tile of b, tile of a, *tiles of more)`.

        The tiles are CPU tensors, unless `any_device` lets them be on the load's device.
        """
        rank, matrix = self.target.entry.rank, elementwise(2)
        factors = [Operand(self.b, (Along(OUT), rank)), Operand(self.a, (rank, Along(IN)))]
        operands, results = [Operand(values, matrix), *factors, *more], [Result(accumulator(values.dtype), matrix)]
        label = f"{label} into {self.target.stored.label()}"
        shape, batch = values.shape[-2:], values.shape[:-2]
        return Step(label, shape, operands, results, function, reduces, batch, any_device).outputs()[0]

    def added(self, tile: torch.Tensor, b: torch.Tensor, a: torch.Tensor, weight: float = 1.0) -> torch.Tensor:
        """`tile + weight * scale * b @ a`, in at least float32."""
        return add_product(self.target.origin, weight * self.scale, tile, b, a)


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
    for tensor in tensors:
        if not tensor.is_cpu and is_within(tensor, _LARGEST_UPDATE):
            continue
        # A sum is the cheapest test. If only the sum overflows, the full one follows.
        if not math.isfinite(tensor.sum().item()) and not tensor.isfinite().all():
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


def update_of(target: Target, whole: Shape) -> Update:
    """The target's factors, checked against a module of shape `whole`."""
    entry, shape = target.entry, target.entry_shape(whole)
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
    return Update(target, a, target.in_block(b), entry.scale, turned)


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
