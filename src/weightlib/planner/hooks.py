"""Weights whose class has a `_postprocess`, which sees the rank's share of them all together, on the device."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple, TypeAlias

import torch

from weightlib.errors import DeclarationError, running
from weightlib.lazy.tensor import Lazy
from weightlib.options import LoadConfig
from weightlib.planner.callables import CallableWeight
from weightlib.planner.outputs import Output
from weightlib.runtime.executor import Executor
from weightlib.weights.contents import is_ordinary_float
from weightlib.weights.module import WeightModule
from weightlib.weights.names import fill_layer, module_of

#: The component of what a hook made of packed data, whose layout only the hook knows.
REPACKED = "repacked"


class ClassHook(NamedTuple):
    owner: WeightModule
    layer: int | None
    stack: str


class HookedWeights(NamedTuple):
    hook: ClassHook
    members: "Sequence[Output | LateWeight]"
    options: LoadConfig

    @property
    def name(self) -> str:
        return self.members[0].name

    @property
    def names(self) -> list[str]:
        """As the hook gets them. Only `run` can tell what it returns."""
        return [name for m in self.members for name in ([m.name] if isinstance(m, Output) else m.names)]

    @property
    def values(self) -> list[Lazy]:
        return [value for m in self.members for value in ([m.value] if isinstance(m, Output) else m.values)]

    def run(self, values: Sequence[Lazy], executor: Executor) -> list[Output]:
        remaining, outputs = iter(values), []
        for member in self.members:
            if isinstance(member, Output):
                outputs.append(member._replace(source=next(remaining), expert=None))
            else:
                outputs += member.run(list(islice(remaining, len(member.values))), executor)
        device = torch.device("cpu") if self.options.device.type == "meta" else self.options.device
        read = executor.tensors([output.value for output in outputs], device)
        with torch.inference_mode(False):
            given = {output.name: tensor.view(output.shape) for output, tensor in zip(outputs, read, strict=True)}
        versions = {name: tensor._version for name, tensor in given.items()}
        returned = self._called(given, device)
        same = {name for name, t in given.items() if returned.get(name) is t and t._version == versions[name]}
        return [output._replace(made_by=self.name) for output in _described(returned, outputs, same)]

    def _called(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        """The hook has the names as they are declared, with `{i}`, so that `tensor[self.name]` works in any layer."""
        owner, layer, _ = self.hook
        modules = {module_of(leaf.name) for leaf in owner.get_components()}
        templates = {fill_layer(module, layer): module for module in modules}

        def declared(name: str) -> str:
            module, dot, last = name.rpartition(".")
            return templates.get(name) or templates.get(module, module) + dot + last

        with running("_postprocess", self.name):
            returned: object = owner._postprocess({declared(n): t for n, t in tensors.items()}, device, self.options)
        if isinstance(returned, torch.Tensor) and len(tensors) == 1:
            returned = dict.fromkeys(tensors, returned)
        pairs = list(returned.items()) if isinstance(returned, Mapping) else []
        if not pairs or not all(isinstance(name, str) and isinstance(t, torch.Tensor) for name, t in pairs):
            raise DeclarationError(f"{type(owner).__name__}._postprocess must return a mapping of tensors by name")
        return {fill_layer(name, layer): tensor for name, tensor in pairs}


#: A weight whose outputs only a user's own functions can tell.
LateWeight: TypeAlias = CallableWeight | HookedWeights


def with_hooks(
    members: Iterable[tuple[Output | LateWeight, Sequence[ClassHook]]], options: LoadConfig
) -> Iterator[Output | LateWeight]:
    """Each run of members with the same outermost hook, as one."""
    for hooks, run in groupby(members, lambda member: member[1][:1]):
        if hooks:
            yield HookedWeights(hooks[0], list(with_hooks(((m, own[1:]) for m, own in run), options)), options)
        else:
            yield from (member for member, _ in run)


def _described(returned: Mapping[str, torch.Tensor], before: Sequence[Output], same: set[str]) -> Iterator[Output]:
    """A module keeps its description only if the hook has left all of it alone."""
    old = {output.name: output for output in before}
    changed = {output.module for output in before if output.name not in same}
    was_packed = any(output.packed for output in before if output.module in changed)
    for name, tensor in returned.items():
        value = Lazy.constant(tensor.detach(), name)
        if name in old and old[name].module not in changed:
            yield old[name]._replace(source=value, expert=None)
            continue
        module = old[name].module if name in old else module_of(name)
        is_plain = not (old[name].packed if name in old else was_packed) and is_ordinary_float(tensor.dtype)
        component = "weight" if is_plain else REPACKED
        yield Output(name, module, component, value.shape, value, declared=name)
