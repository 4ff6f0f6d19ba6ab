"""The `lora` option in all its forms."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

from weightlib.checkpoint import Checkpoint, Source, open_adapter_files, read_json_file
from weightlib.checkpoint.config import HasToDict
from weightlib.errors import AdapterError, ConfigError, Problems
from weightlib.lora.adapter_config import AdapterConfig, KindTensors
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.variant import LoraWeight, implements
from weightlib.registry import most_specific, registered
from weightlib.weights.module import Leaf, Selector

_CONFIG = "adapter_config.json"


@dataclass(frozen=True, eq=False)
class Adapter(Selector):
    """An adapter as PEFT saves it: a folder, a file, a Hub id, a URL or a mapping of tensors."""

    source: Source = field(repr=False)
    #: Multiplies the change that its factors make.
    weight: float = 1.0
    _: KW_ONLY
    #: Stands in for adapter_config.json, which tensors in memory lack: a mapping, a `LoraConfig` or a path.
    config: Mapping[str, Any] | HasToDict | AdapterConfig | str | os.PathLike[str] | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.weight, bool) or not isinstance(self.weight, Real) or not math.isfinite(self.weight):
            raise ConfigError(f"an adapter's weight must be a finite number, not {self.weight!r:.80}")

    def _check_unclaimed(self, leaf: Leaf) -> None:
        raise ConfigError("WeightModule.create does not take an Adapter. Pass it to load, as LoadConfig(lora=...)")


def open_adapters(lora: object) -> list[OpenAdapter]:
    """Read the headers and configs of the adapters in the `lora` option. Each plan needs its own."""
    opened, problems = [], Problems()
    for adapter in listed(lora):
        with problems.collect():
            opened.append(open_adapter(adapter))
    problems.raise_any()
    for one in opened:
        one.peers = opened
    return opened


def listed(lora: object) -> list[Adapter]:
    if lora is None:
        return []
    items: Sequence[Any] = lora if isinstance(lora, list | tuple) and not _is_pair(lora) else [lora]
    return [as_adapter(one) for item in items for one in (item.items() if _is_weights(item) else [item])]


def _is_weights(item: object) -> bool:
    """Whether it maps sources to their weights, rather than names to tensors."""
    return isinstance(item, Mapping) and bool(item) and all(isinstance(weight, Real) for weight in item.values())


def as_adapter(item: Any) -> Adapter:
    if isinstance(item, Adapter):
        return item
    if isinstance(item, list | tuple) and _is_pair(item):
        inner = as_adapter(item[0])
        weight = inner.weight * Adapter(inner.source, item[1]).weight
        return Adapter(inner.source, weight, config=inner.config, revision=inner.revision)
    if isinstance(item, str | os.PathLike | Mapping):
        return Adapter(item)
    raise ConfigError(
        f"an adapter cannot be a {type(item).__name__}. "
        "Pass a path, a Hub id, a URL, a (source, weight) pair or an Adapter"
    )


def open_adapter(adapter: Adapter) -> OpenAdapter:
    files = open_adapter_files(adapter.source, adapter.revision)
    config = _read_config(adapter, files)
    kind = _implementing(config)
    config = config.model_copy(update={"kind": KindTensors(kind.has_a_and_b, kind.tensor_names)})
    return OpenAdapter(files, config, float(adapter.weight))


def _is_pair(items: Sequence[object]) -> bool:
    return len(items) == 2 and isinstance(items[1], Real)


def _read_config(adapter: Adapter, files: Checkpoint) -> AdapterConfig:
    given = adapter.config
    if isinstance(given, AdapterConfig):
        return given
    if given is None:
        raw = files.read_json(_CONFIG)
        if raw is None or files.folder is None:
            if files.folder and (why := files.folder.why_unknown(_CONFIG)):
                raise AdapterError(f"{files.folder.path(_CONFIG)} {why}")
            raise AdapterError(
                f"{files.name} has no {_CONFIG}, so the adapter's scale is unknown. "
                "Pass the folder that PEFT saved, or Adapter(source, config=...)"
            )
        return AdapterConfig.read(raw, files.folder.path(_CONFIG))
    if isinstance(given, str | os.PathLike):
        path = os.path.expanduser(given)
        path = os.path.join(path, _CONFIG) if os.path.isdir(path) else path
        return AdapterConfig.read(read_json_file(path, AdapterError), path)
    if not isinstance(given, Mapping) and not hasattr(given, "to_dict"):
        raise ConfigError(
            f"an adapter's config cannot be a {type(given).__name__}. Pass a mapping, a LoraConfig or a path"
        )
    return AdapterConfig.read(given if isinstance(given, Mapping) else given.to_dict(), "the adapter's config")


def _implementing(config: AdapterConfig) -> type[LoraWeight]:
    remedy = "Merge the adapter with PEFT, or add a variant by subclassing LoraWeight"
    if found := [variant for variant in registered(LoraWeight) if implements(variant, config)]:
        # Their `support` may divide the weights among them, so they need only agree on what the adapter holds.
        is_alike = len({(variant.has_a_and_b, variant.tensor_names) for variant in found}) == 1
        return found[0] if is_alike else most_specific(found, config.where)
    variants = [v for v in registered(LoraWeight) if config.peft_type.upper() in v.peft_types]
    if not variants:
        raise AdapterError(f"{config.where}: peft_type {config.peft_type!r} is not implemented. {remedy}")
    unknown = set(config.special).difference(*({*v.options, *v.accepted_options} for v in variants))
    options = " with ".join(f"{key}={config.special[key]!r:.80}" for key in sorted(unknown or config.special))
    raise AdapterError(f"{config.where}: {options} may change the arithmetic, and is not implemented. {remedy}")
