"""The tensors of an `nn.Module`: finding them, and putting values in their place."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from weightlib.checkpoint.wrappers import clean_name
from weightlib.errors import SplitError
from weightlib.lazy.tensor import Lazy
from weightlib.loading.destination import is_plain
from weightlib.splits import Selection


class Place(NamedTuple):
    name: str
    owner: nn.Module
    attribute: str


@dataclass(eq=False)
class Slot:
    """A parameter or buffer, with every place that holds it."""

    tensor: torch.Tensor
    places: list[Place] = field(default_factory=list)
    #: False for a buffer that state_dict() leaves out.
    persistent: bool = True

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def is_distributed(self) -> bool:
        return _is_dtensor(self.tensor)

    @property
    def local(self) -> torch.Tensor:
        """This process's own elements."""
        tensor: Any = self.tensor.detach()
        with torch.no_grad():
            return tensor.to_local() if _is_dtensor(tensor) else tensor  # type: ignore[no-any-return]

    def local_share(self, value: Lazy) -> Lazy:
        """The part of the full value that a DTensor's placements give this process."""
        tensor: Any = self.tensor
        if not _is_dtensor(tensor):
            return value
        coordinate = tensor.device_mesh.get_coordinate()
        if coordinate is None:
            return Lazy(tuple(self.local.shape), value.dtype, ())
        for placement, rank, size in zip(tensor.placements, coordinate, tensor.device_mesh.shape, strict=True):
            if placement.is_replicate():
                continue
            if placement.is_partial() or not hasattr(placement, "dim"):
                raise SplitError(f"{self.name} is a DTensor placed as {placement}: use Shard or Replicate")
            # FSDP over tensor parallelism shards each of `split_factor` pieces, in turn.
            ways = getattr(placement, "split_factor", 1)
            pieces = (chunk_of(range(value.shape[placement.dim]), n, ways) for n in range(ways))
            own = (chunk_of(piece, rank, size) for piece in pieces)
            value = value.take(placement.dim, Selection.join(Selection.span(r.start, r.stop) for r in own))
        if value.shape != self.local.shape:
            raise SplitError(
                f"{self.name} has the local shape {list(self.local.shape)}, but its placements {tensor.placements} "
                f"imply {list(value.shape)}: shard it as torch.chunk does"
            )
        return value

    def install(self, local: torch.Tensor, places: list[Place]) -> None:
        """Put a new tensor, of the old one's kind and with its attributes, in `places`."""
        old: Any = self.tensor
        new: Any = local
        with torch.inference_mode(False):
            if _is_dtensor(old):
                new = type(old).from_local(local, old.device_mesh, old.placements, shape=old.shape, stride=old.stride())
                new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            elif isinstance(old, nn.Parameter):
                # Not the subclass's constructor, whose arguments are unknown.
                new = torch.Tensor._make_subclass(type(old), local, old.requires_grad)
        if not _is_dtensor(old):
            new.__dict__.update(old.__dict__)
        for _, owner, attribute in places:
            held: dict[str, Any] = owner._parameters if attribute in owner._parameters else owner._buffers
            held[attribute] = new


def slots_of(module: nn.Module) -> dict[str, Slot]:
    """Every parameter and buffer by name. Tied names give the same slot."""
    by_tensor: dict[object, Slot] = {}
    slots: dict[str, Slot] = {}
    for place, tensor in _tensors(module):
        persistent = place.attribute not in place.owner._non_persistent_buffers_set
        slots[place.name] = by_tensor.setdefault(_identity(tensor), Slot(tensor, persistent=persistent))
        slots[place.name].places.append(place)
    # Building a transformers model on the meta device can undo its ties, but it still lists them.
    for name, other in (getattr(module, "all_tied_weights_keys", None) or {}).items():
        if name in slots and other in slots:
            _tie(slots, name, other)
    return slots


def _tie(slots: dict[str, Slot], name: str, other: str) -> None:
    """Make one slot of two, if neither has memory yet and they are alike."""
    slot, kept = slots[name], slots[other]
    alike = (slot.tensor.shape, slot.tensor.dtype) == (kept.tensor.shape, kept.tensor.dtype)
    distributed = _is_dtensor(slot.tensor) or _is_dtensor(kept.tensor)
    if slot is not kept and alike and not distributed and slot.local.is_meta and kept.local.is_meta:
        kept.places += slot.places
        slots.update((place.name, kept) for place in slot.places)


def _identity(tensor: torch.Tensor) -> object:
    """Equal for tensors that are tied, as one object or through `.data`."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _tensors(module: nn.Module) -> Iterator[tuple[Place, torch.Tensor]]:
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield Place(clean_name(f"{prefix}.{attribute}".lstrip(".")), owner, attribute), tensor


def _is_dtensor(tensor: torch.Tensor) -> bool:
    # Importing the module is slow, and no DTensor can exist until somebody else has.
    distributed = sys.modules.get("torch.distributed.tensor")
    return distributed is not None and isinstance(tensor, distributed.DTensor)


def chunk_of(whole: range, index: int, ways: int) -> range:
    """The indices that `torch.chunk` gives one of `ways` ranks."""
    size = -(-len(whole) // ways)
    return whole[index * size : (index + 1) * size]
