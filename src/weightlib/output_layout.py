"""The root of the layouts that plugins add. Defining a subclass registers it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from weightlib.errors import ConfigError, DeclarationError, did_you_mean
from weightlib.registry import Registered, most_specific, registered

BUILT_IN_LAYOUTS = ("checkpoint", "fused")


class OutputLayout(Registered):
    """A value of the `layout` option, described by how it differs from the fused layout. No data is moved twice."""

    #: The values of `layout` that select it. Not inherited.
    layouts: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if taken := [name for name in cls.layouts if name in BUILT_IN_LAYOUTS]:
            raise DeclarationError(f"{cls.__name__} cannot replace the built-in layout {taken[0]!r}: name it otherwise")
        super().__init_subclass__(**kwargs)

    def arrange(self, name: str, segments: Sequence[str]) -> Mapping[str, Sequence[str]]:
        """The outputs for the fused layout's weight `name`, each with its segments in order, such as ("up", "gate").

        A weight that is not fused has the one segment "". Every segment must be used once.
        """
        return {name: segments}

    def is_transposed(self, name: str) -> bool:
        """Whether the fused layout's matrix `name` comes as [in, out]."""
        return False


def find_layout(name: str) -> type[OutputLayout]:
    kinds = registered(OutputLayout)
    if matches := [kind for kind in kinds if name in vars(kind).get("layouts", ())]:
        return most_specific(matches, f"the layout {name!r}")
    added = sorted({layout for kind in kinds for layout in kind.layouts})
    listed = f": {', '.join(added)}" if added else ""
    raise ConfigError(
        f"layout={name!r} is unknown{did_you_mean(name, [*BUILT_IN_LAYOUTS, *added])}. Pass 'checkpoint' or 'fused', "
        f"or a layout that a subclass of OutputLayout adds{listed}"
    )
