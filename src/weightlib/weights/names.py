"""Finds declared names in a checkpoint, and accounts for every tensor in it."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from weightlib.checkpoint import Checkpoint, StoredTensor
from weightlib.errors import CheckpointError, DeclarationError, Problems, did_you_mean
from weightlib.lazy.steps import check
from weightlib.lazy.tensor import Lazy

EXPERT = "{expert_id}"
_HINTS = 8


class Verbatim(str):
    """A name that was found in a checkpoint, and so is no template."""


def fill_layer(template: str, layer: int | None) -> str:
    if "{i" not in template or isinstance(template, Verbatim):
        return template
    if layer is None:
        if "{i}" in template or "{i_1}" in template:
            raise DeclarationError(f"{template} belongs to a layer: give a layer_id")
        return template
    return template.replace("{i}", str(layer)).replace("{i_1}", str(layer + 1))


def module_of(name: str) -> str:
    """The module that a weight or bias belongs to."""
    head, _, last = name.rpartition(".")
    return head if head and last in ("weight", "bias") else name


def any_of(patterns: Iterable[str]) -> Callable[[str], object]:
    """Searches a name for any of these regular expressions. With none, it finds nothing."""
    searches = [re.compile(pattern).search for pattern in patterns]
    return lambda name: any(search(name) for search in searches)


class Names:
    """One plan's use of a checkpoint's names.

    `root` is a pair: declared names begin with its first, where this checkpoint's begin with its second.
    """

    def __init__(self, checkpoint: Checkpoint, root: tuple[str, str] = ("", "")) -> None:
        self.checkpoint = checkpoint
        self.tensors = checkpoint.tensors
        self.root = root
        # A declaration that is written for these very files may spell out the prefix that was dropped.
        prefix, is_bare = checkpoint.dropped_prefix, root == ("", "")
        modules = {"".join(name.partition(".")[:2]) for name in self.tensors} if prefix and is_bare else ()
        self._with_dropped_prefix = tuple(prefix + module for module in modules)
        self.claimed: set[str] = set()
        #: Tensors that may be left over if they are all zeros.
        self.zeros_allowed: set[str] = set()
        #: The tensors that were put together from their pieces, and those whose data went into the plan itself.
        self.joined: dict[str, Lazy] = {}
        self.read_early: dict[str, torch.Tensor] = {}
        self._written_off: set[str] = set()
        self._hints_left = _HINTS

    def resolve(self, template: str, layer: int | None) -> str:
        """The stored name, or the pattern of the experts' names."""
        declared, stored = self.root
        if template.startswith(self._with_dropped_prefix) and not isinstance(template, Verbatim):
            template = template.removeprefix(self.checkpoint.dropped_prefix)
        if declared != stored and template.startswith(declared) and not isinstance(template, Verbatim):
            template = stored + template.removeprefix(declared)
        return fill_layer(template, layer)

    def companion(self, weight: str, component: str) -> str:
        """The name of a component of the module whose float weight would be named `weight`."""
        if weight == "weight" or weight.endswith(".weight"):
            return weight.removesuffix("weight") + component
        # Stacked experts are bare parameters: gate_up_proj, gate_up_proj_blocks, gate_up_proj_scale_inv.
        if component.startswith("_weight_"):  # torchao's: _gate_up_proj_qdata.
            parent, dot, last = weight.rpartition(".")
            return f"{parent}{dot}_{last}{component.removeprefix('_weight')}"
        appended = f"{weight}_{component}"
        if not component.startswith("weight") or appended in self.tensors:
            return appended
        return weight + component.removeprefix("weight")

    def claim(self, name: str) -> StoredTensor:
        """A stored tensor, which now counts as used."""
        if name not in self.tensors:
            raise self._missing(name)
        self.claimed.add(name)
        return self.tensors[name]

    def _missing(self, name: str) -> CheckpointError:
        packed = (self.companion(name, part) for part in ("qweight", "weight_packed", "blocks", "_weight_qdata"))
        if found := next((other for other in packed if other in self.tensors), None):
            return CheckpointError(
                f"{name} is missing from {self.checkpoint.name}, which holds the quantized {found} instead: "
                "add the quantization_config that belongs to these files to config.json"
            )
        hint = ""
        if self._hints_left:
            self._hints_left -= 1
            numbers = re.findall(r"\d+", name)[:1]
            alike = (n for n in self.tensors if n not in self.claimed and all(d in n for d in numbers))
            hint = did_you_mean(name, alike)
        return CheckpointError(
            f"{name} is missing from {self.checkpoint.name}{hint}: "
            "check that the files are complete and belong to this config. To load without it, list it in ignore="
        )

    def write_off(self, weights: Iterable[str]) -> None:
        """These weights are left out, or their faults reported, so their other tensors are not unexpected."""
        self._written_off.update(weights)

    def is_written_off(self, name: str) -> bool:
        """Whether `name` is such a weight, or a component of one."""
        if not self._written_off or name.endswith("bias"):
            return name in self._written_off
        ends = [n for n, character in enumerate(name) if character in "._"]
        return any({name, name[:n], f"{name[:n]}.weight"} & self._written_off for n in ends[-4:] or [0])

    def leftovers(self, ignored: Sequence[str], problems: Problems, reason: str) -> list[Lazy]:
        """Report tensors that nothing claimed and no pattern ignores. Returns checks for those that must be zero."""
        if len(self.claimed) == len(self.tensors):
            return []
        checks = []
        is_ignored = any_of(ignored)
        for name, tensor in self.tensors.items():
            if name in self.claimed or is_ignored(name) or self.is_written_off(name):
                continue
            error = CheckpointError(f"{name} in {self.checkpoint.name} is unexpected: {reason}")
            if name in self.zeros_allowed:
                checks.append(check("is zero", [Lazy.stored(tensor)], partial(_require_zeros, error.problems[0])))
            else:
                problems.add(error)
        return checks


def _require_zeros(problem: str, tensor: torch.Tensor) -> None:
    if tensor.any():
        raise CheckpointError(problem)
