"""The tensor that an engine is handed in place of a stored one."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

from weightlib.errors import DeclarationError
from weightlib.integrations.tracing.layout import Layout, is_dense
from weightlib.integrations.tracing.unread import Unread

if TYPE_CHECKING:
    from weightlib.integrations.tracing.tracer import Tracer

#: The methods that reach a tensor's memory without an operator, which a dispatch mode does not see.
RAW_ACCESS = (
    "__array__",
    "__deepcopy__",
    "__dlpack__",
    "__reduce_ex__",
    "__repr__",
    "_typed_storage",
    "apply_",
    "data_ptr",
    "numpy",
    "share_memory_",
    "storage",
    "tolist",
    "untyped_storage",
)
_make_wrapper: Any = torch.Tensor._make_wrapper_subclass


@dataclass(eq=False, slots=True)
class Backing:
    """The storage that a placeholder shares with its views."""

    tracer: "Tracer"
    #: The stored tensor that it comes from.
    name: str
    unread: Unread
    nbytes: int
    device: torch.device
    #: Set once the values were needed. From then on it counts instead of `unread`, as it may be changed.
    real: torch.Tensor | None = None


class Placeholder(torch.Tensor):
    """A meta tensor that names a real device, so that an engine takes the branches it takes for real data."""

    place: Layout
    backing: Backing

    @property
    def meta(self) -> torch.Tensor:
        """A new meta tensor of the same layout."""
        return self.place.meta(self.backing.nbytes)

    # Loaders ask for these a dozen times a tensor, and each of torch's own getters goes through the function mode.
    shape = property(lambda self: torch.Size(self.place.shape))
    ndim = property(lambda self: len(self.place.shape))
    dtype = property(attrgetter("place.dtype"))
    device = property(attrgetter("backing.device"))

    def numel(self) -> int:
        return prod(self.place.shape)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only where the tracer's modes are not active: after the load, or in a thread that escaped them."""
        kwargs = kwargs or {}
        tracer = next(t for t in tensors_in(args, kwargs) if isinstance(t, Placeholder)).backing.tracer
        tracer.finish()
        return tracer.dispatch(func, args, kwargs)


def make_placeholder(place: Layout, backing: Backing) -> Placeholder:
    shape, strides, offset, dtype = place
    made: Placeholder = _make_wrapper(Placeholder, shape, strides, offset, None, dtype, torch.strided, backing.device)
    made.place, made.backing = place, backing
    # Native code that takes the address must fail, not follow a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(made)
    return made


def placeholders_for(views: Any, backing: Backing) -> Any:
    """`views` is a layout, or a list or tuple of them."""
    if type(views) is Layout:
        return make_placeholder(views, backing)
    return type(views)([make_placeholder(view, backing) for view in views])


def layouts_of(views: Any) -> Any:
    return Layout.of(views) if isinstance(views, torch.Tensor) else type(views)(map(Layout.of, views))


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments, which nest one level at most."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def lacks_memory(tensor: torch.Tensor) -> bool:
    """Whether an ordinary tensor has been given a placeholder's storage."""
    try:
        return is_dense(tensor) and tensor.numel() > 0 and not tensor.data_ptr()
    except RuntimeError:
        return True


def other_memory(tensor: Placeholder) -> DeclarationError:
    return DeclarationError(
        f"the engine gives the loaded tensor {tensor.backing.name} other memory, which cannot be traced. "
        "Load with trace=False"
    )


def _on_real_tensor(method: str) -> Callable[..., Any]:
    def call(self: Placeholder, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.backing.tracer.real(self, method), method)(*args, **kwargs)

    return call


for _method in RAW_ACCESS:
    setattr(Placeholder, _method, _on_real_tensor(_method))
