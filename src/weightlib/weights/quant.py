"""The root of the quantized variants, and the config that selects one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from math import prod
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from weightlib.checkpoint import Checkpoint
from weightlib.errors import CheckpointError, ConfigError, Problems, QuantError, did_you_mean
from weightlib.planning.geometry import Along, cell_shape, following
from weightlib.planning.lazy import Lazy, Shape, stack
from weightlib.planning.steps import check
from weightlib.plugins import load_plugins
from weightlib.weights.contents import Component, Packed, Plain, QuantFormat, is_ordinary_float
from weightlib.weights.module import Leaf, Variant, WeightModule, subclasses
from weightlib.weights.stored import StoredModule, matches


class Settings(BaseModel):
    """The keys of a `quantization_config` that a format reads, and the values of them that it supports."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise QuantError(*(f"{origin}: {_unsupported(found)}" for found in error.errors())) from None


class QuantConfig(Mapping[str, Any]):
    """A `quantization_config`, as in config.json: `QuantConfig(quant_method="gptq", bits=4, group_size=128)`."""

    def __init__(self, settings: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        if to_dict := getattr(settings, "to_dict", None):
            settings = to_dict()
        if not isinstance(settings, Mapping | None):
            raise ConfigError(
                f"a QuantConfig cannot be made from a {type(settings).__name__}: "
                "pass a mapping, or keywords such as quant_method='gptq'"
            )
        given = {**(settings or {}), **more}
        self._settings = {key: v.value if isinstance(v, Enum) else v for key, v in given.items()}
        self._parsed: dict[type[Settings], Settings] = {}
        method = self._settings.get("quant_method")
        if not isinstance(method, str):
            raise QuantError(f"the quantization_config has no quant_method; add one of: {_known_methods()}")
        self.method = method.lower()

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "QuantConfig | None":
        """The checkpoint's own config, or `None` if it is not quantized."""
        load_plugins()
        stated: Mapping[str, Any] | None = checkpoint.config.quantization_config if checkpoint.config else None
        for variant in subclasses(QuantWeight):
            stated = variant.complete_config(stated, checkpoint)
        return cls(stated) if stated else None

    def _parse(self, schema: type[Settings]) -> Settings:
        if schema not in self._parsed:
            self._parsed[schema] = schema.parse(self, f"the {self.method} quantization_config")
        return self._parsed[schema]

    def __getitem__(self, key: str) -> Any:
        return self._settings[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __repr__(self) -> str:
        return f"QuantConfig({self._settings})"


@dataclass(frozen=True)
class ShapedFormat(QuantFormat):
    """A format that states the module's [out, in], which its packed weight does not show."""

    shape: Shape = field(compare=False, kw_only=True)


@dataclass(frozen=True)
class QuantizeTo:
    """Selects the variant that carries out the `quantize` option."""

    scheme: str


class Quantizer(Variant):
    """A weight that is quantized while it loads. A subclass names its `schemes`, and its `read` returns `Packed`."""

    schemes: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def support(cls, quant: Any, info: Leaf) -> bool:
        return isinstance(quant, QuantizeTo) and quant.scheme in cls.schemes

    @classmethod
    def can_wrap(cls, info: Leaf) -> bool:
        return info.declaration.quantizable and info.declaration.is_matrix


class QuantWeight(Variant):
    """A weight that may be stored quantized. A subclass names its `methods` and describes a module's `format`."""

    #: The `quant_method` values that it reads.
    methods: ClassVar[tuple[str, ...]] = ()
    #: What its packed weight may be called, other than `weight`.
    packed_names: ClassVar[tuple[str, ...]] = ()
    #: Checks the config once. The result is `self.settings`.
    schema: ClassVar[type[Settings]] = Settings

    def __init__(self, info: Leaf, quant: Any) -> None:
        super().__init__(info, quant)
        self.settings: Any = quant._parse(self.schema) if isinstance(quant, QuantConfig) else None

    @classmethod
    def support(cls, quant: Any, info: Leaf) -> bool:
        return isinstance(quant, QuantConfig) and quant.method in cls.methods and info.declaration.is_matrix

    @classmethod
    def can_wrap(cls, info: Leaf) -> bool:
        return not is_quantized(info)

    @classmethod
    def complete_config(cls, stated: Mapping[str, Any] | None, checkpoint: Checkpoint) -> Mapping[str, Any] | None:
        """A chance to find this format's settings where its producer left them outside config.json."""
        return stated

    @property
    def stored_as(self) -> tuple[str, ...]:
        return (*self.packed_names, *self.info.stored_as)

    def format(self, stored: StoredModule) -> QuantFormat | None:
        """How this module is quantized, judged by the tensors present; `None` if it is a plain weight."""
        return None

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat | None:
        """Enough of a format to decode with, from the `name` and `params` that pre-sharded files keep of it."""
        return None

    def read(self, stored: StoredModule) -> Plain | Packed:
        found = self.format(stored)
        if found is None:
            return self.info.read(stored)
        packed = _read_packed(stored, found)
        if not (stored.options.dequantize or stored.options.quantize):
            return packed
        model = stored.names.checkpoint.config
        dtype = model.dtype if model else None
        return packed.dequantized(dtype if dtype and is_ordinary_float(dtype) else torch.bfloat16)


def restore_format(name: str, params: Mapping[str, Any]) -> QuantFormat:
    """The format that a pre-sharded file describes."""
    load_plugins()
    try:
        for variant in subclasses(QuantWeight):
            if name in variant.methods and (found := variant.restore(name, params)):
                return found
    except (KeyError, TypeError, ValueError) as error:
        raise QuantError(f"{dict(params)} does not describe a {name} module: shard the model again") from error
    raise QuantError(
        f"the format {name!r} cannot be rebuilt from its parameters: install its plugin, which must define `restore`"
    )


def is_quantized(weight: Leaf) -> bool:
    return isinstance(weight, QuantWeight) or (isinstance(weight, Variant) and is_quantized(weight.info))


def check_known(quant: object, unclaimed: WeightModule) -> None:
    """Refuse a quantization method that no variant reads, or a scheme that none writes."""
    if isinstance(quant, QuantizeTo) and any(map(Quantizer.can_wrap, unclaimed.get_components())):
        schemes = [scheme for variant in subclasses(Quantizer) for scheme in variant.schemes]
        raise ConfigError(
            f"quantize: unknown scheme {quant.scheme!r}{did_you_mean(quant.scheme, schemes)}. "
            f"Known schemes: {', '.join(dict.fromkeys(schemes))}"
        )
    if not isinstance(quant, QuantConfig):
        return
    known = {method for variant in subclasses(QuantWeight) for method in variant.methods}
    matrices = (leaf for leaf in unclaimed.get_components() if leaf.declaration.is_matrix and not is_quantized(leaf))
    if quant.method not in known and any(matrices):
        raise QuantError(
            f"unknown quantization format {quant.method!r}{did_you_mean(quant.method, known)}. "
            f"Known formats: {_known_methods()}. A plugin can add one by subclassing QuantWeight"
        )


def _known_methods() -> str:
    load_plugins()
    return ", ".join(sorted({method for variant in subclasses(QuantWeight) for method in variant.methods}))


def _unsupported(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{key} is missing. Add it, as the tool that wrote these files would"
    reason = error.get("ctx", {}).get("error") or error["msg"].replace("Input should be", "expected")
    subject = f"{key}={error['input']!r:.80} is not supported: " if key else ""
    return f"{subject}{reason}. Correct the config, or export the model with supported settings"


def _read_packed(stored: StoredModule, found: QuantFormat) -> Packed:
    problems = Problems()
    raw: dict[str, Lazy | None] = {}
    for component in found.components:
        with problems.collect():
            raw[component.name] = component.source(stored) if component.source else _required(stored, component)
    problems.raise_any()
    if found.keeps_axis_order and stored.info.transposed:
        for component in found.components:
            value = raw[component.name]
            if value is not None and len(component.geometry) == len(value.shape) - stored.is_stack == 2:
                raw[component.name] = value.transposed()

    stated = found.shape if isinstance(found, ShapedFormat) else None
    shape = _logical_shape(stored, found.components[0], raw[found.components[0].name], stated)
    batch = shape[:-2]
    tensors: dict[str, Lazy] = {}
    stored_shapes: dict[str, Shape] = {}
    checks: list[Lazy] = []
    for component in found.components:
        if (value := raw[component.name]) is None:
            continue
        with problems.collect():
            if component.derive:
                checks.append(_check_derived(stored, component, value, component.derive(shape[-2:]), batch))
                continue
            tensors[component.name] = _in_geometry(stored, component, value, shape)
            if tensors[component.name].shape != value.shape:
                stored_shapes[component.name] = value.shape[len(batch) :]
            elif component.flat:
                stored_shapes[component.name] = (prod(value.shape[len(batch) :]),)
    problems.raise_any()
    return Packed(found, shape, tensors, tuple(checks), stored_shapes)


def _required(stored: StoredModule, component: Component) -> Lazy:
    value = stored.require(component.name)
    if value.dtype not in component.dtypes:
        allowed = " or ".join(map(str, component.dtypes))
        raise QuantError(
            f"{stored.label(component.name)} is stored as {value.dtype}, but its format needs {allowed}: "
            "check that the quantization_config belongs to these files"
        )
    return value


def _logical_shape(stored: StoredModule, main: Component, value: Lazy | None, stated: Shape | None) -> Shape:
    """The declared shape, completed from the packed weight's."""
    sizes = list(stored.shape or [None] * (2 + stored.is_stack))
    if stated is not None:
        if not matches(stated, sizes[-2:]):
            raise stored.misshapen(main.name, (*[n or 1 for n in sizes[:-2]], *stated), sizes)
        sizes[-2:] = stated
    if value is not None and not main.flat and len(value.shape) == len(main.geometry) + stored.is_stack:
        for position, along in following(main.geometry):
            sizes[along.axis] = sizes[along.axis] or value.shape[position] * along.elements // along.cells
        sizes[0] = sizes[0] or value.shape[0]
    shape = tuple(size for size in sizes if size is not None)
    if len(shape) != len(sizes):
        raise QuantError(f"the shape of {stored.label()} is not known: declare its sizes in `split`")
    return shape


def _in_geometry(stored: StoredModule, component: Component, value: Lazy, shape: Shape) -> Lazy:
    """`value` in the shape of its geometry. Only reshapes that cannot be misread are made."""
    batch, cells = shape[:-2], cell_shape(component.geometry, shape)
    if value.shape == batch + cells:
        return value
    if batch and not cells and value.shape in ((), (1,)):
        return stack([value.reshaped(())] * batch[0])
    own = value.shape[len(batch) :]
    is_vector = sum(isinstance(axis, Along) for axis in component.geometry) <= 1
    is_flat = len(own) <= 2 and all(size == 1 for size in own[1:]) and prod(own) == prod(cells)
    if matches(value.shape[: len(batch)], batch) and is_flat and (is_vector or component.flat):
        return value.reshaped(batch + cells)
    raise stored.misshapen(component.name, value.shape, batch + cells)


def _check_derived(
    stored: StoredModule, component: Component, value: Lazy, expected: torch.Tensor, batch: Shape
) -> Lazy:
    if value.shape != (wanted := (*batch, *expected.shape)):
        raise stored.misshapen(component.name, value.shape, wanted)
    name = stored.names.companion(stored.template, component.name)

    def verify(tensor: torch.Tensor) -> None:
        if not torch.equal(tensor.to(expected.dtype), expected):
            raise CheckpointError(
                f"{name} does not hold what the config implies: "
                "check that the quantization_config, and its act-order setting above all, belongs to these files"
            )

    return check(f"check {component.name}", [value], verify, batch)
