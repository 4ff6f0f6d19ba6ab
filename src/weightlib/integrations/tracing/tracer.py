"""Sees every operator that an engine's loader calls, and reads no more than its copies need."""

import threading
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

from weightlib.integrations.tracing.layout import Layout, contiguous, span_of
from weightlib.integrations.tracing.modes import unobserved, watching
from weightlib.integrations.tracing.placeholder import (
    Backing,
    Placeholder,
    layouts_of,
    make_placeholder,
    other_memory,
    placeholders_for,
    tensors_in,
)
from weightlib.integrations.tracing.unread import Cloned, Summed, Unread, planned_copy, read
from weightlib.integrations.tracing.writes import Writes
from weightlib.loading.destination import is_plain
from weightlib.planner.outputs import Output
from weightlib.runtime.convert import refuse_overflow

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
_ALLOCATIONS = {aten.empty, aten.empty_strided, aten.zeros, aten.ones, aten.full}
_CPU = torch.device("cpu")


class Tracer:
    """One load. Copies from placeholders become writes; any other use of one reads it, there and then."""

    def __init__(self, writes: Writes) -> None:
        self.writes = writes
        #: The stored tensors that a traced copy took from.
        self.traced: set[str] = set()
        #: The stored tensors that had to be real, each with the operator that needed it.
        self.fallbacks: dict[str, str] = {}
        #: The latest stored tensor that the engine was given, which a real tensor most likely comes from.
        self.latest = ""
        self.lock = threading.RLock()

    def placeholder(self, item: Output) -> Placeholder:
        value = item.value
        place = contiguous(item.shape, value.dtype)
        return make_placeholder(place, Backing(self, item.name, value, span_of(place)[1], _CPU))

    def watching(self) -> AbstractContextManager[None]:
        return watching(self)

    def finish(self) -> None:
        """Do the waiting writes. Later ones no longer wait."""
        with self.lock, unobserved():
            self.writes.finish()

    def real(self, tensor: Placeholder, reason: str) -> torch.Tensor:
        """The tensor that a placeholder stands for."""
        backing = tensor.backing
        with self.lock, unobserved():
            if backing.real is None:
                self.fallbacks.setdefault(backing.name, reason)
                backing.real = read(backing.name, backing.unread, backing.device, self.writes.executor)
            return tensor.place.on(backing.real)

    def expose(self, tensor: torch.Tensor) -> None:
        with self.lock, unobserved():
            self.writes.expose(tensor)

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.lock, torch._C.DisableTorchFunction():
            operator = func.overloadpacket
            if operator is aten.copy_ and isinstance(args[1], Placeholder):
                if self.copy(args[0], args[1]):
                    return args[0]
                with unobserved():
                    refuse_overflow(self.real(args[1], "copy_"), args[0].dtype, args[1].backing.name)
            if args and isinstance(args[0], Placeholder):
                result = self._derive(func, args[0], args[1:], kwargs)
                if result is not None:
                    return result
            elif operator in _VIEWS:
                return func(*args, **kwargs)
            elif operator in _FACTORIES or operator in _ALLOCATIONS:
                return self._adopted(func(*args, **kwargs))
            return self._run(func, args, kwargs)

    def copy(self, target: torch.Tensor, source: Placeholder) -> bool:
        """Take over `target.copy_(source)`, if it can be done exactly without reading the rest."""
        if not is_plain(target) or target.is_conj() or target.is_neg():
            return False
        backing, view, place = source.backing, source.place, Layout.of(target)
        if view.shape != place.shape:
            view = Layout.of(source.meta.expand(place.shape))
        with self.lock:
            if target.is_meta or 0 in place.shape:
                self.writes.note(target)
                return True
            fills = planned_copy(backing.unread, view, target, place) if backing.real is None else None
            if fills is None:
                return False
            self.writes.add(target, place, fills)
            self.traced.add(backing.name)
            return True

    def _adopted(self, tensor: torch.Tensor) -> torch.Tensor:
        self.writes.adopt(tensor)
        return tensor

    def _derive(self, func: Any, tensor: Placeholder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an operator on a placeholder, or `None` if that needs its values."""
        operator, place, backing = func.overloadpacket, tensor.place, tensor.backing
        if operator in _VIEWS:
            # Autograd wants a view to be of its base's kind.
            with torch.inference_mode(tensor.is_inference()):
                return placeholders_for(layouts_of(func(tensor.meta, *args, **kwargs)), backing)
        if operator in _VIEWS_IN_PLACE:
            tensor.place = Layout.of(func(tensor.meta, *args, **kwargs))
            with no_dispatch():
                func(tensor, *args, **kwargs)
            return tensor
        if torch.Tag.inplace_view in func.tags:
            raise other_memory(tensor)
        if operator in _FACTORIES:
            device = kwargs.get("device") or backing.device
            return self._adopted(func(tensor.meta, *args, **kwargs | {"device": device}))
        if backing.real is not None or 0 in place.shape:
            return None
        if operator in (aten.clone, aten._to_copy):
            return self._clone(tensor, **kwargs)
        if func is aten.sum.default and place.dtype == torch.uint8 and not any(kwargs.values()):
            return self._made_from(backing, Summed(backing.unread, place), contiguous((), torch.int64), backing.device)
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
        place = Layout.of(result)
        return self._made_from(backing, Cloned(backing.unread, tensor.place, place), place, device)

    def _made_from(self, parent: Backing, unread: Unread, place: Layout, device: torch.device) -> Placeholder:
        return make_placeholder(place, Backing(self, parent.name, unread, place.nbytes, device))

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
        self._check_cast(func.overloadpacket, args, kwargs)
        written = [args[n] if n < len(args) else kwargs.get(name) for n, name in _written_arguments(func)]
        if torch.Tag.inplace_view not in func.tags and not all(map(self.writes.note, tensors_in(tuple(written), {}))):
            return written[0] if func._schema.returns else None
        return func(*args, **kwargs)

    def _check_cast(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The engine's own casts of real tensors. One to a narrower type than float16 may be meant to saturate."""
        if operator is aten.copy_:
            source, dtype = args[1], args[0].dtype
        elif operator is aten._to_copy:
            source, dtype = args[0], kwargs.get("dtype")
        else:
            return
        if dtype == torch.float16 and isinstance(source, torch.Tensor) and is_plain(source):
            with unobserved():
                refuse_overflow(source, dtype, f"{self.latest}, or a tensor before it")


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(n, a.name) for n, a in arguments if a.alias_info is not None and a.alias_info.is_write]
