"""The destination of a first load: tensors that are made for it."""

import traceback
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from weightlib.collector import collector_paused
from weightlib.errors import ConfigError, DeclarationError, at_resource_limits, running, warn
from weightlib.loading.group import lone_executor
from weightlib.loading.mapped import mapped_tensors
from weightlib.planner.outputs import Output
from weightlib.planner.rank_plan import RankPlan
from weightlib.runtime.devices import wait_for
from weightlib.runtime.executor import Executor
from weightlib.runtime.memory import allocate
from weightlib.weights.module import PostProcess
from weightlib.weights.stored import same_bits


@dataclass
class NewTensors:
    """A rank's tensors, and how they relate to the outputs of its plan."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    outputs: dict[str, Output] = field(default_factory=dict)
    #: Outputs that share the memory of the output named.
    shared: dict[str, str] = field(default_factory=dict)
    #: By module: the names that `post_process` returned.
    repacked: dict[str, set[str]] = field(default_factory=dict)


@at_resource_limits()
def load_new(plan: RankPlan, executor: Executor, post_process: PostProcess | None = None) -> NewTensors:
    if post_process is not None and not callable(post_process):
        raise ConfigError(f"post_process must be a function, not a {type(post_process).__name__}")
    new = NewTensors(outputs=dict(plan.outputs))
    try:
        _read_outputs(new, plan, executor)
        _share_ties(new, plan)
        _run_callables(new, plan, executor)
        if post_process is not None:
            _post_process(new, post_process)
            wait_for(plan.config.device)
    except BaseException as error:
        # A kept error must not keep the outputs alive through its frames.
        new.tensors.clear()
        traceback.clear_frames(error.__traceback__)
        raise
    return new


def _read_outputs(new: NewTensors, plan: RankPlan, executor: Executor) -> None:
    aliases, device = plan.ties.aliases, plan.config.device
    own = [output for name, output in plan.outputs.items() if name not in aliases]
    if plan.config.mmap:
        tensors = mapped_tensors(own)
    else:
        with collector_paused():
            tensors = {output.name: allocate(output.shape, output.dtype, device) for output in own}
            fills = [output.fill(tensors[output.name]) for output in own]
            fills += [(check, allocate(check.shape, check.dtype, torch.device("cpu"))) for check in plan.data_checks]
        executor.fill(fills)
    new.tensors = {name: tensors[aliases.get(name, name)] for name in plan.outputs}


def _share_ties(new: NewTensors, plan: RankPlan) -> None:
    """A tensor that is stored twice is kept once, if the two are equal."""
    tensors = new.tensors
    for name, other in plan.ties.copies.items():
        if tensors[name].is_meta:
            continue
        if same_bits(tensors[name], tensors[other]):
            tensors[name] = tensors[other]
        else:
            warn(f"the config ties {name} to {other}, but the checkpoint stores different values; both are kept")
    pairs = {**plan.ties.aliases, **plan.ties.copies}.items()
    new.shared = {name: other for name, other in pairs if tensors.get(name) is tensors[other]}


def _run_callables(new: NewTensors, plan: RankPlan, executor: Executor) -> None:
    # Ranks differ in these weights, so they cannot share the reading of them.
    alone = lone_executor(plan.config)
    for output in plan.run_callables(alone):
        new.tensors[output.name] = allocate(output.shape, output.dtype, plan.config.device)
        alone.fill([output.fill(new.tensors[output.name])])
        new.outputs[output.name] = output.without_source()
    executor.bytes_read += alone.bytes_read


def _post_process(new: NewTensors, hook: PostProcess) -> None:
    """Each module's old tensors are let go as it is handed over, so that their memory is freed at once."""
    modules = defaultdict(list)
    for name in new.tensors:
        modules[new.outputs[name].module].append(name)
    kept: dict[str, torch.Tensor] = {}
    for module, names in modules.items():
        with running("post_process", module):
            returned = hook(module, {name: new.tensors.pop(name) for name in names})
        is_valid = isinstance(returned, Mapping) and all(isinstance(t, torch.Tensor) for t in returned.values())
        if not is_valid or kept.keys() & returned.keys():
            raise DeclarationError(f"post_process must return {module}'s tensors, under names that no other has")
        kept.update(returned)
        new.repacked[module] = set(returned)
    new.tensors = kept
