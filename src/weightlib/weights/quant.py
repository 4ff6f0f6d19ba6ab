"""The root of the quantized variants, and the config that selects one."""

import copyreg
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from weightlib.checkpoint import Checkpoint, Source, open_checkpoint
from weightlib.errors import ConfigError, DeclarationError, QuantError, did_you_mean
from weightlib.registry import blame, registered
from weightlib.splits import Dim, Experts
from weightlib.weights.contents import FLOATS, Packed, Plain, QuantFormat, is_ordinary_float
from weightlib.weights.mlx import is_mlx, mlx_refusal
from weightlib.weights.module import Leaf, Selector, Variant
from weightlib.weights.packed import read_packed
from weightlib.weights.stored import StoredModule

#: These settings change what even plain weights mean.
_ROTATIONS = ("rotation", "rotation_config", "spinquant_config", "transform_config", "algo_config")
_UNPACKED = (*FLOATS, torch.int64, torch.bool)


class Settings(BaseModel):
    """The keys of a `quantization_config` that a format reads, and the values of them that it supports."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> Self:
        """The settings in `values`. Raises `QuantError`, naming `origin`."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise QuantError(*(f"{origin}: {_unsupported(found)}" for found in error.errors())) from None


class QuantConfig(Selector, Mapping[str, Any]):
    """A `quantization_config`, as in config.json: `QuantConfig(quant_method="gptq", bits=4, group_size=128)`."""

    #: The `quant_method`, in lower case.
    method: str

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
        #: Settings that were left on a model with nothing packed must not refuse it.
        self._is_checked_on_use = False
        method = self._settings.get("quant_method")
        if not isinstance(method, str):
            raise QuantError(f"the quantization_config has no quant_method; add one of: {', '.join(_known_methods())}")
        self.method = method.lower()

    @classmethod
    def from_checkpoint(cls, checkpoint: Source) -> "QuantConfig | None":
        """The checkpoint's own config, or `None` if it is not quantized."""
        checkpoint = open_checkpoint(checkpoint)
        stated = checkpoint.own_quantization or (checkpoint.config.quantization_config if checkpoint.config else None)
        for variant in registered(QuantWeight):
            try:
                stated = variant.complete_config(stated, checkpoint)
            except Exception as error:
                blame(variant, "complete_config", error)
        if stated and "quant_method" not in stated and is_mlx(checkpoint):
            raise mlx_refusal(checkpoint.name)
        if not stated:
            return None
        config = cls(stated)
        is_plain = all(tensor.dtype in _UNPACKED for tensor in checkpoint.tensors.values())
        config._is_checked_on_use = is_plain and not any(map(stated.get, _ROTATIONS))
        return config

    def _parse(self, schema: type[Settings]) -> Settings:
        if schema not in self._parsed:
            self._parsed[schema] = schema.parse(self, f"the {self.method} quantization_config")
        return self._parsed[schema]

    def _check_unclaimed(self, leaf: Leaf) -> None:
        if leaf.declaration.is_matrix and not is_quantized(leaf) and self.method not in (known := _known_methods()):
            raise QuantError(
                f"unknown quantization format {self.method!r}{did_you_mean(self.method, known)}. "
                f"Known formats: {', '.join(known)}. A plugin can add one by subclassing QuantWeight, "
                "and family='none' loads the tensors as stored"
            )

    def __getitem__(self, key: str) -> Any:
        return self._settings[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __repr__(self) -> str:
        return f"QuantConfig({self._settings})"


class QuantWeight(Variant):
    """A weight that may be stored quantized. A subclass names its `methods` and describes a module's `format`.

    Private: `read`, `pieces`, `applied_later`, `stored_as`.
    """

    #: The `quant_method` values that it reads.
    methods: ClassVar[tuple[str, ...]] = ()
    #: What its packed weight may be called, other than `weight`.
    packed_names: ClassVar[tuple[str, ...]] = ()
    #: Checks the config once. The result is `self.settings`.
    schema: ClassVar[type[Settings]] = Settings

    def __init__(self, info: Leaf, quant: Any) -> None:
        super().__init__(info, quant)
        if isinstance(quant, QuantConfig) and not quant._is_checked_on_use:
            self.settings = quant._parse(self.schema)

    @cached_property
    def settings(self) -> Any:
        """The `QuantConfig`, as `schema` reads it."""
        if isinstance(self.quant, QuantConfig):
            return self.quant._parse(self.schema)
        raise DeclarationError(
            f"{type(self).__name__} reads its settings from a QuantConfig, not a {type(self.quant).__name__}: "
            "pass one to WeightModule.create, or set self.settings"
        )

    @classmethod
    def support(cls, quant: Any, info: Leaf) -> bool:
        return isinstance(quant, QuantConfig) and quant.method in cls.methods and info.declaration.is_matrix

    @classmethod
    def _can_wrap(cls, info: Leaf) -> bool:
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
        if stored.axes is None and found.shape and len(found.shape) == 3:
            stored, found = replace(stored, axes=(Experts(), Dim(), Dim())), replace(found, shape=found.shape[1:])
        packed = read_packed(stored, found)
        if not (stored.options.dequantize or stored.options.quantize):
            return packed
        model = stored.names.checkpoint.config
        dtype = model.dtype if model else None
        return packed.dequantized(dtype if dtype and is_ordinary_float(dtype) else torch.bfloat16)


def restore_format(name: str, params: Mapping[str, Any]) -> QuantFormat:
    """The format that a pre-sharded file describes."""
    try:
        for variant in registered(QuantWeight):
            if name in variant.methods and (found := variant.restore(name, params)):
                return found
    except (KeyError, TypeError, ValueError) as error:
        raise QuantError(f"{dict(params)} does not describe a {name} module: shard the model again") from error
    raise QuantError(
        f"the format {name!r} cannot be rebuilt from its parameters: install its plugin, which must define `restore`"
    )


def _by_name_and_params(found: QuantFormat) -> tuple[Any, ...]:
    return restore_format, (found.name, dict(found.params))


# A plugin's `decode` may be a closure, so a format is pickled as pre-sharded files keep it.
copyreg.pickle(QuantFormat, _by_name_and_params)


def is_quantized(weight: Leaf) -> bool:
    return isinstance(weight, QuantWeight) or (isinstance(weight, Variant) and is_quantized(weight.info))


def _known_methods() -> list[str]:
    return sorted({method for variant in registered(QuantWeight) for method in variant.methods})


def _unsupported(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{key} is missing. Add it, as the tool that wrote these files would"
    reason = error.get("ctx", {}).get("error") or error["msg"].replace("Input should be", "expected")
    subject = f"{key}={error['input']!r:.80} is not supported: " if key else ""
    return f"{subject}{reason}. Correct the config, or export the model with supported settings"
