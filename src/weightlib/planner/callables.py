"""Weights with a `merge_fun`, `process_fun` or split function: whole tensors are read, and sharded afterwards."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from weightlib.checkpoint import ModelConfig, StoredTensor
from weightlib.errors import DeclarationError, Problems, QuantError, running
from weightlib.lazy.tensor import Lazy, in_memory, stack
from weightlib.options import LoadConfig
from weightlib.planner import layouts
from weightlib.planner.binding import Bound, BoundModule, bound_module, locate
from weightlib.planner.outputs import Output
from weightlib.runtime.executor import Executor
from weightlib.splits import Dim, Experts, Mesh
from weightlib.weights.contents import Packed, Plain, is_ordinary_float
from weightlib.weights.declaration import CkptWeightInfo, Declaration
from weightlib.weights.module import Leaf
from weightlib.weights.names import Names, fill_layer
from weightlib.weights.quantizer import Quantizer
from weightlib.weights.split_functions import KeywordSplit, SplitFunction
from weightlib.weights.stored import StoredModule, matches

_CPU = torch.device("cpu")


class CallableInput(NamedTuple):
    """One stored tensor, or one expert's."""

    stored: StoredModule
    #: Its value, or its pieces for a `merge_fun`.
    pieces: Sequence[Lazy]
    #: An adapter's tensors, which can be merged only into what the `merge_fun` makes of several pieces.
    adapter_tensors: Sequence[Lazy] = ()


class CallableWeight(NamedTuple):
    name: str
    #: The weight in its variants, but for the `quantizer`, which waits for what the functions return.
    leaf: Leaf
    quantizer: Quantizer | None
    layer: int | None
    #: For each stored module: its input, or each expert's.
    inputs: Sequence[tuple[StoredModule, Sequence[CallableInput]]]
    checks: Sequence[Lazy]
    #: Stands for the result, which is stored nowhere.
    result: StoredModule
    config: ModelConfig | None
    stack: str
    #: Set by the planner, once every dimension's alignment is known.
    mesh: Mesh = Mesh()
    #: A hook gets its outputs as they are declared, whatever the layout.
    is_hooked: bool = False

    @property
    def declaration(self) -> Declaration:
        return self.leaf.declaration

    @property
    def text_layer(self) -> int | None:
        return Bound(self.name, self.declaration, self.layer, (), self.stack).text_layer

    @property
    def names(self) -> list[str]:
        """As declared. Only `run` can tell what its outputs are called."""
        return [self.name]

    @property
    def values(self) -> list[Lazy]:
        each = (one for _, experts in self.inputs for one in experts)
        return [value for one in each for value in (*one.pieces, *one.adapter_tensors)]

    def run(self, values: Sequence[Lazy], executor: Executor) -> list[Output]:
        """Read `values` whole, run the callables on them, and describe the rank's share of what they return."""
        remaining = iter(executor.tensors(values, _CPU))
        wholes = [(stored, [self._whole(one, remaining, executor) for one in each]) for stored, each in self.inputs]
        result, mesh = self.result, self.mesh
        if (made := self._made(wholes)) is not None:
            is_stack = made.ndim == 3 and any(stored.is_stack for stored, _ in wholes)
            if self.quantizer and is_stack and result.axes is None:
                # Each expert is quantized on its own, and the functions have already placed them.
                result, mesh = replace(result, axes=(Experts(), Dim(), Dim())), Mesh()
            wholes = [(result, [made])]
        parts = [[self._part(stored, tensors)] for stored, tensors in wholes]
        layer = self.layer if result is self.result else None
        lay_out = layouts.fused if self.is_hooked else layouts.lay_out
        laid_out = lay_out(Bound(self.name, self.declaration, layer, parts, self.stack), mesh, result.options)
        return [output._replace(made_by=self.name) for output in laid_out.outputs]

    def _whole(self, one: CallableInput, remaining: Iterator[torch.Tensor], executor: Executor) -> torch.Tensor:
        info = one.stored.info
        tensors = [next(remaining) for _ in (*one.pieces, *one.adapter_tensors)][: len(one.pieces)]
        tensors = [tensor.to(_widened(tensor.dtype, self.declaration.data_type)) for tensor in tensors]
        if info.merge_fun is None:
            return tensors[0]
        merged = tensor_from("merge_fun", self.name, info.merge_fun, tensors)
        if one.adapter_tensors:
            merged = executor.tensors([_as_stored(self.leaf, _holding(one.stored, merged), [])], _CPU)[0]
        return merged.mT if info.transposed else merged

    def _made(self, wholes: Sequence[tuple[StoredModule, Sequence[torch.Tensor]]]) -> torch.Tensor | None:
        """What the `process_fun` and the split function make of the stored tensors. `None` if there is neither."""
        process, split = self.declaration.process_fun, self.declaration.splitter
        made = None
        if process:
            made = tensor_from("process_fun", self.name, process, [t for _, tensors in wholes for t in tensors])
        if split is None:
            return made
        if made is None:
            stacks = [tensors[0] if stored.experts is None else torch.stack([*tensors]) for stored, tensors in wholes]
            made = stacks[0] if len(stacks) == 1 else torch.cat(stacks, int(wholes[0][0].is_stack))
        return split_share(split, made, self.result.options, self.config, "split_func", self.name)

    def _part(self, stored: StoredModule, tensors: Sequence[torch.Tensor]) -> BoundModule:
        constants = [Lazy.constant(tensor, self.name) for tensor in tensors]
        value = constants[0] if stored.experts is None else stack(constants)
        if stored.shape and not matches(value.shape, stored.shape):
            raise stored.misshapen("weight", value.shape, stored.shape)
        content: Plain | Packed = Plain(value, value.dtype)
        return bound_module(stored, self.quantizer.quantized(content, stored) if self.quantizer else content)


def bind_callables(
    leaf: Leaf, names: Names, options: LoadConfig, layer: int | None, stack: str, config: ModelConfig | None
) -> CallableWeight | None:
    """`None` if the weight is optional and absent."""
    name, declaration = fill_layer(leaf.name, layer), leaf.declaration
    quantizer = leaf if isinstance(leaf, Quantizer) else None
    leaf = quantizer.info if quantizer else leaf
    inputs: list[tuple[StoredModule, Sequence[CallableInput]]] = []
    checks: list[Lazy] = []
    problems = Problems()
    for stored in locate(leaf, names, options, layer):
        with problems.collect():
            each = stored.each_expert() if stored.experts else [stored]
            inputs.append((stored, [_input(leaf, one, checks) for one in each]))
    problems.raise_any()
    if declaration.weights and not inputs:
        return None
    result = StoredModule(names, options, CkptWeightInfo(name), name, declaration.axes)
    return CallableWeight(name, leaf, quantizer, layer, inputs, checks, result, config, stack)


def split_share(
    split: KeywordSplit | SplitFunction,
    tensor: torch.Tensor,
    options: LoadConfig,
    config: ModelConfig | None,
    function: str,
    name: str,
) -> torch.Tensor:
    if isinstance(split, KeywordSplit):
        return tensor_from(function, name, split.call, tensor, options, config, f"the {function} of {name}")
    return tensor_from(function, name, split, tensor, options)


def tensor_from(function: str, name: str, call: Callable[..., object], *arguments: Any) -> torch.Tensor:
    """Call what the weight `name` declares as its `function`."""
    with running(function, name):
        value = call(*arguments)
    if not isinstance(value, torch.Tensor):
        raise DeclarationError(f"the {function} of {name} returned a {type(value).__name__}, not a tensor")
    return value.detach()


def _input(leaf: Leaf, stored: StoredModule, checks: list[Lazy]) -> CallableInput:
    if stored.info.merge_fun is None:
        return CallableInput(stored, [_plain(leaf, stored, checks)])
    if stored.label() not in stored.names.checkpoint.pieces:
        # The one piece is the stored tensor, so adapters and formats come first, whatever the function does to it.
        return CallableInput(stored, [_as_stored(leaf, stored, checks)])
    return CallableInput(stored, leaf.pieces(stored), leaf.applied_later(stored))


def _as_stored(leaf: Leaf, stored: StoredModule, checks: list[Lazy]) -> Lazy:
    """In stored order, and of any shape, since the declared one is that of what the `merge_fun` returns."""
    open_axes = (Experts(), Dim(), Dim()) if stored.is_stack and stored.experts is None else None
    header = stored.header()
    value = _plain(leaf, replace(stored, axes=open_axes if header and len(header.shape) == 3 else None), checks)
    return value.transposed() if stored.info.transposed else value


def _plain(leaf: Leaf, stored: StoredModule, checks: list[Lazy]) -> Lazy:
    content, declaration = leaf.read(stored), leaf.declaration
    if not isinstance(content, Plain):
        raise QuantError(
            f"{fill_layer(leaf.name, stored.layer)} has a merge_fun, process_fun or split_func, which cannot work on "
            "packed data: pass dequantize=True or quantize=, or declare its `split`"
        )
    checks += content.checks
    dtype = content.dtype
    is_quantized = stored.options.quantize and Quantizer._can_wrap(leaf)
    if content.values.dtype != dtype and not is_quantized:
        # Merged or dequantized values are rounded once, as they would be with no callables.
        dtype = _widened(dtype, declaration.output_dtype(stored.options, dtype))
    value = content.values.to(dtype)
    return value if stored.experts is None else value.element(0)


def _widened(dtype: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    is_float = wanted is not None and is_ordinary_float(dtype) and is_ordinary_float(wanted)
    return torch.promote_types(dtype, wanted) if wanted and is_float else dtype


def _holding(stored: StoredModule, tensor: torch.Tensor) -> StoredModule:
    """`stored`, in a checkpoint that has `tensor` in place of its pieces."""
    name, names = stored.label(), stored.names
    tensors = cast(dict[str, StoredTensor], ChainMap({name: in_memory(tensor, name)}, names.tensors))
    return replace(stored, names=Names(replace(names.checkpoint, tensors=tensors), names.root))
