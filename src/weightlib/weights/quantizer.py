"""The root of the schemes of the `quantize` option."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch

from weightlib.errors import ConfigError, DeclarationError, ReadError, did_you_mean
from weightlib.lazy.flags import holds
from weightlib.lazy.geometry import cell_shape, elementwise
from weightlib.lazy.steps import Box, Operand, Result, Step
from weightlib.lazy.tensor import Shape
from weightlib.registry import claimants, most_specific, registered
from weightlib.weights.contents import Packed, Plain, QuantFormat, can_cast, is_ordinary_float
from weightlib.weights.module import Leaf, Selector, Variant
from weightlib.weights.stored import StoredModule


@dataclass(frozen=True)
class QuantizeTo(Selector):
    """Selects the variant that carries out the `quantize` option."""

    scheme: str

    def _root(self) -> type[Variant]:
        return Quantizer

    def _check_unclaimed(self, leaf: Leaf) -> None:
        if Quantizer._can_wrap(leaf):
            find_quantizer(self.scheme)


class Quantizer(Variant):
    """A weight that is quantized while it loads. A subclass names its `schemes`, a `format` and how to `encode` it.

    Private: `read`, `pieces`, `applied_later`, `stored_as`, `quantized`, `any_device`, `support`, `quant`,
    `declaration`.
    """

    #: The values of `quantize` that select it.
    schemes: ClassVar[tuple[str, ...]] = ()
    #: `encode` takes values on any device, and never waits for it.
    any_device: ClassVar[bool] = False

    @classmethod
    def claims(cls, scheme: str) -> bool:
        """Whether it carries out this value of `quantize`. By default, `schemes` decides."""
        return scheme in cls.schemes

    @classmethod
    def support(cls, quant: Any, info: Leaf) -> bool:
        return isinstance(quant, QuantizeTo) and cls.claims(quant.scheme)

    @classmethod
    def _can_wrap(cls, info: Leaf) -> bool:
        return info.declaration.quantizable and info.declaration.is_matrix

    def format(self, scheme: str, stored: StoredModule, shape: Shape) -> QuantFormat | None:
        """What a whole [out, in] matrix becomes, or `None` to leave it as it is."""
        raise DeclarationError(f"{type(self).__name__} claims quantize={scheme!r}, so it must define format")

    @classmethod
    def encode(cls, scheme: str, values: torch.Tensor) -> Mapping[str, torch.Tensor]:
        """The components for a tile of whole cells, which it must not change. It has the weight's own dtype."""
        raise DeclarationError(f"{cls.__name__} claims quantize={scheme!r}, so it must define encode")

    @classmethod
    def config(cls, scheme: str, plain: Sequence[str]) -> Mapping[str, Any] | None:
        """The `quantization_config` for a saved result, in which the modules `plain` are not quantized."""
        return None

    def read(self, stored: StoredModule) -> Plain | Packed:
        return self.quantized(self.info.read(stored), stored)

    def quantized(self, plain: Plain | Packed, stored: StoredModule) -> Plain | Packed:
        scheme, is_matrix = self.quant.scheme, len(plain.shape) == 2 + stored.is_stack
        if not (isinstance(plain, Plain) and is_matrix and is_ordinary_float(plain.dtype)):
            return plain
        found = self.format(scheme, stored, plain.shape[-2:])
        if found is None:
            return plain
        results = {
            c.name: Result(plain.dtype if plain.dtype in c.dtypes else c.dtypes[0], c.geometry)
            for c in found.components
            if c.derive is None
        }
        step = Step(
            f"quantize {scheme}",
            plain.shape[-2:],
            [Operand(plain.values.to(plain.dtype), elementwise(2))],
            list(results.values()),
            partial(_encoded, type(self).encode, scheme, results, stored.label()),
            batch=plain.shape[:-2],
            any_device=self.any_device,
        )
        scalars = {name: (1,) for name, result in results.items() if not result.geometry}
        return Packed(found, plain.shape, dict(zip(results, step.outputs(), strict=True)), plain.checks, scalars)


def find_quantizer(scheme: str) -> type[Quantizer]:
    if matches := claimants(registered(Quantizer), "claims", scheme):
        return most_specific(matches, f"the scheme {scheme!r}")
    schemes = [known for variant in registered(Quantizer) for known in variant.schemes]
    raise ConfigError(
        f"quantize: unknown scheme {scheme!r}{did_you_mean(scheme, schemes)}. "
        f"Known schemes: {', '.join(dict.fromkeys(schemes))}"
    )


def _encoded(
    encode: Callable[[str, torch.Tensor], Mapping[str, torch.Tensor]],
    scheme: str,
    results: Mapping[str, Result],
    label: str,
    _: Box,
    values: torch.Tensor,
) -> list[torch.Tensor]:
    made, tiles = encode(scheme, values), []
    for name, (dtype, geometry) in results.items():
        tile, shape = made.get(name), cell_shape(geometry, values.shape)
        converts = tile is not None and can_cast(tile.dtype, dtype)
        if tile is None or not converts or not (tile.shape == shape or (not shape and tile.numel() == 1)):
            got = "nothing" if tile is None else f"{list(tile.shape)} {tile.dtype}"
            raise DeclarationError(
                f"the scheme {scheme!r} encodes a {list(values.shape)} tile of {label} with {got} for {name}, but "
                f"its format calls for {list(shape)} {dtype}: correct its encode or its format"
            )
        tiles.append(tile.to(dtype).view(shape))
        # Scales show a bad weight, and are far fewer.
        if is_ordinary_float(dtype) and not holds(tiles[-1].isfinite().all()):
            raise ReadError(f"{label} holds NaN or infinity, so it cannot be quantized: repair the checkpoint")
    return tiles
