"""Lists what is registered, and the package that each class comes from."""

from collections.abc import Callable, Iterable
from importlib.metadata import entry_points, packages_distributions, version
from typing import Any, NamedTuple

from weightlib import __version__
from weightlib.checkpoint import Container, Folder
from weightlib.lora.open_adapter import AdapterVariant
from weightlib.lora.variant import LoraWeight
from weightlib.output_layout import OutputLayout
from weightlib.registry import GROUP, registered
from weightlib.weights.family import Family
from weightlib.weights.module import Variant
from weightlib.weights.quant import QuantWeight
from weightlib.weights.quantizer import Quantizer

#: Each extension point's root, and the values that select a class. A class is listed under the first that it is below.
_KINDS: dict[str, tuple[type, Callable[[Any], Iterable[str]]]] = {
    "family": (Family, lambda found: vars(found).get("model_types", ())),
    "format": (QuantWeight, lambda found: found.methods),
    "scheme": (Quantizer, lambda found: found.schemes),
    "adapter": (LoraWeight, lambda found: ("+".join((name, *found.options)) for name in found.peft_types)),
    "variant": (Variant, lambda found: ()),
    "container": (Container, lambda found: found.suffixes),
    "layout": (OutputLayout, lambda found: vars(found).get("layouts", ())),
    "source": (Folder, lambda found: ()),
}


class Registration(NamedTuple):
    kind: str
    #: The model types, methods, schemes, suffixes or such that select it.
    names: list[str]
    definition: str
    package: str
    version: str | None


def registrations() -> list[Registration]:
    # A load imports these sources only when it needs them.
    from weightlib.checkpoint.places import hub, web  # noqa: F401

    listed, seen = [], {AdapterVariant, *(root for root, _ in _KINDS.values())}
    packages = _Packages()
    for kind, (root, names_of) in _KINDS.items():
        for found in sorted(set(registered(root)) - seen, key=_definition):
            seen.add(found)
            names, package = list(names_of(found)), packages[found.__module__.partition(".")[0]]
            is_own_base = package[0] == "weightlib" and not names and kind == "family"
            if not is_own_base:
                listed.append(Registration(kind, names, _definition(found), *package))
    return listed


def _definition(found: type) -> str:
    return f"{found.__module__}.{found.__qualname__}"


class _Packages(dict[str, tuple[str, str | None]]):
    """The distribution and version for a top-level module. One that was not installed stands for itself."""

    def __init__(self) -> None:
        entries = [entry for entry in entry_points(group=GROUP) if entry.dist]
        self.update({e.module.partition(".")[0]: (e.dist.name, e.dist.version) for e in entries if e.dist})
        self["weightlib"] = "weightlib", __version__

    def __missing__(self, module: str) -> tuple[str, str | None]:
        name = packages_distributions().get(module, [None])[0]
        self[module] = (name, version(name)) if name else (module, None)
        return self[module]
