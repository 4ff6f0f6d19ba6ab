"""What each sender says that it holds, and the one checkpoint that a receiver makes of it all."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import torch
from pydantic import BaseModel, ConfigDict

from weightlib.checkpoint import Checkpoint, ModelConfig, StoredTensor, limits
from weightlib.checkpoint.containers.safetensors_file import is_possible_shape
from weightlib.errors import CheckpointError, ConfigError, Problems
from weightlib.lazy.feed import PeerMemory
from weightlib.lazy.sources import Substitution, sources
from weightlib.lazy.steps import reshape
from weightlib.lazy.tensor import Lazy, Patch, Shape, covering, patchwork
from weightlib.lazy.tiling import Block, Cell, cells
from weightlib.lora.option import Adapter
from weightlib.options import LoadConfig
from weightlib.planner.model import bind_model
from weightlib.planner.resolving import plan_of, resolve_whole
from weightlib.splits import Run
from weightlib.sync.holdings import HeldTensor, Holdings
from weightlib.sync.pieces import Count, Counts, DTypeName, dtype_name, dtype_of
from weightlib.weights.contents import Packed, is_ordinary_float

#: A block's offset in its sender's `PeerMemory` is its number times this.
BLOCK_SPACING = 1 << 62
_NAME = "the senders' model"


#: Its number, its corner, its sizes, and its strides unless it is contiguous.
ListedBlock: TypeAlias = tuple[Count, Counts, Counts, Counts | None]
#: As `HeldTensor`. Plain tuples are validated far sooner, and a large trainer lists hundreds of thousands.
ListedTensor: TypeAlias = tuple[DTypeName, Counts, Counts, list[ListedBlock]]


class Catalog(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)

    tensors: dict[str, ListedTensor]
    config: dict[str, Any] | None
    adapters: list[tuple[dict[str, Any], dict[str, ListedTensor]]]
    quantized_to: str | None
    dtype: DTypeName | None
    delta: bool


def config_keys(config: ModelConfig, quantization: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A config as config.json would have it, with the settings that a format keeps in other files."""
    keys = config.raw or config.model_dump(exclude={"raw"}, exclude_none=True)
    if quantization := quantization or config.quantization_config:
        keys = keys | {"quantization_config": dict(quantization)}
    return keys


def publish(holdings: Holdings, dtype: torch.dtype | None, delta: bool) -> tuple[bytes, list[tuple[str, torch.Tensor]]]:
    """A sender's catalog, and the blocks that it numbers, each with its tensor's name. Tied tensors share theirs."""
    numbers: dict[object, int] = {}
    blocks: list[tuple[str, torch.Tensor]] = []

    def listed(name: str, held: HeldTensor) -> ListedTensor:
        entries: list[ListedBlock] = []
        for corner, view in held.blocks:
            key = (view.device, view.data_ptr(), view.dtype, view.shape, view.stride())
            if (number := numbers.setdefault(key, len(blocks))) == len(blocks):
                blocks.append((name, view))
            entries.append((number, corner, tuple(view.shape), None if view.is_contiguous() else view.stride()))
        return dtype_name(held.dtype), held.shape, held.laid_out, entries

    def all_listed(tensors: Mapping[str, HeldTensor]) -> dict[str, ListedTensor]:
        return {name: listed(name, held) for name, held in tensors.items()}

    catalog = {
        "tensors": all_listed(holdings.tensors),
        "config": holdings.config and {key: value for key, value in holdings.config.items() if key[:1] != "_"},
        "adapters": [(config, all_listed(tensors)) for config, tensors in holdings.adapters],
        "quantized_to": holdings.quantized_to,
        "dtype": dtype and dtype_name(dtype),
        "delta": delta,
    }
    return json.dumps(catalog, separators=(",", ":"), default=str).encode(), blocks


class Assembly:
    """Raises unless the senders agree, and hold every element of each tensor that they name."""

    def __init__(
        self, catalogs: Mapping[PeerMemory, Catalog], turn: int, name_ranks: Callable[[Sequence[int]], str]
    ) -> None:
        """Receivers of different `turn`s begin with different holders of what several hold."""
        self._catalogs, self._turn, self._name_ranks = catalogs, turn, name_ranks
        self._asked: Counter[int] = Counter()
        self._chosen: dict[object, int] = {}
        self._blocks: dict[object, StoredTensor] = {}

    def checkpoint(self) -> Checkpoint:
        config, dtype = self._agreed("config"), self._agreed("dtype")
        model = None if config is None else ModelConfig.from_dict(config, name="the senders' config")
        checkpoint = Checkpoint(_NAME, self._tensors(lambda catalog: catalog.tensors), model)
        if not checkpoint.tensors:
            raise CheckpointError(
                "the senders hold no tensors: pass Sender a model, its state_dict() or loaded Weights"
            )
        if dtype is not None:
            checkpoint = _cast(checkpoint, dtype_of(dtype))
        if adapters := self._adapters():
            checkpoint = _merged(checkpoint, adapters)
        return replace(checkpoint, quantized_to=self._agreed("quantized_to"))

    def _agreed(self, field: str) -> Any:
        """A rank without a config takes the others'."""
        stated = [(peer.rank, getattr(catalog, field)) for peer, catalog in self._catalogs.items()]
        stated = [(rank, value) for rank, value in stated if value is not None or field != "config"] or stated
        if odd := [rank for rank, value in stated if value != stated[0][1]]:
            raise ConfigError(
                f"the senders disagree on their {field.replace('quantized_to', 'quantize')}: {self._name_ranks(odd)} "
                f"and {self._name_ranks([stated[0][0]])}. Give every Sender the same, for the whole model"
            )
        return stated[0][1]

    def _adapters(self) -> list[Adapter]:
        settings = [[config for config, _ in catalog.adapters] for catalog in self._catalogs.values()]
        if any(own != settings[0] for own in settings):
            raise ConfigError("the senders disagree on their adapters: give every rank the same PeftModel")
        listings = (self._tensors(lambda catalog: catalog.adapters[n][1]) for n in range(len(settings[0])))  # noqa: B023
        return [
            Adapter(Checkpoint("the senders' adapter", tensors), config=config)
            for tensors, config in zip(listings, settings[0], strict=True)
            if tensors
        ]

    def _tensors(self, listing: Callable[[Catalog], Mapping[str, ListedTensor]]) -> dict[str, StoredTensor]:
        holders = defaultdict(list)
        for peer, catalog in self._catalogs.items():
            for name, listed in listing(catalog).items():
                holders[name].append((peer, listed))
        if len(holders) > limits.MAX_TENSORS:
            raise CheckpointError(f"the senders hold over the limit of {limits.MAX_TENSORS:,} tensors: send one model")
        tensors, problems = {}, Problems()
        for name, found in holders.items():
            with problems.collect():
                tensors[name] = patchwork(name, self._whole(name, found))
        problems.raise_any()
        return tensors

    def _whole(self, name: str, holders: Sequence[tuple[PeerMemory, ListedTensor]]) -> Lazy:
        first = holders[0][1][:3]
        dtype, whole_shape, shape = dtype_of(first[0]), first[1], first[2]
        for peer, listed in holders:
            if listed[:3] != first:
                raise CheckpointError(
                    f"{name} is {list(whole_shape)} {first[0]} on {self._name_ranks([holders[0][0].rank])}, but "
                    f"{list(listed[1])} {listed[0]} on {self._name_ranks([peer.rank])}: a plain tensor must be "
                    "whole on each rank that has it, so pass shards as DTensors"
                )
        held = [(peer, block) for peer, listed in holders for block in listed[3]]
        has_strides = all(block[3] is None or len(block[3]) == len(shape) for _, block in held)
        is_sound = is_possible_shape(shape) and prod(shape) == prod(whole_shape) and has_strides
        found = _cells_of(shape, tuple([block[1:3] for _, block in held])) if is_sound else None
        if found is None:
            raise CheckpointError(f"the senders describe {name} wrongly: run one version of weightlib on all ranks")
        patches = []
        for cell, candidates in found:
            if not candidates:
                raise CheckpointError(
                    f"no sender holds {name}{cell}: put every rank that has a shard of the model in the group"
                )
            n = candidates[0]
            if len(candidates) > 1:
                n = self._least_asked(cell, {n: (held[n][0], held[n][1][0]) for n in candidates})
            peer, (number, corner, sizes, strides) = held[n]
            block = StoredTensor(name, dtype, sizes, peer, number * BLOCK_SPACING, strides)
            # Under the first of its names, so that tied tensors compare equal.
            block = self._blocks.setdefault(block[1:], block)
            runs, axes, _ = covering(sizes)
            if cell.sizes != sizes:
                runs = tuple([Run(at - start, size) for at, size, start in zip(*cell, corner, strict=True)])
            patches.append(Patch(block, runs, axes, cell.corner))
        whole = Lazy(shape, dtype, tuple(patches))
        return whole if shape == whole_shape else reshape(whole, whole_shape)

    def _least_asked(self, cell: Block, holders: Mapping[int, tuple[PeerMemory, int]]) -> int:
        key = (cell, *holders.items())
        if key not in self._chosen:
            order = list(holders)
            order = order[self._turn % len(order) :] + order[: self._turn % len(order)]
            self._chosen[key] = chosen = min(order, key=lambda n: self._asked[holders[n][0].rank])
            self._asked[holders[chosen][0].rank] += torch.Size(cell.sizes).numel()
        return self._chosen[key]


@lru_cache(maxsize=256)  # Every layer asks the same.
def _cells_of(shape: Shape, boxes: tuple[tuple[Shape, Shape], ...]) -> Sequence[Cell] | None:
    """`None` unless all the boxes, each a corner and sizes, lie in the tensor."""
    blocks = tuple([Block(*box) for box in boxes])
    return cells(shape, blocks) if all(block.lies_in(shape) for block in blocks) else None


def _cast(checkpoint: Checkpoint, dtype: torch.dtype) -> Checkpoint:
    """As `load` would: scales, and what the family keeps in float32, stay as they are."""
    kept = set()
    for bound in bind_model(resolve_whole(checkpoint, LoadConfig()), LoadConfig()).bound:
        for content in (module.content for module in bound.modules):
            if isinstance(content, Packed) or bound.declaration.keeps(content.dtype):
                values = content.tensors.values() if isinstance(content, Packed) else [content.values]
                kept |= {block for value in values for block in sources(value)}
    cast = Substitution(lambda block: block._replace(dtype=dtype))
    tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if is_ordinary_float(tensor.dtype) and kept.isdisjoint(sources(value := Lazy.stored(tensor))):
            tensors[name] = patchwork(name, cast(value).to(dtype))
    return replace(checkpoint, tensors=tensors)


def _merged(checkpoint: Checkpoint, adapters: Sequence[Adapter]) -> Checkpoint:
    """Nothing is computed yet. A rank's plan will take the tiles of these steps that lie under its share."""
    options = LoadConfig(lora=list(adapters))
    outputs = plan_of(resolve_whole(checkpoint, options), options).outputs.values()
    values = ((o.name, o.value if o.value.shape == o.shape else reshape(o.value, o.shape)) for o in outputs)
    return replace(checkpoint, tensors={name: patchwork(name, value) for name, value in values})
