"""The root of the hierarchy, groups of weights, and the variants that wrap them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from weightlib.checkpoint import Source
from weightlib.errors import DeclarationError
from weightlib.lazy.tensor import Lazy
from weightlib.options import LoadConfig
from weightlib.registry import Registered, claimants, most_specific, registered
from weightlib.weights.contents import Packed, Plain
from weightlib.weights.declaration import Declaration
from weightlib.weights.stored import StoredModule

if TYPE_CHECKING:
    from weightlib.loading import declared_weights

#: Takes a module's name and its tensors by output name, on the device, and returns the tensors to keep.
PostProcess: TypeAlias = Callable[[str, dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]


class WeightModule:
    """A declared weight, a variant of one, or a group of them."""

    name: str

    @staticmethod
    def create(info: "WeightModule", quant: object = None) -> "WeightModule":
        """`info`, with each weight in it wrapped in the variant that supports `quant`, if there is one.

        `quant` is a `QuantConfig`, or whatever a plugin's variants recognize. Adapters go to `load`, as an option.
        """
        if not isinstance(info, WeightModule):
            raise DeclarationError(f"create takes one weight, not a {type(info).__name__}: use a CompositeWeight")
        if quant is None:
            return info
        variants = registered(quant._root() if isinstance(quant, Selector) else Variant)
        return info._map(lambda leaf: _wrap(leaf, quant, variants))

    def get_components(self) -> list["Leaf"]:
        """The single weights in this one, in order."""
        raise NotImplementedError

    def load(
        self,
        checkpoint: Source,
        layer_id: int | None = None,
        device: torch.device | str | None = None,
        load_config: LoadConfig | None = None,
        *,
        post_process: PostProcess | None = None,
    ) -> dict[str, torch.Tensor]:
        """This rank's share of each weight, under its declared name and fused as declared."""
        # Late, since the loader is built on this hierarchy.
        from weightlib.loading import declared_weights

        return declared_weights.load(self, checkpoint, layer_id, device, load_config, post_process)

    def load_lora(
        self,
        checkpoint: Source,
        layer_id: int | None,
        device: torch.device | str | None,
        load_config: LoadConfig | None,
        lora_name: str,
    ) -> "declared_weights.LoraShare":
        """This rank's share of a named adapter's factors, unmerged. No base weight is read."""
        from weightlib.loading import declared_weights

        return declared_weights.load_lora(self, checkpoint, layer_id, device, load_config, lora_name)

    def _postprocess(
        self, tensor: dict[str, torch.Tensor], device: torch.device, load_config: LoadConfig
    ) -> Mapping[str, torch.Tensor]:
        """A subclass's last word on this rank's tensors, by declared name, on the device, wherever it is loaded."""
        return tensor

    def _map(self, change: Callable[["Leaf"], "Leaf"]) -> "WeightModule":
        raise NotImplementedError

    def _inner(self) -> Sequence["WeightModule"]:
        return ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class CompositeWeight(WeightModule):
    """A named group of weights, such as an attention block. Groups nest, and do not change their weights' names."""

    weights: tuple[WeightModule, ...]
    _keys: tuple[str, ...] = ()

    def __init__(self, name: str, weights: Iterable[WeightModule] | Mapping[str, WeightModule]) -> None:
        self.name = name
        self._hold(weights)

    @property
    def sub_weights(self) -> Mapping[str, WeightModule]:
        """Its `weights` by name, or under the keys that they were given with. Assign to it to replace them."""
        keys = self._keys if len(self._keys) == len(self.weights) else [weight.name for weight in self.weights]
        return MappingProxyType(dict(zip(keys, self.weights, strict=True)))

    @sub_weights.setter
    def sub_weights(self, weights: Iterable[WeightModule] | Mapping[str, WeightModule]) -> None:
        self._hold(weights)

    def _hold(self, weights: Iterable[WeightModule] | Mapping[str, WeightModule]) -> None:
        listed = weights.values() if isinstance(weights, Mapping) else weights
        self.weights = tuple(listed) if isinstance(listed, Iterable) else ()
        self._keys = tuple(weights) if isinstance(weights, Mapping) else ()
        if not isinstance(listed, Iterable) or not all(isinstance(weight, WeightModule) for weight in self.weights):
            raise DeclarationError(f"the group {getattr(self, 'name', '')} must be declared with a list of weights")

    def _inner(self) -> Sequence[WeightModule]:
        return self.weights

    def get_components(self) -> list["Leaf"]:
        return [leaf for weight in self.weights for leaf in weight.get_components()]

    def _map(self, change: Callable[["Leaf"], "Leaf"]) -> WeightModule:
        weights = tuple(weight._map(change) for weight in self.weights)
        if weights == self.weights:
            return self
        changed = object.__new__(type(self))
        changed.__dict__.update(self.__dict__, weights=weights)
        return changed


class Leaf(WeightModule):
    """A single weight: a declaration, or a variant around one."""

    @property
    def declaration(self) -> Declaration:
        """The declaration under all variants."""
        raise NotImplementedError

    @property
    def stored_as(self) -> tuple[str, ...]:
        """The components, any of which shows that a checkpoint holds this weight."""
        return ("weight",)

    def read(self, stored: StoredModule) -> Plain | Packed:
        """Describe the whole of one of the weight's stored modules. Sharding and fusing come later."""
        raise NotImplementedError

    def pieces(self, stored: StoredModule) -> list[Lazy]:
        """In place of `read`, for a `merge_fun`: the stored tensor's piece in each file."""
        raise NotImplementedError

    def applied_later(self, stored: StoredModule) -> list[Lazy]:
        """Beside `pieces`: the other tensors that `read` will need, once the `merge_fun` has joined them."""
        return []

    def get_components(self) -> list["Leaf"]:
        return [self]

    def _map(self, change: Callable[["Leaf"], "Leaf"]) -> WeightModule:
        return change(self)


class Variant(Leaf, Registered):
    """A weight that wraps another and changes how it is read. Defining a subclass registers it."""

    #: The weight that it wraps, and what `create` was given.
    info: Leaf
    quant: Any

    def __init__(self, info: Leaf, quant: Any) -> None:
        self.info = info
        self.quant = quant
        self.name = info.name

    @classmethod
    def support(cls, quant: Any, info: Leaf) -> bool:
        """Whether this variant is the one for `info` under `quant`, which may be any object."""
        return False

    @classmethod
    def _can_wrap(cls, info: Leaf) -> bool:
        """What holds for every subclass, whatever its `support` says."""
        return True

    @property
    def declaration(self) -> Declaration:
        return self.info.declaration

    @property
    def stored_as(self) -> tuple[str, ...]:
        return self.info.stored_as

    def read(self, stored: StoredModule) -> Plain | Packed:
        return self.info.read(stored)

    def pieces(self, stored: StoredModule) -> list[Lazy]:
        return self.info.pieces(stored)

    def applied_later(self, stored: StoredModule) -> list[Lazy]:
        return self.info.applied_later(stored)

    def _inner(self) -> Sequence[WeightModule]:
        return (self.info,)


class Selector:
    """One of weightlib's own second arguments of `create`."""

    def _root(self) -> type[Variant]:
        """Only the variants below this are asked about it."""
        return Variant

    def _check_unclaimed(self, leaf: Leaf) -> None:
        """Raise if some variant should have wrapped `leaf`."""


def _wrap(leaf: Leaf, quant: object, variants: Sequence[type[Variant]]) -> Leaf:
    matches = [variant for variant in claimants(variants, "support", quant, leaf) if variant._can_wrap(leaf)]
    if matches:
        return most_specific(matches, leaf.name)(leaf, quant)
    if isinstance(quant, Selector):
        quant._check_unclaimed(leaf)
    return leaf
