"""One plan's use of one adapter: finds its entries by name, and accounts for every tensor in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from weightlib.checkpoint import Checkpoint, ModelConfig, StoredTensor
from weightlib.conversions.origins import Origins
from weightlib.errors import AdapterError, WeightlibError
from weightlib.lora.adapter_config import AdapterConfig
from weightlib.lora.coverage import warn_of_gaps
from weightlib.lora.keys import B_BIAS, BASE, SAVED, Entry, read_entries
from weightlib.lora.restating import restate
from weightlib.models.conventions import ROOT_MODULES, without_old_levels
from weightlib.splits import Vocab
from weightlib.weights.family import TEXT, Family
from weightlib.weights.module import Selector, Variant
from weightlib.weights.names import Names, any_of


class AdapterVariant(Variant):
    """The variants that an `OpenAdapter` selects among."""


class OpenAdapter(Selector):
    """An adapter's headers and config. It selects the `LoraWeight` variant that wraps each weight.

    Public: `weight`, `config`.
    """

    config: AdapterConfig
    weight: float

    def __init__(self, files: Checkpoint, config: AdapterConfig, weight: float) -> None:
        self.checkpoint = files
        self.name = files.name
        self.config = config
        self.weight = weight
        self.entries = self._as_trained = read_entries(files, config)
        #: The names of the model that it was trained on, once its entries have been restated for the stored ones.
        self._trained_names: Sequence[str] = ()
        #: The adapters that are merged together, this one among them.
        self.peers: Sequence[OpenAdapter] = (self,)
        #: False leaves the factors out of the weights, for a caller that wants them apart.
        self.merges = True
        self.start(None, None)

    def _root(self) -> type[Variant]:
        return AdapterVariant

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the merge besides the tensors and the weight, as JSON values."""
        # The order of patterns matters, so it must survive the sorting of keys.
        patterns = {key: [*map(list, getattr(self.config, key).items())] for key in ("rank_pattern", "alpha_pattern")}
        return self.config.model_dump(mode="json", exclude={"where"}) | patterns

    @cached_property
    def unsaved(self) -> set[str]:
        """The `modules_to_save` that it has no tensor for. PEFT also lists heads that the model does not have."""
        return set(self.config.modules_to_save).difference(*(self.config.saved_as(e.name) for e in self._as_trained))

    def start(self, config: ModelConfig | None, kind: type[Family] | None) -> ModelConfig | None:
        """Begin matching with a model. Returns its config, with the vocabulary that the adapter brings."""
        #: Whether a family says how the model's matrices are oriented.
        self.has_family = False
        #: The base's vocabulary size, if this adapter brings another.
        self.resized_from: int | None = None
        self._roots = set(ROOT_MODULES)
        self._owners: dict[Entry, str] = {}
        self._used: set[str] = set()
        #: The rootless names that the model's weights have looked for, and the model's stored tensors.
        self._sought: dict[str, None] = {}
        self._stored: Mapping[str, StoredTensor] = {}
        vars(self).pop("_index", None)
        if config is None:
            return None
        self._roots.add((config.model_type or "").partition("-")[0])
        if kind is None:
            return config
        family, self.has_family = kind(config), True
        self._roots.update(part for root in family.roots for part in root.split("."))
        old, new = family.config.vocab_size, self._vocabulary(family)
        if new is None or new == old:
            return config
        self.resized_from = old
        raw = {
            key: {**value, "vocab_size": new} if isinstance(value, Mapping) and "vocab_size" in value else value
            for key, value in config.raw.items()
        }
        return config.model_copy(update={"vocab_size": new, "raw": raw and raw | {"vocab_size": new}})

    @property
    def may_need_restating(self) -> bool:
        """After a failed match: whether an entry found no weight, or is a stack, whose orientation may be unknown."""
        return bool(self.config.target_parameters) or any(entry not in self._owners for entry in self.entries)

    def restate(self, origins: Origins) -> None:
        """Take its names and layouts for those of a transformers model. `start` must follow."""
        self.entries = restate(self._as_trained, origins, self.config, self.rootless)
        self._trained_names = list(origins.shapes)

    def rootless(self, name: str) -> str:
        first, dot, rest = name.partition(".")
        while dot and first in self._roots:
            name = rest
            first, dot, rest = name.partition(".")
        return without_old_levels(name)

    def find(self, name: str, names: Names, owner: str | None = None) -> Entry | None:
        """The entry for the parameter `name`, under any root. It may belong to only one `owner`."""
        rootless = self.rootless(name)
        self._sought[rootless], self._stored = None, names.tensors
        found = self._index.get(rootless, ())
        # An entry that has a stored tensor's very name belongs to that tensor.
        entry = next((e for e in found if e.name == name), None) or next(
            (e for e in found if e.name not in names.tensors), None
        )
        if entry and owner and (other := self._owners.setdefault(entry, owner)) != owner:
            raise AdapterError(
                f"{entry.name} in {self.name} could belong to {other} or to {owner}. "
                "Rename its tensors after the one that is meant"
            )
        return entry

    def use(self, entry: Entry, part: str) -> StoredTensor:
        """One of the entry's tensors, which now counts as used."""
        if part not in entry.parts:
            raise AdapterError(
                f"{self.name} has no {part} for {entry.module}, though its config calls for one. "
                "Use the config that was saved with these tensors"
            )
        self._used.add(entry.parts[part].name)
        return entry.parts[part]

    def check_all_used(self, whole_model: bool = True, ignore: Iterable[str] = ()) -> None:
        """Unless `whole_model`, tensors that other declarations may use are let pass."""
        is_ignored = any_of(ignore)
        problems = [
            f"{tensor.name} in {self.name} {self._why_unused(entry, part)}"
            for entry in self.entries
            for part, tensor in entry.parts.items()
            if tensor.name not in self._used
            and (entry in self._owners or not is_ignored(entry.name))
            and (whole_model or (entry in self._owners and not (part == B_BIAS and self.config.lora_bias)))
        ]
        if problems:
            raise AdapterError(*problems)
        if not (whole_model and (self.config.has_targets or self.config.target_parameters)):
            return
        if self._trained_names:
            entries = {self.rootless(entry.name): entry for entry in self._as_trained}
            warn_of_gaps(self.name, self.config, entries, list(map(self.rootless, self._trained_names)), {})
        else:
            entries = {name: found[0] for name, found in self._index.items()}
            stored = {self.rootless(name): tensor for name, tensor in self._stored.items()}
            warn_of_gaps(self.name, self.config, entries, self._sought, stored)

    @contextmanager
    def reporting(self, entries: Iterable[Sequence[Entry]]) -> Iterator[None]:
        """If the block raises a fault of these entries, their tensors are not also reported as unused."""
        try:
            yield
        except WeightlibError:
            self._used.update(t.name for run in entries for entry in run for t in entry.parts.values())
            raise

    @cached_property
    def _index(self) -> dict[str, list[Entry]]:
        index = defaultdict(list)
        for entry in self.entries:
            index[self.rootless(entry.name)].append(entry)
        return dict(index)

    def _vocabulary(self, family: Family) -> int | None:
        ends = (stack._replace(depth=0) for stack in family.stacks() if stack.name == TEXT)
        for _, weight in (group for stack in ends for group in family.groups(stack)):
            for declared in (leaf.declaration for leaf in weight.get_components()):
                if declared.split and isinstance(declared.split[0], Vocab):
                    for name in (*(n for info in declared.weights[:1] for n in info.spellings), declared.name):
                        for entry in self._index.get(self.rootless(name), ()):
                            tensor = entry.parts.get(SAVED) or entry.parts.get(BASE)
                            if tensor and len(tensor.shape) == 2 and tensor.shape[0]:
                                return tensor.shape[0]
        return None

    def _why_unused(self, entry: Entry, part: str) -> str:
        if entry not in self._owners and entry.name in self._trained_names:
            return (
                f"has no target: the model has no {entry.name} in its files, as when it is tied to another tensor. "
                "Save the model with its weights untied, or merge the adapter with PEFT"
            )
        if entry not in self._owners:
            return (
                f"has no target: the model has no {entry.name}. Check that the adapter was trained on this model, "
                "or list that name in ignore="
            )
        if part == B_BIAS and self.config.lora_bias:
            return "cannot be merged, as the model's module has no bias. Serve the adapter unmerged, with load_lora"
        return "is not called for by the adapter's config. Use the config that was saved with these tensors"
