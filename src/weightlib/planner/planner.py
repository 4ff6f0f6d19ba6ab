"""The one planner: declarations, headers and options become a blueprint, or one error with every problem."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from weightlib.errors import DeclarationError, Problems, SplitError
from weightlib.options import LoadConfig, mesh_of
from weightlib.planner import layouts
from weightlib.planner.binding import Bound, bind
from weightlib.planner.blueprint import Blueprint
from weightlib.planner.callables import Opaque, bind_opaque
from weightlib.planner.outputs import Output
from weightlib.planner.slicing import Dimensions
from weightlib.planner.ties import find_ties
from weightlib.runtime.staging import check_device
from weightlib.splits import Mesh
from weightlib.weights.module import WeightModule, check_not_overridden
from weightlib.weights.names import Names
from weightlib.weights.quant import QuantizeTo

_LARGEST_TP_SIZE = 256


class Planner:
    """Call `add` for every weight of the model, on every rank, so that all ranks find the same problems."""

    def __init__(self, names: Names, options: LoadConfig, wrappers: Sequence[object] = ()) -> None:
        """`wrappers` select the variants to wrap each weight in, innermost first: a quant config, adapters."""
        self.names = names
        self.options = options
        self.problems = Problems()
        quantizer = None if options.quantize is None else QuantizeTo(options.quantize)
        self._wrappers = [w for w in (*wrappers, quantizer) if w is not None]
        self.bound: list[Bound] = []
        self.kept: list[Bound | Opaque] = []
        with self.problems.collect():
            check_device(options.device)

    def add(self, weight: WeightModule, layer: int | None = None, *, keep: bool = True, called: bool = False) -> None:
        """Match `weight` with the checkpoint.

        Unless `keep`, it is another pipeline stage's. If `called`, this load began in the weight's own method.
        """
        given = weight
        for wrapper in self._wrappers:
            weight = WeightModule.create(weight, wrapper)
        check_not_overridden(weight, given if called else None)
        for leaf in weight.get_components():
            with self.problems.collect():
                found = (bind_opaque if leaf.declaration.has_callables else bind)(leaf, self.names, self.options, layer)
                if isinstance(found, Bound):
                    self.bound.append(found)
                if found is not None and keep:
                    self.kept.append(found)

    @cached_property
    def dimensions(self) -> Dimensions:
        return Dimensions(part for bound in self.bound for part in bound.held)

    @cached_property
    def _mesh(self) -> Mesh:
        return replace(mesh_of(self.options), alignment=self.dimensions.alignment)

    def mesh(self, layer: int | None = None) -> Mesh:
        placement = self.options.expert_placement
        if isinstance(placement, dict):
            placement = None if layer is None else placement.get(layer)
        return self._mesh if placement is None else replace(self._mesh, expert_placement=placement)

    def tp_sizes(self) -> list[int]:
        """The values of `tp_size` that the model's dimensions allow, with the other options as they are."""
        sizes = range(1, _LARGEST_TP_SIZE + 1)
        ranks = {"tp_rank": 0, "ffn_tp_rank": None, "moe_tp_rank": None}
        return [n for n in sizes if self.dimensions.allow(mesh_of(self.options.replace(tp_size=n, **ranks)))]

    def check_splits(self) -> None:
        """Raise every problem so far, if there is one."""
        placement = self.options.expert_placement
        layers: set[int | None] = {None}
        if isinstance(placement, dict):
            layers = {bound.layer for bound in self.bound if bound.first.stored.is_stack} or layers
        for layer in layers:
            self.dimensions.check(self.mesh(layer), self.problems)
        if not self.dimensions.allow(self.mesh()) and (sizes := self.tp_sizes()):
            listed = ", ".join(map(str, sizes))
            self.problems.add(SplitError(f"tp_size values that work for all of these weights: {listed}"))
        self.problems.raise_any()

    def finish(self) -> Blueprint:
        self.check_splits()
        blueprint = Blueprint(self.options)
        lay_out = layouts.fused if self.options.layout == "fused" else layouts.as_stored
        tied: list[tuple[Bound, Output]] = []
        for weight in self.kept:
            with self.problems.collect():
                if isinstance(weight, Opaque):
                    blueprint.opaque.append((weight, self.mesh(weight.layer)))
                    blueprint.checks += weight.checks
                    continue
                outputs, checks = lay_out(weight, self.mesh(weight.layer), self.options)
                _add(blueprint, outputs)
                blueprint.checks += checks
                if weight.first.stored.info.ties:
                    tied += [(weight, output) for output in outputs]
        names = [weight.name for weight, _ in blueprint.opaque]
        for name in {name for name in names if name in blueprint.outputs or names.count(name) > 1}:
            self.problems.add(_declared_twice(name))
        self.problems.raise_any()
        blueprint.ties = find_ties(tied, self.options)
        for weight, output in tied:
            is_unstored = weight.first.stored.borrowed_from and output.name in blueprint.ties.same
            if is_unstored and self.options.layout == "checkpoint":
                del blueprint.outputs[output.name]
        return blueprint


def _add(blueprint: Blueprint, outputs: Iterable[Output]) -> None:
    for output in outputs:
        if blueprint.outputs.setdefault(output.name, output) is not output:
            raise _declared_twice(output.name)


def _declared_twice(name: str) -> DeclarationError:
    return DeclarationError(f"two weights are declared with the output name {name}: rename one")
