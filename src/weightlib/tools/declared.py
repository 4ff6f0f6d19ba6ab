"""The tensors that a checkpoint of a declared family would hold, from its config alone."""

from collections.abc import Iterator
from typing import NamedTuple

from weightlib.checkpoint import ModelConfig
from weightlib.errors import DeclarationError, did_you_mean
from weightlib.splits import Dim, Experts
from weightlib.weights.declaration import Declaration
from weightlib.weights.family import Family, find_family, known_model_types
from weightlib.weights.names import EXPERT, fill_layer


class Declared(NamedTuple):
    name: str
    shape: tuple[int, ...]
    #: The family keeps it in float32.
    keep_dtype: bool
    #: A matrix's inputs and outputs, for one expert. `None` for any other tensor.
    fans: tuple[int, int] | None


def family_of(config: ModelConfig) -> Family:
    family = find_family(config)
    if family is None:
        known = known_model_types()
        raise DeclarationError(
            f"no family is declared for model_type {config.model_type!r}"
            f"{did_you_mean(config.model_type or '', set(known) - {config.model_type})} with architectures "
            f"{config.architectures}. docs/families.md lists the known model types"
        )
    return family(config)


def declared_tensors(family: Family) -> Iterator[Declared]:
    """Every tensor that is neither optional nor tied to an earlier one, in its first spelling."""
    seen: set[str] = set()
    for stack in family.stacks():
        for layer, weights in family.groups(stack):
            for leaf in weights.get_components():
                yield from _stored(leaf.declaration, layer, seen)


def _stored(declaration: Declaration, layer: int | None, seen: set[str]) -> Iterator[Declared]:
    infos = declaration.weights
    for info, (_, axes) in zip(infos, declaration.stored_axes(infos), strict=True):
        name = fill_layer(info.spellings[0], layer)
        if info.optional or name in seen or any(fill_layer(tie, layer) in seen for tie in info.ties):
            continue
        seen.add(name)
        sizes = [axis.size if isinstance(axis, Dim) else axis.extent for axis in axes or ()]
        shape = tuple(size for size in sizes if size is not None)
        stacked = bool(axes and isinstance(axes[0], Experts))
        if axes is None or len(shape) < len(sizes) or (EXPERT in name and not stacked):
            raise DeclarationError(
                f"the declaration of {name} leaves its shape open, so a config is not enough to write it. "
                "Make this model with transformers; or, in a family of your own, give every size in split"
            )
        fans = (shape[-1], shape[-2]) if len(shape) - stacked == 2 else None
        if info.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if EXPERT in name:
            for expert in range(shape[0]):
                yield Declared(name.replace(EXPERT, str(expert)), shape[1:], declaration.keep_dtype, fans)
        else:
            yield Declared(name, shape, declaration.keep_dtype, fans)
