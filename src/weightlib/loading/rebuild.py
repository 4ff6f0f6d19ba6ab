"""Reloads the tensors that callables, a class's hook or `post_process` make, which no patch can describe."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from weightlib.errors import DeclarationError
from weightlib.lazy.tensor import Lazy
from weightlib.loading.resident import PostProcessHook, Resident
from weightlib.planner.hooks import LateWeight
from weightlib.planner.outputs import Output
from weightlib.planner.rank_plan import RankPlan
from weightlib.runtime.devices import wait_for
from weightlib.runtime.executor import Executor
from weightlib.weights.contents import can_cast
from weightlib.weights.names import module_of

AFRESH = "Load it afresh instead"


class Rebuild(NamedTuple):
    """Tensors that functions need whole, so that they are made afresh and then copied into place."""

    names: Sequence[str]
    outputs: Sequence[Output]
    callables: Sequence[LateWeight]

    def run(self, values: Sequence[Lazy], resident: Resident, executor: Executor) -> None:
        remaining, device = iter(values), resident.options.device
        outputs = [output._replace(source=next(remaining), expert=None) for output in self.outputs]
        for weight in self.callables:
            for output in weight.run([next(remaining) for _ in weight.values], executor):
                old = resident.outputs.get(output.name)
                if old is None or output.packed != old.packed or not converts(output, old):
                    raise _changed(output.name)
                outputs.append(output._replace(source=output.source.to(old.dtype)))
        made = executor.tensors([output.value for output in outputs], device)
        fresh = {output.name: tensor.view(output.shape) for output, tensor in zip(outputs, made, strict=True)}
        if resident.post_process is not None:
            fresh = _repacked(fresh, resident, resident.post_process)
        destination = resident.destination
        for name in {*fresh, *self.names}:
            held, new = destination.tensors.get(name), fresh.get(name)
            if held is None or new is None or (held.shape, held.dtype) != (new.shape, new.dtype):
                raise _changed(name)
        for name, tensor in fresh.items():
            destination.mark(name)
            with torch.inference_mode():
                destination.tensors[name].copy_(tensor)
        wait_for(device)


def _changed(name: str) -> DeclarationError:
    return DeclarationError(f"{name} now has another name, shape or dtype than when it was loaded. {AFRESH}")


def _repacked(
    tensors: Mapping[str, torch.Tensor], resident: Resident, hook: PostProcessHook
) -> dict[str, torch.Tensor]:
    modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        modules[resident.outputs[name].module][name] = tensor
    fresh: dict[str, torch.Tensor] = {}
    for module, own in modules.items():
        returned: object = hook(module, own)
        if not isinstance(returned, Mapping) or returned.keys() != resident.repacked[module]:
            raise DeclarationError(f"post_process gives other names for {module} than when it was loaded. {AFRESH}")
        fresh.update(returned)
    return fresh


def plan_rebuilds(resident: Resident, plan: RankPlan, outputs: Mapping[str, Output]) -> Iterator[Rebuild]:
    made = outputs_by_maker(resident, plan)
    if resident.post_process is None:
        yield from (Rebuild([o.name for o in made[weight.name]], (), [weight]) for weight in plan.callables)
        return
    # post_process needs each module whole, and a class's hook may make several modules at once.
    together = {output.module: frozenset({output.module}) for output in resident.outputs.values()}
    for own in made.values():
        joined = frozenset(module for output in own for module in together[output.module])
        together |= dict.fromkeys(joined, joined)
    groups: dict[frozenset[str], tuple[list[Output], list[LateWeight]]] = defaultdict(lambda: ([], []))
    for name, output in outputs.items():
        if name in resident.outputs:
            groups[together[resident.outputs[name].module]][0].append(output)
    for weight in plan.callables:
        groups[together[made[weight.name][0].module]][1].append(weight)
    for modules, members in groups.items():
        yield Rebuild([name for module in modules for name in resident.repacked[module]], *members)


def outputs_by_maker(resident: Resident, plan: RankPlan) -> dict[str, list[Output]]:
    """By the name of each of the plan's weights with callables or a hook: the resident outputs that it makes."""
    made: dict[str, list[Output]] = {weight.name: [] for weight in plan.callables}
    # A pre-sharded folder does not record what made its tensors.
    by_module = {module_of(name): weight.name for weight in plan.callables for name in weight.names}
    for name, old in resident.outputs.items() if made else ():
        maker = old.made_by or (name if name in made else by_module.get(old.module))
        if maker in made and name not in plan.outputs:
            made[maker].append(old)
    return made


def converts(new: Output, old: Output) -> bool:
    return new.dtype == old.dtype or (new.packed is None and can_cast(new.dtype, old.dtype))
