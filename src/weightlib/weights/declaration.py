"""What is declared of one output: the stored tensors that it is made from, and how its axes are sharded."""

import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from types import UnionType

import torch

from weightlib.errors import DeclarationError
from weightlib.options import LoadConfig
from weightlib.splits import Dim, Experts, Fused, Heads
from weightlib.splits.fused import Axis
from weightlib.weights.split_functions import KeywordSplit, SplitFunction, takes_two_arguments

Combine = Callable[[list[torch.Tensor]], torch.Tensor]
#: Router biases and decay rates. Rounding one that is stored in float32 changes which experts are chosen, or a state.
_STAYS_FLOAT32 = re.compile(r"(correction_bias|(^|\.)(expert_bias|router_bias|balancing_biases|[Aa]_log))$")
_FUNCTIONS = ("process_fun", "split_func", *(f"lora_{f}_{step}_func" for f in "ab" for step in ("process", "split")))


@dataclass(frozen=True)
class CkptWeightInfo:
    """A stored tensor. Its name may hold `{i}` (the layer), `{i_1}` (the layer plus 1) and `{expert_id}`.

    Private: `spellings`, `ties`, `in_stored_order`.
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

    def in_stored_order(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], *shape[:-3:-1]) if self.transposed else shape


@dataclass(eq=False, repr=False)
class Declaration:
    """What an `AtomicWeight` says of itself, which every variant around it shares."""

    #: The output's name, which may hold `{i}` and `{i_1}`.
    name: str
    weights: Sequence[CkptWeightInfo]
    #: Makes the output from the whole stored tensors, in place of joining their rows.
    #: With no `weights` it gets an empty list, and generates the output.
    process_fun: Combine | None = None
    #: The output's own dtype, whatever `dtype` and `quantize` say.
    data_type: torch.dtype | None = None
    _: KW_ONLY
    #: For each axis: how it is split, a size for one that stays whole, or `None` for whole and of any size.
    split: Sequence[Axis | int | None] | None = None
    #: Shards the whole output, in place of `split`.
    split_func: Callable[[torch.Tensor, LoadConfig], torch.Tensor] | None = None
    #: Other sets of tensors that a checkpoint may hold in place of `weights`, such as stacked experts.
    alternatives: Sequence[Sequence[CkptWeightInfo]] = ()
    #: The `dtype` option does not apply.
    keep_dtype: bool = False
    #: The `quantize` option applies, if this is a matrix.
    quantizable: bool = True
    #: For a bias: its linear's input dimension, which `bias_on_rank0` looks at.
    summed_over: Dim | None = None
    #: For a norm over a sharded dimension: its groups. `Share.reductions` names the ranks that share this rank's.
    reduced_over: Heads | None = None
    #: For `load_lora`: each makes one factor from a list with that of each stored tensor.
    lora_a_process_func: Combine | None = None
    lora_b_process_func: Combine | None = None
    #: For `load_lora`: each shards one whole factor, and is called as either kind of `split_func`.
    lora_a_split_func: SplitFunction | None = None
    lora_b_split_func: SplitFunction | None = None

    def __post_init__(self) -> None:
        if not _is_list_of(self.weights, CkptWeightInfo) or not (self.weights or self.process_fun):
            raise DeclarationError(
                f"{self.name} must be declared with a list of one or more CkptWeightInfo, "
                "or with an empty list and a process_fun that generates it"
            )
        if self.data_type is not None:
            if not isinstance(self.data_type, torch.dtype):
                raise DeclarationError(f"the data_type of {self.name} must be a torch.dtype, as torch.float32 is")
            self.keep_dtype, self.quantizable = True, False
        for function in _FUNCTIONS:
            if (given := getattr(self, function)) is not None and not callable(given):
                raise DeclarationError(f"the {function} of {self.name} must be a function, not {given!r:.80}")
        if self.split is not None and not _is_list_of(self.split, Axis | int | None):
            raise DeclarationError(f"the split of {self.name} must have an entry for each axis, such as (None, Even())")
        if self.split is not None and self.split_func is not None:
            raise DeclarationError(f"{self.name} is declared with both split and split_func: keep one")
        if self.split_func is not None:
            self._as_splitter(self.split_func)

    @property
    def is_matrix(self) -> bool:
        """Whether this is, or for all that its declaration says may be, a matrix or a stack of experts' matrices."""
        if self.split is None:
            names = [name for info in self.weights for name in info.spellings]
            return bool(names) and all(name.endswith("weight") for name in names)
        return sum(not isinstance(axis, Experts) for axis in self.split) == 2

    @property
    def has_callables(self) -> bool:
        """Whether a merge_fun, process_fun or split_func needs whole tensors."""
        merged = any(info.merge_fun for infos in (self.weights, *self.alternatives) for info in infos)
        return merged or self.process_fun is not None or self.splitter is not None

    @property
    def has_lora_functions(self) -> bool:
        return any(getattr(self, function) for function in _FUNCTIONS if function.startswith("lora"))

    @property
    def splitter(self) -> KeywordSplit | SplitFunction | None:
        """The split function, and how it is called."""
        return None if self.split_func is None else self._as_splitter(self.split_func)

    def keeps(self, stored: torch.dtype) -> bool:
        """Whether values that are stored in this dtype are out of the reach of the `dtype` option."""
        return self.keep_dtype or (stored == torch.float32 and _STAYS_FLOAT32.search(self.name) is not None)

    def output_dtype(self, options: LoadConfig, stored: torch.dtype) -> torch.dtype | None:
        """What ordinary floats are cast to."""
        return self.data_type or (None if options.dtype is None or self.keeps(stored) else options.dtype)

    def _as_splitter(self, function: SplitFunction) -> KeywordSplit | SplitFunction:
        if not takes_two_arguments(function):
            raise DeclarationError(
                f"the split_func of {self.name} must take the tensor and the LoadConfig. "
                "For one that takes t, tp, tp_rank and so on by keyword, use MMAtomicWeight"
            )
        return function

    @property
    def axes(self) -> tuple[Axis, ...] | None:
        """`split`, with a `Dim` for each axis that stays whole."""
        if self.split is None:
            return None
        return tuple([Dim(axis) if axis is None or isinstance(axis, int) else axis for axis in self.split])

    def stored_axes(self, infos: Sequence[CkptWeightInfo]) -> list[tuple[str, tuple[Axis, ...] | None]]:
        """For each stored tensor: the name of its segment, and its axes."""
        # A process_fun's split describes what it returns, not what it is given.
        axes = None if self.process_fun else self.axes
        at = int(bool(axes and isinstance(axes[0], Experts)))
        rows = axes[at] if axes and len(axes) > at else None
        if axes is None or not isinstance(rows, Fused) or len(infos) == 1:
            return [("", axes)] * len(infos)
        if len(rows.parts) != len(infos):
            raise DeclarationError(
                f"{self.name} has {len(infos)} stored tensors for the segments {list(rows.parts)}: "
                "give one for each segment, or one for all"
            )
        return [(name, (*axes[:at], part, *axes[at + 1 :])) for name, part in rows.parts.items()]


def _is_list_of(items: object, kind: type | UnionType) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)
