"""The tensors that an engine is offered: their names, and values that are not read yet."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from weightlib.checkpoint import Checkpoint
from weightlib.errors import CheckpointError
from weightlib.lazy.tensor import Lazy, Shape
from weightlib.options import LoadConfig, cuts_anything
from weightlib.planner.blueprint import Blueprint
from weightlib.planner.model import plan_model
from weightlib.runtime.executor import Executor


class Item(NamedTuple):
    name: str
    shape: Shape
    #: Holds the elements in row-major order, though perhaps in another shape.
    value: Lazy


class Offer(NamedTuple):
    planned: Blueprint
    as_stored: list[Item]
    #: Goes before every name.
    prefix: str = ""

    def items(self, executor: Executor) -> Iterator[Item]:
        """Every tensor. The plan's checks of the data run first."""
        executor.fill(self.planned.check_fills())
        for output in self.planned.outputs.values():
            yield Item(self.prefix + output.name, output.shape, output.value)
        for weight, mesh in self.planned.opaque:
            output = self.planned.resolve(weight, mesh, executor)
            yield Item(self.prefix + output.name, output.shape, output.value)
        for name, shape, value in self.as_stored:
            yield Item(self.prefix + name, shape, value)


def make_offer(checkpoint: Checkpoint, options: LoadConfig) -> Offer:
    """An engine may know architectures, formats and extra layers that weightlib does not.

    So a family is consulted only when an option needs it, and what the family ignores is passed on.
    """
    if not changes_tensors(options):
        if checkpoint.pieces:
            raise CheckpointError(
                *(
                    f"{name} is stored in {len(pieces)} files of {checkpoint.name}, and no index says which "
                    "counts. Remove the stray files, or pass the wanted file or index as the source"
                    for name, pieces in checkpoint.pieces.items()
                )
            )
        return Offer(Blueprint(options), _as_stored(checkpoint, set()))
    model = plan_model(checkpoint, options)
    if _rearranges(options) or model.planner is None:
        return Offer(model.blueprint, [])
    used = model.planner.names.claimed | model.blueprint.outputs.keys()
    return Offer(model.blueprint, _as_stored(checkpoint, used))


def changes_tensors(options: LoadConfig) -> bool:
    changes = (options.lora is not None, options.dtype, options.dequantize, options.quantize, options.pad)
    return any(changes) or _rearranges(options) or options.mmap or not options.vision


def _rearranges(options: LoadConfig) -> bool:
    return options.layout != "checkpoint" or cuts_anything(options)


def _as_stored(checkpoint: Checkpoint, left_out: set[str]) -> list[Item]:
    """File by file and then by name, which is the order that engines' own loaders give."""
    position = {id(file): n for n, file in enumerate(checkpoint.files)}
    names = sorted(checkpoint.keys() - left_out, key=lambda n: (position.get(id(checkpoint[n].storage), 0), n))
    return [Item(name, checkpoint[name].shape, Lazy.stored(checkpoint[name])) for name in names]


def read_items(items: list[Item], executor: Executor, device: torch.device) -> list[torch.Tensor]:
    tensors = executor.tensors([item.value for item in items], device)
    with torch.inference_mode(False):
        return [t if t.shape == item.shape else t.view(item.shape) for item, t in zip(items, tensors, strict=True)]
