"""Plans a rank's share of an adapter that is served apart from the weights."""

import os

import torch

from weightlib.checkpoint import Checkpoint
from weightlib.errors import AdapterError, Problems, did_you_mean
from weightlib.lazy.tensor import Lazy
from weightlib.lora.keys import TOKENS
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.option import as_adapter, open_adapter
from weightlib.lora.replacements import replacements
from weightlib.lora.targets import find_targets, tied_target
from weightlib.options import LoadConfig
from weightlib.planner import layouts
from weightlib.planner.arranging import arranged
from weightlib.planner.binding import Bound, BoundModule
from weightlib.planner.callable_factors import (
    CallableFactors,
    IdentityCheck,
    as_bound,
    identity_checks,
    plan_callable_factors,
    with_declared_axes,
)
from weightlib.planner.callables import CallableWeight
from weightlib.planner.lora_factors import PlannedFactors, shard_factors
from weightlib.planner.outputs import Output
from weightlib.planner.planner import Planner
from weightlib.planner.rank_plan import RankPlan
from weightlib.splits import Mesh


class UnmergedPlan:
    """What one rank reads of one adapter."""

    def __init__(self, adapter: OpenAdapter, planner: Planner) -> None:
        """`planner` has had every weight added, with `adapter` among its adapters."""
        planner.check_splits()
        self._adapter, self._options = adapter, planner.options
        self.factors: list[PlannedFactors] = []
        self._outputs: dict[str, Output] = {}
        #: The factors that a declaration's functions make, and what shows that others may pass its functions by.
        self.callable_factors: list[CallableFactors] = []
        self.identity_checks: list[IdentityCheck] = []
        self._callables: list[CallableWeight] = []
        problems = Problems()
        for weight in planner.kept:
            with problems.collect():
                self._add(weight, planner)
        problems.raise_any()
        #: The tensors that take the place of the base's.
        self.replaced = RankPlan(
            checkpoint=planner.checkpoint,
            config=planner.options,
            outputs=self._outputs,
            callables=tuple(self._callables),
            share=planner.share,
        )

    def _add(self, weight: Bound | CallableWeight, planner: Planner) -> None:
        adapter, declaration, options = self._adapter, weight.declaration, self._options
        mesh = planner.mesh(weight.text_layer)
        if isinstance(weight, CallableWeight):
            weight = weight._replace(mesh=mesh)
        bound = weight if isinstance(weight, Bound) else as_bound(weight, adapter)
        if bound is None:
            return
        is_hooked = bound.name in planner.hooks
        if is_hooked or declaration.has_callables:
            options = options.replace(layout="fused") if is_hooked or options.layout == "checkpoint" else options
        if declaration.has_lora_functions:
            config = planner.family.config if planner.family else planner.checkpoint.config
            self.callable_factors += plan_callable_factors(adapter, bound, mesh, options, config)
        else:
            if isinstance(weight, CallableWeight):
                self.identity_checks += identity_checks(adapter, bound, options, weight.config)
            for one in arranged(with_declared_axes(bound), options.layout):
                self.factors += shard_factors(adapter, one, mesh, options)
        self._add_replaced(weight, bound, mesh, options, is_hooked)

    def _add_replaced(
        self, weight: Bound | CallableWeight, bound: Bound, mesh: Mesh, options: LoadConfig, is_hooked: bool
    ) -> None:
        parts = bound.modules
        fractions = [self._fraction_replaced(bound, part) for part in parts]
        if not any(fractions):
            return
        if is_hooked:
            raise AdapterError(
                f"{self._adapter.name} replaces {bound.name}, whose _postprocess needs the weights around it. "
                "Merge the adapter with lora="
            )
        is_fused, is_patchy = options.layout != "checkpoint", any(0 < fraction < 1 for fraction in fractions)
        replaced = [part for part, fraction in zip(parts, fractions, strict=True) if fraction]
        if is_patchy or (is_fused and not all(fractions)):
            or_apart = "" if is_patchy else ", or pass layout='checkpoint'"
            raise AdapterError(
                f"{self._adapter.name} replaces only a part of {bound.name}, in {replaced[0].stored.label()}, "
                f"so it cannot be returned without the base. Merge the adapter with lora={or_apart}"
            )
        if isinstance(weight, CallableWeight):
            self._callables.append(weight)
            return
        if is_fused:
            share = layouts.lay_out(bound, mesh, self._options)
        else:
            share = layouts.as_stored(bound._replace(parts=[[part] for part in replaced]), mesh, self._options)
        self._outputs.update((output.name, output) for output in share.outputs)

    def _fraction_replaced(self, bound: Bound, part: BoundModule) -> float:
        targets = find_targets(self._adapter, part.stored, bound.declaration)
        replaced = replacements(targets, tied_target(self._adapter, part.stored))
        whole = Lazy.zeros(part.content.shape, torch.uint8)
        return sum(target.block(whole).nbytes for target, _ in replaced) / max(whole.nbytes, 1)


def open_unmerged(checkpoint: Checkpoint, named: object) -> OpenAdapter:
    """The adapter of this name in the checkpoint; or `named` as a source."""
    if isinstance(named, str):
        if named in checkpoint.adapters:
            named = checkpoint.adapters[named]
        elif "/" not in named and not os.path.exists(named):
            raise AdapterError(
                f"{checkpoint.name} has no adapter named {named!r}{did_you_mean(named, checkpoint.adapters)}. "
                "Register it with checkpoint.add_adapter(name, source), or pass its path"
            )
    adapter = open_adapter(as_adapter(named))
    adapter.merges = False
    config = adapter.config
    refused = list(config.special) if config.kind.has_pair else [f"peft_type {config.peft_type}"]
    if any(TOKENS in entry.parts for entry in adapter.entries):
        refused.append("trainable_token_indices")
    if refused:
        raise AdapterError(
            f"{adapter.name} has {' and '.join(refused)}, which A, B and a scale cannot express without the base "
            "weights. Merge it with lora="
        )
    return adapter
