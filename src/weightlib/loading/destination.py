"""The one protocol for writing into live tensors.

Take the lock; open and check everything; write; name what a failure left stale; bump the tensors' versions.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

import torch

from weightlib.errors import ConfigError, StaleWeightsError, WeightlibError, at_resource_limits, stale_note
from weightlib.lazy.sources import sources, unaliased
from weightlib.lazy.steps import discarded
from weightlib.lazy.storage import Storage
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.loading.locks import locked
from weightlib.loading.pickling import picklable
from weightlib.runtime.devices import CPU
from weightlib.runtime.executor import Executor
from weightlib.runtime.memory import allocate

#: A part of a tensor: its corner and its sizes.
Region: TypeAlias = tuple[Shape, ...]
WHOLE: Region = ()


class Write(NamedTuple):
    """Values for a named tensor. `value` has as many elements as the tensor, and patches only for `region`."""

    name: str
    value: Lazy
    region: Region = WHOLE


class Destination:
    """Tensors that a program may be using. Tied names map to one tensor object."""

    def __init__(self, tensors: dict[str, torch.Tensor], wrappers: Mapping[str, torch.Tensor] | None = None) -> None:
        """`wrappers` has what the program holds in place of a tensor, such as its DTensor."""
        self.tensors = tensors
        self._wrappers = wrappers or {}
        #: By name: the parts that a failed update may have written. One that succeeds must rewrite them.
        self.stale: dict[str, set[Region]] = {}
        #: The names that the update under way has written, or `None` outside one.
        self._written: set[str] | None = None

    @contextmanager
    def updating(self) -> Iterator[None]:
        """The other methods must be called inside this block."""
        with self.unchanging():
            written: set[str] = set()
            self._written = written
            try:
                with at_resource_limits():
                    yield
            except BaseException as error:
                if not written:
                    raise
                self._raise_stale(error)
            else:
                self.stale.clear()
            finally:
                self._written = None
                # Reads go straight to memory, where autograd and caches that are keyed by version do not see them.
                wrappers = [self._wrappers[name] for name in written if name in self._wrappers]
                torch.autograd.graph.increment_version([*(self.tensors[name] for name in written), *wrappers])

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """No update writes to the tensors during this block."""
        with locked(self._lock_keys):
            if self._written is not None:
                raise ConfigError("these weights are being updated by this very thread: let that update finish first")
            yield

    def reserve(self, names: Iterable[str]) -> None:
        """Make sure that these tensors have memory to be written to, as live ones do."""

    def check(self, checks: Sequence[Lazy], values: Iterable[Lazy], executor: Executor) -> None:
        """Try all that can fail before the first write: fetching the files of `values`, and the `checks` of data."""
        places = {id(tensor.storage): tensor.storage for value in values for tensor in sources(value)}
        executor.prepare([file for file in places.values() if isinstance(file, Storage)])
        executor.fill(list(map(_where_its_data_is, checks)))

    def write(
        self, writes: Sequence[Write], executor: Executor, others: Sequence[tuple[Lazy, torch.Tensor]] = ()
    ) -> None:
        """`others` go to tensors that are not live, and are read together with the rest."""
        targets = [self.tensors[write.name] for write in writes]
        fills = [(w.value, _shaped(target, w.value)) for w, target in zip(writes, targets, strict=True)]
        fills += [(value, _shaped(target, value)) for value, target in others]
        if any(isinstance(tensor.storage, torch.Tensor) for value, _ in fills for tensor in sources(value)):
            own_copy = unaliased(targets)
            fills = [(own_copy(value), target) for value, target in fills]
        for write in writes:
            self.mark(write.name, write.region)
        executor.fill(fills)

    def mark(self, name: str, region: Region = WHOLE) -> None:
        """Call this before writing to a tensor in any other way than `write`."""
        assert self._written is not None
        self._written.add(name)
        self.stale.setdefault(name, set()).add(region)

    def __getstate__(self) -> dict[str, Any]:
        once = {id(tensor): picklable(tensor) for tensor in self.tensors.values()}
        tensors = {name: once[id(tensor)] for name, tensor in self.tensors.items()}
        return {"tensors": tensors, "stale": self.stale, "_wrappers": self._wrappers, "_written": None}

    @cached_property
    def _lock_keys(self) -> frozenset[Hashable]:
        return frozenset({id(self), *map(_memory_of, self.tensors.values())} - {None})

    def _raise_stale(self, error: BaseException) -> None:
        spoilt = {id(self.tensors[name]) for name in self.stale}
        stale = sorted(name for name, tensor in self.tensors.items() if id(tensor) in spoilt)
        if not isinstance(error, Exception):
            error.add_note(stale_note(stale))
            raise error
        if isinstance(error, WeightlibError):
            raise _stale_error(type(error), error.problems, stale) from error
        raise StaleWeightsError(". ".join([repr(error), *getattr(error, "__notes__", ())]), stale=stale) from error


def _where_its_data_is(check: Lazy) -> tuple[Lazy, torch.Tensor]:
    """A fill that runs a check, without fetching tensors from their device."""
    data = next((tensor.storage for tensor in sources(check)), None)
    device = data.device if isinstance(data, torch.Tensor) else CPU
    value = check if device == CPU else discarded(check)
    return value, allocate(value.shape, value.dtype, device)


def _shaped(target: torch.Tensor, value: Lazy) -> torch.Tensor:
    return target if target.shape == value.shape else target.view(value.shape)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is ordinary strided memory, rather than a subclass that wraps other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_nested or tensor.is_quantized)


def _memory_of(tensor: torch.Tensor) -> Hashable:
    return (tensor.device, address) if is_plain(tensor) and (address := tensor.untyped_storage().data_ptr()) else None


def _stale_error(cause: type, problems: Sequence[str], stale: Sequence[str]) -> StaleWeightsError:
    return _stale_class(cause)(*problems, stale=stale)


@cache
def _stale_class(cause: type) -> type[StaleWeightsError]:
    """It is also of its cause's class, so that a handler for that still catches it."""
    if issubclass(StaleWeightsError, cause) or issubclass(cause, StaleWeightsError):
        return StaleWeightsError
    pickled = {"__reduce__": lambda self: (_stale_error, (cause, self.problems, self.stale))}
    return type(StaleWeightsError.__name__, (StaleWeightsError, cause), pickled)
