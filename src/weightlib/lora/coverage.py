"""Warns of modules that an adapter's config targets and its tensors lack, as a save from one stage leaves it."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping

from weightlib.checkpoint import StoredTensor
from weightlib.checkpoint.patterns import matches
from weightlib.errors import ConfigError, warn
from weightlib.lora.adapter_config import AdapterConfig
from weightlib.lora.keys import Entry

_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
_ALL_LINEAR = "all-linear"
_SHOWN = 3


def warn_of_gaps(
    adapter: str,
    config: AdapterConfig,
    entries: Mapping[str, Entry],
    parameters: Collection[str],
    stored: Mapping[str, StoredTensor],
) -> None:
    """`parameters` has every name that the model's weights may have had in training. All names are rootless."""
    trained = {name: entry for name, entry in entries.items() if entry.has_factors}
    try:
        is_targeted = _Targeting(config)
        expected = _peers(trained, [name for name in parameters if name not in trained], stored, config)
        missing = [module for module in expected if is_targeted(module)]
    except ConfigError:
        return  # PEFT could not have used such a pattern, and the merge does not depend on it.
    if missing:
        warn(
            f"{adapter} has no factors for {len(missing):,} of the modules that its config targets, such as "
            f"{', '.join(missing[:_SHOWN])}: they keep the base's weights. Check that the whole adapter was saved, "
            "and that it was trained on this model"
        )


def _peers(
    trained: Mapping[str, Entry], untrained: list[str], stored: Mapping[str, StoredTensor], config: AdapterConfig
) -> Iterator[str]:
    """The untrained modules that the trainer surely had, under its names for them.

    It may have loaded the model without a tower, or with experts and projections fused otherwise than they are stored.
    So a module counts if its like was trained in another layer, or if it is a plain linear among trained stored ones.
    """
    kinds = {_NUMBER.sub("#", name): entry for name, entry in trained.items()}
    stacks = {kind.partition("#")[0]: entry for kind, entry in kinds.items()}
    leaves = {entry.module.rpartition(".")[2] for entry in trained.values()}
    by_stored_names = not config.target_parameters and all(_is_matrix(name, stored) for name in trained)
    by_stored_names &= config.targeting.get("target_modules") != _ALL_LINEAR
    for name in untrained:
        if not (number := _NUMBER.search(name)):
            continue
        like = kinds.get(_NUMBER.sub("#", name))
        is_plain = by_stored_names and "expert" not in name and _is_matrix(name, stored)
        if like is None and is_plain and name.split(".")[-2] not in leaves:
            like = stacks.get(name[: number.start()])
        if like and (own := _NUMBER.search(like.module)):
            module = like.module[: own.start()] + name[number.start() :]
            yield module if like.module == like.name else module.removesuffix(".weight")


def _is_matrix(name: str, stored: Mapping[str, StoredTensor]) -> bool:
    found = stored.get(name) or stored.get(f"{name}_packed") or stored.get(name.removesuffix("weight") + "qweight")
    return found is not None and name.endswith(".weight") and len(found.shape) == 2


class _Targeting:
    """PEFT's rule for which modules get factors."""

    def __init__(self, config: AdapterConfig) -> None:
        self._config = config
        targets = config.targeting.get("target_modules")
        self._has_target = (lambda module: True) if targets == _ALL_LINEAR else self._names(targets)
        self._is_excluded = self._names(config.targeting.get("exclude_modules"))
        self._has_parameter = self._names(config.target_parameters)
        self._whole_names = set(_as_list(targets))
        is_pattern = isinstance(targets, str) and targets != _ALL_LINEAR
        self._layers = [] if is_pattern else _as_list(config.targeting.get("layers_to_transform"))
        self._stacks = _as_list(config.targeting.get("layers_pattern"))

    def __call__(self, module: str) -> bool:
        if self._is_excluded(module) or self._config.saved_as(f"{module}."):
            return False
        in_layers = module in self._whole_names or not self._layers or self._layer(module) in self._layers
        return in_layers and (self._has_target(module) or self._has_parameter(module))

    def _names(self, option: object) -> Callable[[str], bool]:
        """A string is a pattern for the whole name. A list has endings of names."""
        if isinstance(option, str):
            return lambda module: matches(option, module, where=self._config.where)
        endings = set(_as_list(option))
        return lambda module: any(module.split(".", n)[-1] in endings for n in range(module.count(".") + 1))

    def _layer(self, module: str) -> str | None:
        for stack in self._stacks or [r"[^.]*"]:
            for number in _NUMBER.finditer(module):
                if matches(rf"(.*\.)?(?:{stack})\.", module[: number.start()], where=self._config.where):
                    return number[0]
        return None


def _as_list(option: object) -> list[str]:
    if option is None:
        return []
    return [str(item) for item in option] if isinstance(option, list | tuple | set | frozenset) else [str(option)]
