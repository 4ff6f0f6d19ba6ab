"""Outputs that are one tensor under two names, as a tied embedding and head are."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from weightlib.lazy.sources import sources
from weightlib.lazy.tensor import Lazy
from weightlib.options import LoadConfig
from weightlib.planner.binding import Bound
from weightlib.planner.outputs import Output


@dataclass(frozen=True)
class Ties:
    """Each maps a name to the output that the config ties it to."""

    #: Stored once, so read once. The checkpoint layout has no output for the name that is not stored.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: Stored twice, so both are read, and only their values show whether the config is right.
    copies: Mapping[str, str] = field(default_factory=dict)
    #: No longer equal, as when an adapter changes only one of the two.
    broken: Mapping[str, str] = field(default_factory=dict)

    def without(self, names: Collection[str]) -> "Ties":
        kinds = (self.aliases, self.copies, self.broken)
        return Ties(*({a: b for a, b in kind.items() if a not in names and b not in names} for kind in kinds))


def find_ties(tied: Sequence[tuple[Bound, Output]], options: LoadConfig) -> Ties:
    """`tied` has the outputs of every weight that is declared with `tied_to`, in order."""
    aliases, copies, broken = {}, {}, {}
    for n, (weight, output) in enumerate(tied):
        for earlier, other in tied[:n]:
            if other.component != output.component or not _is_tied_to(weight, earlier):
                continue
            stored_once = weight.first.stored.borrowed_from or earlier.first.stored.borrowed_from
            # Derived components and dequantized values are made anew for each, so they cannot be compared.
            is_decoded = options.dequantize and _is_unadapted(output, weight) and _is_unadapted(other, earlier)
            is_one_module = stored_once and not options.quantize and ((output.packed and other.packed) or is_decoded)
            if (is_one_module and _form(output, weight) == _form(other, earlier)) or output.value == other.value:
                aliases[output.name] = other.name
            elif not stored_once and _is_unadapted(output, weight) and _is_unadapted(other, earlier):
                copies[output.name] = other.name
            else:
                broken[output.name] = other.name
    return Ties(aliases, copies, broken)


def _form(output: Output, weight: Bound) -> object:
    return weight.first.axes, weight.first.stored.info.transposed, output.transposed, output.dtype


def _is_tied_to(weight: Bound, other: Bound) -> bool:
    resolve = weight.first.stored.names.resolve
    targets = {resolve(name, weight.layer) for name in weight.first.stored.info.ties}
    return other is not weight and any(resolve(n, other.layer) in targets for n in other.first.stored.info.spellings)


def _is_unadapted(output: Output, weight: Bound) -> bool:
    """Whether it is made from the checkpoint's own tensors alone."""
    stored = weight.first.stored
    whole = stored.header()
    places = list(sources(whole.storage)) if whole and isinstance(whole.storage, Lazy) else []
    return all(stored.names.tensors.get(t.name) is t or any(t is p for p in places) for t in sources(output.value))
