"""The two torch modes through which a tracer sees an engine.

The dispatch mode sees every operator, at 10 µs or more for each. The function mode sees the calls that reach memory
without an operator, and takes a short cut for the views and copies that make up nearly all of a loader's work.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch._C import DisableTorchFunction, _DisableTorchDispatch, _len_torch_dispatch_stack
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from weightlib.integrations.tracing.following import InheritedMode, following_threads
from weightlib.integrations.tracing.layout import Layout, holds_memory
from weightlib.integrations.tracing.placeholder import (
    RAW_ACCESS,
    Placeholder,
    layouts_of,
    other_memory,
    placeholders_for,
)

if TYPE_CHECKING:
    from weightlib.integrations.tracing.tracer import Tracer

#: Methods that give a view whatever the strides are, so long as no argument is a tensor or a list.
_VIEWS = (
    *("__getitem__", "narrow", "select", "view", "t", "transpose", "permute", "expand", "squeeze", "unsqueeze"),
    *("chunk", "split", "unbind", "detach"),
)
_NUMBER = frozenset({int})
_SCALARS = frozenset({int, type(None), type(...), torch.dtype, torch.Size})


@contextlib.contextmanager
def watching(tracer: "Tracer") -> Iterator[None]:
    """Show `tracer` what this thread does with tensors, and what the threads that it hands work to do."""
    with following_threads(), _Operators(tracer), _Calls(tracer):
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For weightlib's own work on real tensors."""
    with DisableTorchFunction(), _DisableTorchDispatch():
        yield


class _Operators(TorchDispatchMode):
    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_composite(func):
            # In inference mode `narrow`, `reshape` and `to` arrive whole, not as views and copies.
            with self.pushed():
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
        if Placeholder not in types and not all(map(holds_memory, types)):
            return NotImplemented  # A subclass such as torchao's passes the call on to the tensors inside it.
        return self._tracer.dispatch(func, args, kwargs or {})

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        """Unlike `with self`, this leaves torch's process-wide flags alone, so any thread may use it."""
        _push_mode(self)
        try:
            yield
        finally:
            _pop_mode()


class _Calls(InheritedMode):
    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if handler := _HANDLERS.get(func):
            return handler(self._tracer, func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def run_inherited(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _Operators(self._tracer).pushed(), _Calls(self._tracer):
            return work(*args, **kwargs)


def _view(tracer: "Tracer", func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A dispatch mode of the engine's own must see every call.
    if _len_torch_dispatch_stack() == 1:
        tensor, rest = args[0], args[1:]
        are_numbers = not kwargs and _NUMBER.issuperset(map(type, rest))
        if are_numbers or _are_indices((*rest, *kwargs.values())):
            if type(tensor) is Placeholder:
                views = (_cached_views if are_numbers else _views)(tensor.place, func, rest, **kwargs)
                return placeholders_for(views, tensor.backing)
            if holds_memory(tensor.__class__):
                with _DisableTorchDispatch():
                    return func(*args, **kwargs) if kwargs else func(*args)
    return func(*args, **kwargs)


def _views(place: Layout, func: Any, args: tuple[Any, ...], /, **kwargs: Any) -> Any:
    with unobserved():
        return layouts_of(func(place.meta(), *args, **kwargs))


_cached_views = lru_cache(maxsize=4096)(_views)


def _copy(tracer: "Tracer", func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 and type(args[1]) is Placeholder and _len_torch_dispatch_stack() == 1:
        with DisableTorchFunction(), _DisableTorchDispatch():
            if tracer.copy(args[0], args[1]):
                return args[0]
    return func(*args, **kwargs)


def _raw_access(tracer: "Tracer", func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tracer.expose(args[0])
    return func(*args, **kwargs)


def _set_data(tracer: "Tracer", func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, data = args
    if isinstance(tensor, Placeholder):
        raise other_memory(tensor)
    return func(tensor, tracer.real(data, "data") if isinstance(data, Placeholder) else data)


_DATA: Any = torch.Tensor.data
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch.Tensor, name): _view for name in _VIEWS},
    **{getattr(torch.Tensor, name): _raw_access for name in RAW_ACCESS},
    torch.Tensor.copy_: _copy,
    _DATA.__get__: _view,
    _DATA.__set__: _set_data,
}


def _are_indices(values: tuple[Any, ...]) -> bool:
    for value in values:
        kind = type(value)
        if kind is slice:
            value, kind = (value.start, value.stop, value.step), tuple
        if not (kind in _SCALARS or (kind is tuple and _are_indices(value) and tuple not in map(type, value))):
            return False
    return True


@cache
def _is_composite(func: Any) -> bool:
    if func.namespace != "aten":
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), torch._C.DispatchKey.CompositeImplicitAutograd)
