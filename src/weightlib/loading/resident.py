"""Weights that are in place, and the writes that would bring them to a new plan."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

import torch

from weightlib.checkpoint import Checkpoint, ModelConfig
from weightlib.errors import CheckpointError, DeclarationError, Problems
from weightlib.lazy.sources import by_leading_index
from weightlib.lazy.tensor import Lazy, Patch, Shape
from weightlib.lora.option import Adapter
from weightlib.options import LoadConfig
from weightlib.planner.blueprint import Blueprint, fill_of
from weightlib.planner.callables import Opaque
from weightlib.planner.model import PlannedModel, Share
from weightlib.planner.outputs import Output
from weightlib.runtime.executor import Executor
from weightlib.runtime.staging import wait_for
from weightlib.splits import Mesh
from weightlib.weights.contents import is_ordinary_float
from weightlib.weights.module import PostProcess
from weightlib.weights.stored import all_equal

#: A part of an output: its corner and its sizes. The empty spot is the whole output.
Spot: TypeAlias = tuple[Shape, ...]
WHOLE: Spot = ()
_AFRESH = "Load it afresh instead"


@dataclass
class Resident:
    tensors: dict[str, torch.Tensor]
    outputs: dict[str, Output]
    #: Outputs that share the memory of the output named.
    shared: dict[str, str]
    #: By module: the names that `post_process` returned.
    repacked: dict[str, set[str]]
    options: LoadConfig
    share: Share
    #: `None` after a pre-sharded load, whose files hold only this rank's finished tensors.
    base: Checkpoint | None
    model_config: ModelConfig | None
    #: What the stored names of the text model begin with.
    root: str
    post_process: PostProcess | None
    #: The merged adapters, pinned to the versions that were read.
    adapters: list[Adapter] | None = None
    #: By output: the parts that hold an adapter, and those that a failed reload may have written.
    adapted: dict[str, set[Spot]] = field(default_factory=dict)
    stale: dict[str, set[Spot]] = field(default_factory=dict)


class Write(NamedTuple):
    """The smallest unit of a reload."""

    #: The outputs that it writes, and which part of them. A check writes none.
    names: Sequence[str]
    spot: Spot
    values: Sequence[Lazy]
    #: Where its one value goes; or else what to do with its values, once they are read.
    target: torch.Tensor | Callable[[Sequence[Lazy], Executor], None]


def spot_of(patch: Patch) -> Spot:
    return patch.corner, tuple(patch.runs[axis].size for axis in patch.axes)


def writes_for(resident: Resident, model: PlannedModel) -> list[Write]:
    """Writes that together make the resident tensors equal the plan's outputs. Raises if the two do not match."""
    blueprint = model.blueprint
    outputs, shared = _matched(resident, model)
    writes = [Write((), WHOLE, [check], _discard) for check in blueprint.checks]
    for name, other in shared.items():
        if outputs[name].value != outputs[other].value:
            problem = f"{name} shares its memory with {other}, but their new values differ. {_AFRESH}"
            writes.append(Write((), WHOLE, [all_equal([outputs[other].value, outputs[name].value], problem)], _discard))

    modules: dict[str, list[Output]] = defaultdict(list)
    opaque: dict[str, list[tuple[Opaque, Mesh]]] = defaultdict(list)
    for weight, mesh in blueprint.opaque:
        opaque[resident.outputs[weight.name].module].append((weight, mesh))
    for name, output in outputs.items():
        if resident.post_process is not None and name in resident.outputs:
            modules[resident.outputs[name].module].append(output)
        elif name not in shared:
            writes += _patch_writes(output, resident.tensors[name])
    for module in dict.fromkeys([*modules, *opaque]):
        plain, weights = modules[module], opaque[module]
        names = [*(output.name for output in plain), *(weight.name for weight, _ in weights)]
        values = [*(output.value for output in plain), *(value for weight, _ in weights for value in weight.values)]
        writes.append(Write(names, WHOLE, values, partial(_write_module, resident, blueprint, module, plain, weights)))
    return writes


def _matched(resident: Resident, model: PlannedModel) -> tuple[dict[str, Output], dict[str, str]]:
    """The new outputs under the resident names and in the resident dtypes, and which must share memory."""
    blueprint, new_root = model.blueprint, model.root
    rename = resident.options.layout == "checkpoint" and new_root != resident.root
    available = blueprint.outputs | {name: blueprint.outputs[other] for name, other in blueprint.ties.same.items()}
    opaque = {weight.name for weight, _ in blueprint.opaque}
    problems = Problems()
    old_heads, new_heads = ((share.heads, share.kv_heads) for share in (resident.share, model.share))
    if old_heads != new_heads and all(old_heads + new_heads):
        problems.add(CheckpointError(f"the new source's config divides attention into other heads. {_AFRESH}"))
    matched: dict[str, Output] = {}
    used = set(blueprint.ties.same)
    for name, old in resident.outputs.items():
        key = new_root + name.removeprefix(resident.root) if rename and name not in available else name
        used.add(key)
        new = available.get(key)
        if name in opaque:
            continue
        if new is None:
            problems.add(CheckpointError(f"{name} is loaded, but the new source gives no such tensor. {_AFRESH}"))
        elif new.shape != old.shape or new.packed != old.packed or not _converts(new, old):
            problems.add(CheckpointError(f"{name} is loaded as {_form(old)}, but would now be {_form(new)}. {_AFRESH}"))
        else:
            matched[name] = new._replace(name=name, source=new.source.to(old.dtype))
    shared = dict(resident.shared)
    for key in sorted((available.keys() | opaque) - used):
        # A trainer's state_dict lists a tied head that the files left out.
        twin = blueprint.ties.claimed.get(key, "")
        twin = resident.root + twin.removeprefix(new_root) if rename and twin else twin
        if twin in matched:
            matched[key] = available[key]._replace(source=available[key].source.to(matched[twin].dtype))
            shared[key] = twin
        else:
            problems.add(CheckpointError(f"the new source gives {key}, which has no place in memory. {_AFRESH}"))
    problems.raise_any()
    return matched, shared


def _converts(new: Output, old: Output) -> bool:
    return new.dtype == old.dtype or (new.packed is None and all(map(is_ordinary_float, (new.dtype, old.dtype))))


def _form(output: Output) -> str:
    packed = f" in {output.packed.format} {dict(output.packed.params)}" if output.packed else ""
    return f"{list(output.shape)} {output.dtype}{packed}"


def _patch_writes(output: Output, tensor: torch.Tensor) -> Iterator[Write]:
    value, target = fill_of(output, tensor)
    for whole in value.patches:
        for patch in by_leading_index(whole) if output.expert_layer is not None else (whole,):
            yield Write((output.name,), spot_of(patch), [value._replace(patches=(patch,))], target)


def _discard(values: Sequence[Lazy], executor: Executor) -> None:
    executor.tensors(values, torch.device("cpu"))


def _write_module(
    resident: Resident,
    blueprint: Blueprint,
    module: str,
    plain: Sequence[Output],
    opaque: Sequence[tuple[Opaque, Mesh]],
    values: Sequence[Lazy],
    executor: Executor,
) -> None:
    """Callables need whole tensors, so the module is made afresh and then copied into place."""
    remaining = iter(values)
    outputs = [output._replace(source=next(remaining), expert=None) for output in plain]
    for weight, mesh in opaque:
        whole = executor.tensors([next(remaining) for _ in weight.values], torch.device("cpu"))
        output = weight.finish(whole, mesh, blueprint.options)
        outputs.append(output._replace(source=output.source.to(resident.outputs[output.name].dtype)))
    made = executor.tensors([output.value for output in outputs], blueprint.options.device)
    fresh: Mapping[str, torch.Tensor] = {o.name: t.view(o.shape) for o, t in zip(outputs, made, strict=True)}
    if resident.post_process is not None:
        fresh = resident.post_process(module, dict(fresh))
        if not isinstance(fresh, Mapping) or fresh.keys() != resident.repacked[module]:
            raise DeclarationError(f"post_process gives other names for {module} than when it was loaded. {_AFRESH}")
    for name, tensor in fresh.items():
        old = resident.tensors.get(name)
        if old is None or (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
            raise DeclarationError(f"{name} now has another name, shape or dtype than when it was loaded. {_AFRESH}")
        with torch.inference_mode():
            old.copy_(tensor)
    wait_for(blueprint.options.device)
