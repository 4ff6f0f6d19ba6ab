"""The one planner: declarations, headers and options become a plan, or one error with every problem."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from weightlib.checkpoint import Checkpoint, ModelConfig
from weightlib.collector import collector_paused
from weightlib.errors import ConfigError, Problems, SplitError, WeightlibError
from weightlib.lazy.tensor import Lazy
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.options import LoadConfig, mesh_of
from weightlib.planner import layouts
from weightlib.planner.arranging import arranged
from weightlib.planner.binding import Bound, bind, locate
from weightlib.planner.callables import CallableWeight, bind_callables
from weightlib.planner.hooks import ClassHook, LateWeight, with_hooks
from weightlib.planner.input_scales import InputScales
from weightlib.planner.outputs import Output, declared_twice
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.share import Share, reductions_of, share_of
from weightlib.planner.slicing import Dimensions
from weightlib.planner.ties import Ties, find_ties
from weightlib.runtime.devices import check_device
from weightlib.splits import Mesh
from weightlib.weights.family import DRAFT, TEXT, Family
from weightlib.weights.module import Leaf, WeightModule
from weightlib.weights.names import Names, any_of, fill_layer
from weightlib.weights.overrides import find_hooks
from weightlib.weights.quant import QuantConfig
from weightlib.weights.quantizer import QuantizeTo

_LARGEST_TP_SIZE = 256


class Planner:
    """Call `add` for every weight of the model, on every rank, so that all ranks find the same problems."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: LoadConfig,
        adapters: Sequence[OpenAdapter] = (),
        quant: QuantConfig | None = None,
        family: Family | None = None,
    ) -> None:
        self.checkpoint, self.options, self.adapters = checkpoint, options, adapters
        self.quant, self.family = quant, family
        root = (family.roots[0], family.root_in(checkpoint)) if family else ("", "")
        self.names = Names(checkpoint, root)
        self.problems = Problems()
        #: This pipeline stage's layers.
        self.layers = range(0)
        #: The weights of the whole model, and those of them that this rank loads.
        self.bound: list[Bound] = []
        self.kept: list[Bound | CallableWeight] = []
        #: By kept weight: the `_postprocess` hooks around it, outermost first.
        self.hooks: dict[str, Sequence[ClassHook]] = {}
        #: If not, each stored tensor is an output of its own, and no other is made.
        self.applies_ties = True
        #: Checks that belong to no output.
        self.checks: list[Lazy] = []
        self._ignored_outputs: list[str] = []
        self._is_ignored = any_of(options.ignore)
        quantizer = None if options.quantize is None else QuantizeTo(options.quantize)
        #: What selects each weight's variants, innermost first.
        self._selectors = [selector for selector in (quant, *adapters, quantizer) if selector is not None]
        with self.problems.collect():
            check_device(options.device)

    def add(
        self,
        weight: WeightModule,
        layer: int | None = None,
        *,
        stack: str = TEXT,
        keep: bool = True,
        called: bool = False,
    ) -> None:
        """Match `weight` with the checkpoint.

        Unless `keep`, this rank does not load it. If `called`, this load began in the weight's own method.
        """
        given = weight
        for selector in self._selectors:
            weight = WeightModule.create(weight, selector)
        hooks = find_hooks(weight, given if called else None)
        for leaf in weight.get_components():
            with self.problems.collect():
                if self.options.ignore and self._leaves_out(leaf, layer):
                    continue
                found = self._bind(leaf, layer, stack)
                if isinstance(found, Bound):
                    self.bound.append(found)
                if found is not None and keep:
                    self.kept.append(found)
                    if id(leaf) in hooks:
                        self.hooks[found.name] = [ClassHook(owner, layer, stack) for owner in hooks[id(leaf)]]

    @cached_property
    def dimensions(self) -> Dimensions:
        return Dimensions(part for bound in self.bound for part in bound.modules)

    def mesh(self, layer: int | None = None) -> Mesh:
        """This rank's place, with the placement of a text layer's experts."""
        placement = self.options.expert_placement
        if isinstance(placement, dict):
            placement = None if layer is None else placement.get(layer)
        return self._mesh if placement is None else replace(self._mesh, expert_placement=placement)

    @property
    def share(self) -> Share:
        norms = (weight for weight in self.kept if isinstance(weight, Bound) and weight.declaration.reduced_over)
        kept = (one for weight in norms for one in arranged(weight, self.options.layout))
        reductions = reductions_of(kept, self.mesh(), self.options.layout != "checkpoint")
        drafts = [weight for weight in self.kept if isinstance(weight, Bound) and weight.stack == DRAFT]
        weights = [weight for weight in self.bound if weight.stack != DRAFT] + drafts
        return share_of(weights, self.layers, self.mesh, reductions)

    def tp_sizes(self) -> list[int]:
        """The values of `tp_size` that the model's dimensions allow, with the other options as they are."""
        sizes = range(1, _LARGEST_TP_SIZE + 1)
        options = self.options.replace(tp_rank=0, ffn_tp_rank=None, moe_tp_rank=None)
        return [n for n in sizes if self.dimensions.allow(mesh_of(options.replace(tp_size=n)))]

    def check_splits(self) -> None:
        """Raise every problem so far, if there is one."""
        layers: set[int | None] = {None}
        if isinstance(self.options.expert_placement, dict):
            layers = {bound.text_layer for bound in self.bound if bound.first.stored.is_stack} or layers
        for layer in layers:
            self.dimensions.check(self.mesh(layer), self.problems)
        if not self.dimensions.allow(self.mesh()) and (sizes := self.tp_sizes()):
            listed = ", ".join(map(str, sizes))
            self.problems.add(SplitError(f"tp_size values that work for all of these weights: {listed}"))
        self.problems.raise_any()

    def plan(self) -> RankPlan:
        """Shard and lay out the kept weights."""
        self.check_splits()
        with collector_paused():
            outputs, checks, tied = self._laid_out()
            callables = self._late_weights(outputs, checks)
            self.problems.raise_any()
            ties = find_ties(tied, self.options) if self.applies_ties else Ties()
            for weight, output in tied:
                is_unstored = weight.first.stored.borrowed_from and (
                    output.name in ties.aliases or not self.applies_ties
                )
                if is_unstored and self.options.layout == "checkpoint":
                    del outputs[output.name]
            names = self.names
            has_leftovers = len(names.claimed) < len(names.tensors)
            return RankPlan(
                checkpoint=self.checkpoint,
                config=self.options,
                outputs=outputs,
                share=self.share,
                ties=ties,
                checks=(*checks, *self.checks),
                callables=callables,
                adapters=tuple(self.adapters),
                root=names.root[1],
                family_roots=self.family.roots if self.family else (),
                left_out=tuple(name for name in names.tensors if name not in names.claimed) if has_leftovers else (),
                ignored_outputs=tuple(self._ignored_outputs),
                model_config=with_quantization(self.checkpoint.config, self.quant),
                joined=names.joined,
                read_early=names.read_early,
                input_scales=InputScales.of((w for w in self.kept if isinstance(w, Bound)), self.options),
            )

    @cached_property
    def _mesh(self) -> Mesh:
        return replace(mesh_of(self.options), alignment=self.dimensions.alignment)

    def _bind(self, leaf: Leaf, layer: int | None, stack: str) -> Bound | CallableWeight | None:
        if leaf.declaration.has_callables:
            config = self.family.config if self.family else self.checkpoint.config
            return bind_callables(leaf, self.names, self.options, layer, stack, config)
        return bind(leaf, self.names, self.options, layer, stack)

    def _leaves_out(self, leaf: Leaf, layer: int | None) -> bool:
        """Whether `ignore` names all of a weight, which then need not be stored or be sound."""
        name, modules = fill_layer(leaf.name, layer), locate(leaf, self.names, self.options, layer)
        stored = [own for module in modules for own in module.own_names()]
        ignored = list(filter(self._is_ignored, stored))
        is_fused = self.options.layout != "checkpoint" or leaf.declaration.has_callables
        if (len(ignored) < len(stored) or not stored) and not (is_fused and self._is_ignored(name)):
            if ignored and is_fused:
                raise ConfigError(
                    f"ignore leaves out {ignored[0]}, which is only a part of {name}: "
                    "leave out all of its parts, or pass layout='checkpoint'"
                )
            return False
        claimed = self.names.claimed
        self.names.claimed = set()
        try:
            self._bind(leaf, layer, TEXT)  # So that an adapter's tensors for it count as used.
        except WeightlibError:
            pass
        finally:
            self.names.claimed = claimed
        self.names.write_off(stored)
        if not leaf.declaration.weights or any(module.has(c) for module in modules for c in leaf.stored_as):
            self._ignored_outputs += [name] if is_fused else stored
        return True

    def _laid_out(self) -> tuple[dict[str, Output], list[Lazy], list[tuple[Bound, Output]]]:
        """The outputs, their checks, and those of them that are declared as tied."""
        lay_out = layouts.as_stored if self.options.layout == "checkpoint" else layouts.lay_out
        outputs: dict[str, Output] = {}
        checks: list[Lazy] = []
        tied: list[tuple[Bound, Output]] = []
        for weight in self.kept:
            if isinstance(weight, Bound) and weight.name not in self.hooks:
                with self.problems.collect():
                    own, own_checks = lay_out(weight, self.mesh(weight.text_layer), self.options)
                    if self.options.ignore:
                        self._ignored_outputs += [output.name for output in own if self._is_ignored(output.name)]
                        own = [output for output in own if not self._is_ignored(output.name)]
                    _add(outputs, own)
                    checks += own_checks
                    if weight.first.stored.info.ties:
                        tied += [(weight, output) for output in own]
        return outputs, checks, tied

    def _late_weights(self, outputs: dict[str, Output], checks: list[Lazy]) -> tuple[LateWeight, ...]:
        """The weights with callables or hooks. Their checks are added to `checks`."""
        members: list[tuple[Output | LateWeight, Sequence[ClassHook]]] = []
        names = set(outputs)
        for weight in self.kept:
            hooks = self.hooks.get(weight.name, ())
            if isinstance(weight, Bound) and not hooks:
                continue
            with self.problems.collect():
                if weight.name in names:
                    raise declared_twice(weight.name)
                names.add(weight.name)
                mesh = self.mesh(weight.text_layer)
                if isinstance(weight, Bound):
                    own, own_checks = layouts.fused(weight, mesh, self.options)
                    members += [(output, hooks) for output in own]
                    checks += own_checks
                else:
                    members.append((weight._replace(mesh=mesh, is_hooked=bool(hooks)), hooks))
                    checks += weight.checks
        return tuple(weight for weight in with_hooks(members, self.options) if not isinstance(weight, Output))


def with_quantization(config: ModelConfig | None, quant: QuantConfig | None) -> ModelConfig | None:
    """The config, with the quantization settings that a checkpoint's side files hold."""
    if quant is None:
        return config
    return (config or ModelConfig()).model_copy(update={"quantization_config": dict(quant)})


def _add(outputs: dict[str, Output], new: Iterable[Output]) -> None:
    for output in new:
        if outputs.setdefault(output.name, output) is not output:
            raise declared_twice(output.name)
