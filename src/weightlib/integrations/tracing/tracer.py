"""Sees every operator that an engine's loader calls, and reads no more than its copies need."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from weightlib.errors import DeclarationError
from weightlib.integrations.offer import Item
from weightlib.integrations.tracing.placeholder import RAW_ACCESS, Backing, Placeholder, tensors_in
from weightlib.integrations.tracing.unread import Cloned, planned_copy, read, view_like
from weightlib.integrations.tracing.writes import Writes, is_dense
from weightlib.runtime.executor import Executor

aten = torch.ops.aten

#: Operators whose result shares the elements of their first argument.
_VIEWS = {
    *(aten.alias, aten.detach, aten.view, aten._unsafe_view, aten._reshape_alias, aten.as_strided),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind, aten.unfold, aten.diagonal),
    *(aten.t, aten.transpose, aten.permute, aten.expand, aten.squeeze, aten.unsqueeze),
}
_VIEWS_IN_PLACE = {aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.as_strided_, aten.detach_}
#: Operators that make a new tensor without looking at any values.
_FACTORIES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
}
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_RAW_ACCESS = {getattr(torch.Tensor, name) for name in RAW_ACCESS}
_CPU = torch.device("cpu")


class Tracer:
    """One load. Copies from placeholders become writes; any other use of one reads it, there and then."""

    def __init__(self, destinations: Iterable[torch.Tensor], executor: Executor) -> None:
        self.writes = Writes(destinations, executor)
        #: The stored tensors that a traced copy took from.
        self.traced: set[str] = set()
        #: The stored tensors that had to be real, each with the operator that needed it.
        self.fallbacks: dict[str, str] = {}
        self._executor = executor
        self._lock = threading.RLock()
        self._finished = False

    def placeholder(self, item: Item) -> Placeholder:
        with _unobserved(), torch.inference_mode(False):
            meta = torch.empty(item.shape, dtype=item.value.dtype, device="meta")
            return Placeholder(meta, Backing(self, item.name, item.value, _CPU))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _Operators(self), _RawAccess(self):
            yield

    def finish(self) -> None:
        """Do the waiting writes. Later ones no longer wait."""
        with self._lock:
            if not self._finished:
                self._finished = True
                self.writes.finish()

    def real(self, tensor: Placeholder, reason: str) -> torch.Tensor:
        """The tensor that a placeholder stands for."""
        backing = tensor.backing
        with self._lock, _unobserved():
            if backing.real is None:
                self.fallbacks.setdefault(backing.name, reason)
                backing.real = read(backing.unread, backing.device, self._executor)
            return view_like(backing.real, tensor.meta)

    def expose(self, tensor: torch.Tensor) -> None:
        with self._lock, _unobserved():
            self.writes.expose(tensor)

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock, torch._C.DisableTorchFunction():
            operator = func.overloadpacket
            if operator is aten.copy_ and isinstance(args[1], Placeholder) and self._copy(args[0], args[1]):
                return args[0]
            if args and isinstance(args[0], Placeholder):
                result = self._derive(func, args[0], args[1:], kwargs)
                if result is not None:
                    return result
            elif operator in _VIEWS or operator in _FACTORIES:
                return func(*args, **kwargs)
            return self._run(func, args, kwargs)

    def _copy(self, target: torch.Tensor, source: Placeholder) -> bool:
        """Take over `target.copy_(source)`, if it can be done exactly without reading the rest."""
        if target.is_meta:
            target.copy_(source.meta)
            return True
        if source.backing.real is not None or not is_dense(target) or target.is_conj() or target.is_neg():
            return False
        view = source.meta if source.shape == target.shape else source.meta.expand(target.shape)
        if not target.numel():
            return True
        fills = planned_copy(source.backing.unread, view, target.detach())
        if fills is None:
            return False
        self.writes.add(target, fills)
        self.writes.note(target)
        self.traced.add(source.backing.name)
        return True

    def _derive(self, func: Any, tensor: Placeholder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an operator on a placeholder, or `None` if that needs its values."""
        operator, meta, backing = func.overloadpacket, tensor.meta, tensor.backing
        if operator in _VIEWS:
            # Autograd wants a view to be of its base's kind.
            with torch.inference_mode(tensor.is_inference()):
                result = func(meta, *args, **kwargs)
                if isinstance(result, torch.Tensor):
                    return Placeholder(result, backing)
                return [Placeholder(view, backing) for view in result]
        if operator in _VIEWS_IN_PLACE:
            func(meta, *args, **kwargs)
            with no_dispatch():
                func(tensor, *args, **kwargs)
            return tensor
        if torch.Tag.inplace_view in func.tags:
            raise _other_memory(tensor)
        if operator in _FACTORIES:
            return func(meta, *args, **kwargs | {"device": kwargs.get("device") or backing.device})
        if operator in (aten.clone, aten._to_copy) and backing.real is None and meta.numel():
            return self._clone(tensor, **kwargs)
        return None

    def _clone(self, tensor: Placeholder, device: torch.device | None = None, **how: Any) -> Any:
        if how.get("pin_memory") or how.get("layout") not in (None, torch.strided):
            return None
        meta, backing = tensor.meta, tensor.backing
        # Resolves "cuda" to the current device.
        device = torch.empty(0, device=device or backing.device).device
        result = aten._to_copy(meta, dtype=how.get("dtype"), memory_format=how.get("memory_format"))
        if device.type == "meta":
            return result
        unread = Cloned(backing.unread, meta.detach(), result.detach())
        return Placeholder(result, Backing(self, backing.name, unread, device))

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator for real, on tensors that hold what they would without tracing."""
        tensors = tensors_in(args, kwargs)
        if any(isinstance(tensor, Placeholder) for tensor in tensors):
            reason = func.overloadpacket.__name__
            args, kwargs = tree_map_only(Placeholder, lambda t: self.real(t, reason), (args, kwargs))
        for tensor in tensors:
            if torch.Tag.inplace_view in func.tags:
                self.writes.expose(tensor)
            self.writes.settle(tensor)
        for position, name in _written_arguments(func):
            for tensor in tensors_in((args[position] if position < len(args) else kwargs.get(name),), {}):
                self.writes.note(tensor)
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_composite(func):
            # In inference mode `narrow`, `reshape` and `to` arrive whole, not as views and copies.
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
        return self._tracer.dispatch(func, args, kwargs or {})


class _RawAccess(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RAW_ACCESS:
            self._tracer.expose(args[0])
        elif func == _SET_DATA and isinstance(args[0], Placeholder):
            raise _other_memory(args[0])
        elif func == _SET_DATA and isinstance(args[1], Placeholder):
            args = (args[0], self._tracer.real(args[1], "data"))
        return func(*args, **kwargs or {})


def _other_memory(tensor: Placeholder) -> DeclarationError:
    return DeclarationError(
        f"the engine gives the loaded tensor {tensor.backing.name} other memory, which cannot be traced. "
        "Load with trace=False"
    )


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@cache
def _is_composite(func: Any) -> bool:
    if func.namespace != "aten":
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), torch._C.DispatchKey.CompositeImplicitAutograd)


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(n, a.name) for n, a in arguments if a.alias_info is not None and a.alias_info.is_write]
