"""Declaring one output, and the stored tensors that it is made from."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from types import UnionType
from typing import TYPE_CHECKING

import torch

from weightlib.errors import DeclarationError, QuantError
from weightlib.splits import Dim, Experts
from weightlib.splits.fused import Axis
from weightlib.weights.contents import Plain, is_ordinary_float
from weightlib.weights.module import Leaf

if TYPE_CHECKING:
    from weightlib.options import LoadConfig
    from weightlib.weights.stored import StoredModule

Combine = Callable[[list[torch.Tensor]], torch.Tensor]
_SCALES = ("weight_scale", "weight_scale_inv", "scales")


@dataclass(frozen=True)
class CkptWeightInfo:
    """A stored tensor. Its name may hold `{i}` (the layer), `{i_1}` (the layer plus 1) and `{expert_id}`.

    Private: `spellings`, `ties`.
    """

    #: One name, or alternative spellings of which a checkpoint uses one.
    name: str | Sequence[str]
    #: Makes the tensor from its pieces, in file order, when several files hold one under this name.
    merge_fun: Combine | None = None
    _: KW_ONLY
    optional: bool = False
    #: The last two axes are stored as [in, out].
    transposed: bool = False
    #: The files hold equal pieces along one axis, or equal copies. Unlike a `merge_fun`, this reads only the share.
    in_pieces: bool = False
    #: Another stored tensor with the same values, which stands in when this one is absent.
    tied_to: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) or (self.name and _is_list_of(self.name, str))):
            raise DeclarationError(f"a CkptWeightInfo needs a name, or a list of spellings, not {self.name!r}")

    @property
    def spellings(self) -> Sequence[str]:
        return (self.name,) if isinstance(self.name, str) else self.name

    @property
    def ties(self) -> Sequence[str]:
        return (self.tied_to,) if isinstance(self.tied_to, str) else self.tied_to


@dataclass(eq=False, repr=False)
class AtomicWeight(Leaf):
    """One output, made from stored tensors whose rows are joined in order.

    Private: `read`, `stored_as`, `is_opaque`.
    """

    #: The output's name, which may hold `{i}` and `{i_1}`.
    name: str
    weights: Sequence[CkptWeightInfo]
    #: Makes the output from the whole stored tensors, in place of joining their rows.
    process_fun: Combine | None = None
    _: KW_ONLY
    #: For each axis: how it is split, a size for one that stays whole, or `None` for whole and of any size.
    split: Sequence[Axis | int | None] | None = None
    #: Cuts the whole output, in place of `split`.
    split_func: Callable[[torch.Tensor, "LoadConfig"], torch.Tensor] | None = None
    #: Other sets of tensors that a checkpoint may hold in place of `weights`, such as stacked experts.
    alternatives: Sequence[Sequence[CkptWeightInfo]] = ()
    #: The `dtype` option does not apply.
    keep_dtype: bool = False
    #: The `quantize` option applies, if this is a matrix.
    quantizable: bool = True
    #: For a bias: its linear's input dimension, which `bias_on_rank0` looks at.
    summed_over: Dim | None = None

    def __post_init__(self) -> None:
        if not self.weights or not _is_list_of(self.weights, CkptWeightInfo):
            raise DeclarationError(f"{self.name} must be declared with a list of one or more CkptWeightInfo")
        if self.split is not None and not _is_list_of(self.split, Axis | int | None):
            raise DeclarationError(f"the split of {self.name} must have an entry for each axis, such as (None, Even())")
        if self.split is not None and self.split_func is not None:
            raise DeclarationError(f"{self.name} is declared with both split and split_func: keep one")

    @property
    def declaration(self) -> "AtomicWeight":
        return self

    @property
    def is_matrix(self) -> bool:
        """Whether this is, or for all that its declaration says may be, a matrix or a stack of experts' matrices."""
        if self.split is None:
            return all(name.endswith("weight") for info in self.weights for name in info.spellings)
        return sum(not isinstance(axis, Experts) for axis in self.split) == 2

    @property
    def is_opaque(self) -> bool:
        """Whether a callable needs whole tensors."""
        merged = any(info.merge_fun for infos in (self.weights, *self.alternatives) for info in infos)
        return merged or self.process_fun is not None or self.split_func is not None

    def read(self, stored: "StoredModule") -> Plain:
        values = stored.require("weight")
        self._refuse_packed(stored, values.dtype)
        return Plain(stored.oriented(values), values.dtype)

    def _refuse_packed(self, stored: "StoredModule", dtype: torch.dtype) -> None:
        if not is_ordinary_float(dtype) and self._would_misread(stored, dtype):
            raise QuantError(
                f"{stored.label()} is stored as {dtype}, which no known quantization format claims here, "
                "and a bare cast would give wrong weights. Add the model's quantization_config to its config.json, "
                "or pass a QuantConfig to WeightModule.create"
            )

    def _would_misread(self, stored: "StoredModule", dtype: torch.dtype) -> bool:
        """Integer buffers pass; what looks like a quantized weight does not."""
        last = stored.template.rpartition(".")[2]
        looks_packed = "weight" in last or last.endswith("_blocks") or any(map(stored.has, _SCALES))
        return bool(self.split) or dtype.is_floating_point or looks_packed


class AsStored(AtomicWeight):
    """A tensor that no family declares, passed through under its own name."""

    def _would_misread(self, stored: "StoredModule", dtype: torch.dtype) -> bool:
        options = stored.options
        changes_values = options.dtype or options.dequantize or options.quantize or options.lora is not None
        return bool(changes_values) and super()._would_misread(stored, dtype)


def _is_list_of(items: object, kind: type | UnionType) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)
