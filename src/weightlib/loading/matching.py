"""Decides which of a module's tensors each output of a plan goes to."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from weightlib.errors import CheckpointError, ConfigError, Problems, did_you_mean
from weightlib.lazy.tensor import Lazy
from weightlib.loading.converted_outputs import ConvertedOutputs, convert_outputs
from weightlib.loading.parameters import Slot
from weightlib.loading.stored_forms import form_tensors
from weightlib.models.conventions import TRAINING_ONLY
from weightlib.options import whole_model_options
from weightlib.planner.model import bind_model
from weightlib.planner.outputs import Output
from weightlib.planner.rank_plan import RankPlan
from weightlib.planner.resolving import plan_of
from weightlib.weights.names import any_of

_LEGACY_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_HINTS = 8
#: Buffers that modules compute for themselves, though they may list them in their state_dict.
_COMPUTED_BUFFER = re.compile(r"(inv_freq|_cached|_cache|position_ids|_mask|attn\.bias|num_batches_tracked)$").search
#: By declared weight: the module's name for it, and its values.
_Placed: TypeAlias = dict[str, tuple[str, Output]]


class Matches(NamedTuple):
    #: By the module's name for the tensor.
    outputs: dict[str, Output]
    #: Outputs that are knowingly left out.
    unused: list[str]


class Matcher:
    def __init__(
        self, module: nn.Module, slots: dict[str, Slot], rename: Callable[[str], str] | None, plan: RankPlan, model: Any
    ) -> None:
        """`model` is the transformers model whose conversion tables apply, if there is one."""
        if not (rename is None or callable(rename)):
            raise ConfigError("rename must be a function of a name")
        self._module, self._slots, self._plan = module, slots, plan
        self._model, self._rename = model, rename or str
        self._converted = ConvertedOutputs()
        self._is_ignored = any_of(plan.config.ignore)
        self._prefix = (
            f"{prefix}." if (prefix := getattr(module if model is None else model, "base_model_prefix", "")) else ""
        )
        self._roots = (plan.root, *plan.family_roots) if plan.family_roots else ("",)

    def match(self, outputs: Mapping[str, Output]) -> Matches:
        """Raises unless every output has a place and every parameter has an output."""
        plan, roots = self._plan, self._roots
        problems = Problems()
        if self._model is not None and plan.config.layout == "checkpoint":
            self._converted = self._convert(outputs)
        converted = self._converted
        matched = {name: output for name, output in converted.made.items() if self._is_wanted(name)}
        unplaced = {name: output for name, output in converted.made.items() if name not in matched}
        for name, output in outputs.items():
            if name in converted.consumed:
                continue
            place = self._find(name, roots)
            if place is None:
                unplaced[name] = output
            elif matched.setdefault(place, output) is not output:
                problems.add(CheckpointError(f"{name} and {matched[place].name} both match {place}: pass rename="))
        if unplaced and plan.family_roots and plan.config.layout == "checkpoint":
            self._match_other_forms(unplaced, matched)
        for name, other in plan.ties.aliases.items():
            if name not in converted.consumed and (place := self._find(name, roots)) is not None:
                matched.setdefault(place, outputs[other])

        matched |= self._training_only(matched)
        self._report_unfilled(matched, unplaced, problems)
        placed = [
            *(output.name for place, output in matched.items() if place not in converted.made),
            *converted.consumed,
        ]
        for name in unplaced:
            is_copy = plan.ties.aliases.get(name) in placed
            if name in converted.held_back:
                problems.add(CheckpointError(converted.held_back[name]))
            elif not (is_copy or self._may_leave_out(name, roots, placed)):
                problems.add(
                    CheckpointError(
                        f"{name} has no place in the {type(self._module).__name__}: check that the module is built "
                        "from this checkpoint's config and for this layout, or pass rename= or ignore="
                    )
                )
        problems.raise_any()
        return Matches(matched, list(unplaced))

    def _convert(self, outputs: Mapping[str, Output]) -> ConvertedOutputs:
        names: dict[str, str] = {}
        for name in (*outputs, *self._plan.ties.aliases):
            renamed = self._rename(name) or name
            # Where the caller names the very place, the tables have no say.
            if not self._is_ignored(name) and (renamed == name or renamed not in self._slots):
                names.setdefault(renamed, name)
        own = [name for name, slot in self._slots.items() if slot.persistent]
        converted = convert_outputs(self._model, own, self._plan, outputs, names)
        dropped = self._plan.checkpoint.dropped_prefix
        if dropped and any(name.startswith(dropped) for name in own):
            # The module may be the very one that put the prefix there.
            return convert_outputs(self._model, own, self._plan, outputs, {dropped + k: v for k, v in names.items()})
        return converted

    def _is_wanted(self, place: str) -> bool:
        return place in self._slots and not self._is_ignored(place)

    def _training_only(self, matched: Mapping[str, Output]) -> Iterator[tuple[str, Output]]:
        """Those that have no memory yet get random values, as in transformers, but the same on every rank."""
        for name, slot in self._slots.items():
            if name not in matched and TRAINING_ONLY.search(name) and self._is_wanted(name) and slot.local.is_meta:
                values = torch.rand(slot.tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
                value = Lazy.constant(values, name).to(self._plan.config.dtype or slot.tensor.dtype)
                yield name, Output(name, name, "weight", value.shape, value)

    def _find(self, name: str, roots: Sequence[str]) -> str | None:
        if self._is_ignored(name):
            return None
        found = (n for n in self._spellings(name, roots) if n in self._slots and self._slots[n].persistent)
        return next(found, None)

    def _spellings(self, name: str, roots: Sequence[str]) -> Iterator[str]:
        if (converted := self._converted.renamed.get(name, name)) != name:
            yield from (converted.removeprefix(self._prefix), self._prefix + converted, converted)
        name = self._rename(name) or name
        names = [name, *(name.removesuffix(old) + new for old, new in _LEGACY_ENDINGS.items() if name.endswith(old))]
        # transformers keeps a stack of experts as a bare parameter.
        names += [name.removesuffix(".weight")] if ".experts." in name else []
        # The module may be the very one that put the prefix there.
        names += [dropped + each for each in names if (dropped := self._plan.checkpoint.dropped_prefix)]
        for each in names:
            yield each
            yield self._prefix + each
            yield each.removeprefix(self._prefix)
            if len(roots) > 1 and each.startswith(roots[0]):
                for root in roots[1:]:
                    yield root + each.removeprefix(roots[0])
                    yield (root + each.removeprefix(roots[0])).removeprefix(self._prefix)

    def _match_other_forms(self, unplaced: dict[str, Output], matched: dict[str, Output]) -> None:
        """The module may hold a weight as the fused layout does, or in another form that its family declares."""
        by_weight: dict[str, list[Output]] = defaultdict(list)
        for output in unplaced.values():
            by_weight[output.declared].append(output)
        found = self._as_fused(by_weight, matched)
        if self._fitting(found) < len(by_weight):
            # One name may stand for either orientation, and one square stack does not show which. All together do.
            declared = self._as_declared(by_weight, matched)
            found = found | declared if self._fitting(found | declared) > self._fitting(found) else found
        for name, (place, output) in found.items():
            matched[place] = output
            for stored in by_weight[name]:
                del unplaced[stored.name]

    def _fitting(self, found: _Placed) -> int:
        return sum(self._slots[place].tensor.shape == output.shape for place, output in found.values())

    def _as_fused(self, by_weight: Mapping[str, Sequence[Output]], taken: Container[str]) -> _Placed:
        """Where fusing only renames a tensor or stacks experts."""
        found = {}
        for name, stored in by_weight.items():
            if (place := self._find(name, ("model.", *self._roots))) and place not in taken:
                if _are_plain_experts(stored):
                    found[name] = place, self._fused_outputs[name]
                elif len(stored) == 1 and stored[0].same_when_fused:
                    found[name] = place, stored[0]
        return found

    def _as_declared(self, by_weight: Mapping[str, Sequence[Output]], taken: Container[str]) -> _Placed:
        """Where a form has the weight as one tensor, which is the stored one under another name, or a stack."""
        plan = self._plan
        found: _Placed = {}
        for bound in bind_model(plan.checkpoint, whole_model_options(plan.config)).bound:
            if not (stored := by_weight.get(bound.name)):
                continue
            for form in form_tensors(bound):
                places = (self._find(name, ("",)) for name in form.names(plan.family_roots))
                place = next((place for place in places if place and place not in taken), None)
                if place is None or len(form.infos) > 1 or form.is_per_expert:
                    continue
                if _are_plain_experts(stored):
                    found.setdefault(bound.name, (place, form.of_fused(self._fused_outputs[bound.name])))
                elif form.differs_only_in_name and len(stored) == 1 and stored[0].packed is None:
                    found.setdefault(bound.name, (place, stored[0]))
        return found

    @cached_property
    def _fused_outputs(self) -> Mapping[str, Output]:
        return plan_of(self._plan.checkpoint, self._plan.config.replace(layout="fused")).outputs

    def _report_unfilled(
        self, matched: Mapping[str, Output], unplaced: Mapping[str, Output], problems: Problems
    ) -> None:
        has_packed_experts = any(output.packed and output.expert is not None for output in unplaced.values())
        filled = {self._slots[name] for name in matched}
        unfilled = [slot for slot in dict.fromkeys(self._slots.values()) if slot not in filled]
        for n, slot in enumerate(slot for slot in unfilled if not self._is_ignored(slot.name)):
            kind = "parameter" if isinstance(slot.tensor, nn.Parameter) else "buffer"
            is_saved = slot.persistent and not slot.local.is_meta and not _COMPUTED_BUFFER(slot.name)
            if (kind == "parameter" or is_saved) and not TRAINING_ONLY.search(slot.name):
                hint = did_you_mean(slot.name, unplaced) if n < _HINTS else ""
                if has_packed_experts and ".experts." in slot.name:
                    hint = " (its experts are packed and stored one by one: pass dequantize=True to stack them)"
                problems.add(
                    CheckpointError(
                        f"the {kind} {slot.name} gets no value from {self._plan.checkpoint.name}{hint}: check "
                        "the module's config and the layout, pass rename=, or list it in ignore= and fill it yourself"
                    )
                )
            elif slot.local.is_meta:
                problems.add(
                    ConfigError(
                        f"the buffer {slot.name} is on the meta device, and the checkpoint has no value for it. "
                        "Build the module under accelerate's init_empty_weights(include_buffers=False), or compute "
                        "the buffer first; to_empty would leave it as garbage"
                    )
                )

    def _may_leave_out(self, name: str, roots: Sequence[str], placed: Sequence[str]) -> bool:
        """Whether the caller, or the way that the module is built, shows that it wants no such tensor."""
        spellings = list(self._spellings(name, roots))
        converted = self._converted.renamed.get(name, name)
        if self._is_ignored(name) or self._is_ignored(converted) or any(each in self._slots for each in spellings):
            return True
        if not self._prefix:
            return False
        # A transformers model: it may list the tensor, switch its submodule off, or have another task's head.
        is_listed = any_of(getattr(self._module, "_keys_to_ignore_on_load_unexpected", None) or ())
        if any(is_listed(spelling) or self._is_switched_off(spelling) for spelling in spellings):
            return True
        renamed = (self._converted.renamed.get(other, other) for other in placed)
        is_head = not converted.startswith(self._prefix) and any(other.startswith(self._prefix) for other in renamed)
        parent = converted.rpartition(".")[0] + "."
        return is_head and not any(own.startswith(parent) for own in self._slots)

    def _is_switched_off(self, name: str) -> bool:
        """Whether a module on the way to `name` is set to None, as BERT's pooler may be."""
        owner: object = self._module
        for part in name.split(".")[:-1]:
            owner = getattr(owner, part, False)
            if not isinstance(owner, nn.Module):
                break
        return owner is None


def _are_plain_experts(outputs: Sequence[Output]) -> bool:
    return all(output.expert is not None and output.packed is None for output in outputs)
