"""Outputs that are one tensor under two names, as a tied embedding and head are."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from weightlib.errors import warn
from weightlib.lazy.sources import sources
from weightlib.options import LoadConfig
from weightlib.planner.binding import Bound
from weightlib.planner.outputs import Output
from weightlib.weights.stored import same_bits


@dataclass
class Ties:
    """Each maps a name to the output that it is tied to. An adapter on only one of the two unties them."""

    #: Stored once, so read once. The checkpoint layout has no output for the name that is not stored.
    same: dict[str, str] = field(default_factory=dict)
    #: Stored twice, so both are read, and only their values show whether the config is right.
    claimed: dict[str, str] = field(default_factory=dict)

    def share(self, tensors: dict[str, torch.Tensor]) -> dict[str, str]:
        """Give each claimed pair one tensor if its two are equal. Returns the names that share another's."""
        for name, other in self.claimed.items():
            if tensors[name].is_meta:
                continue
            if same_bits(tensors[name], tensors[other]):
                tensors[name] = tensors[other]
            else:
                warn(f"the config ties {name} to {other}, but the checkpoint stores different values; both are kept")
        pairs = (self.same | self.claimed).items()
        return {name: other for name, other in pairs if tensors.get(name) is tensors[other]}


def find_ties(tied: Sequence[tuple[Bound, Output]], options: LoadConfig) -> Ties:
    """`tied` has the outputs of every weight that is declared with `tied_to`, in order."""
    ties = Ties()
    for n, (weight, output) in enumerate(tied):
        for earlier, other in tied[:n]:
            if other.component != output.component or not _is_tied_to(weight, earlier):
                continue
            stored_once = weight.first.stored.borrowed_from or earlier.first.stored.borrowed_from
            # Derived components are made anew for each, so packed values cannot be compared.
            is_one_module = stored_once and output.packed and other.packed and not options.quantize
            if is_one_module or output.value == other.value:
                ties.same[output.name] = other.name
            elif not stored_once and _is_unadapted(output, weight) and _is_unadapted(other, earlier):
                ties.claimed[output.name] = other.name
    return ties


def _is_tied_to(weight: Bound, other: Bound) -> bool:
    resolve = weight.first.stored.names.resolve
    targets = {resolve(name, weight.layer) for name in weight.first.stored.info.ties}
    return other is not weight and any(resolve(n, other.layer) in targets for n in other.first.stored.info.spellings)


def _is_unadapted(output: Output, weight: Bound) -> bool:
    base = weight.first.stored.names.tensors
    return all(base.get(tensor.name) is tensor for tensor in sources(output.value))
