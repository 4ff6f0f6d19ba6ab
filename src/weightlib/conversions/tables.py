"""What `from_pretrained` makes of a checkpoint's tensors: new names, joins, splits and reorderings."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from weightlib.conversions.unread_tensor import NeedsData, UnreadTensor
from weightlib.errors import CheckpointError
from weightlib.lazy.tensor import Lazy


@dataclass
class Conversion:
    """Stored tensors that become some of a model's tensors by more than a new name."""

    converter: Any
    model: Any
    #: The model's name for the first result.
    target: str
    #: Each stored name, with the converter's pattern that it matches.
    sources: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        operations = " and ".join(type(operation).__name__ for operation in self.converter.operations)
        return f"transformers makes {self.target} from {next(iter(self.sources))} with {operations}"

    @property
    def transposes_by_shape(self) -> bool:
        """Whether it transposes only what does not fit as it is, and so never what is square."""
        return any(getattr(operation, "check_dims", False) for operation in self.converter.operations)

    def apply(self, values: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """The results, by the model's names for them. Nothing is read."""
        converter = copy.deepcopy(self.converter)
        try:
            with torch.inference_mode(False):
                for name, pattern in self.sources.items():
                    converter.add_tensor(self.target, name, pattern, UnreadTensor(values[name]))
                results = converter.convert(self.target, model=self.model, config=self.model.config)
            results = {name: result[0] if isinstance(result, list) else result for name, result in results.items()}
            if not all(isinstance(result, UnreadTensor) for result in results.values()):
                raise NeedsData("a new tensor")
        except NeedsData as error:
            raise CheckpointError(
                f"{self.label}, which computes values ({error}) where weightlib can only move them: "
                "load the model with from_pretrained once, and use what it saves"
            ) from None
        except (ValueError, RuntimeError, LookupError, AttributeError, TypeError) as error:
            raise CheckpointError(
                f"{self.label}, which fails on these tensors ({error}): "
                "check that the files are complete and belong to the model's config"
            ) from error
        return {name: result.value for name, result in results.items()}


class ConversionTables:
    """transformers' tables for one model, applied to one checkpoint's names as `from_pretrained` applies them."""

    def __init__(self, model: Any, own_names: Collection[str], stored_names: Iterable[str]) -> None:
        """`own_names` are those of the model's state."""
        self._own = own_names
        self._prefix = f"{model.base_model_prefix}." if model.base_model_prefix else ""
        #: The model's spelling of each stored name, whether or not it has such a tensor, before `place`.
        self.renamed: dict[str, str] = {}
        self.conversions: list[Conversion] = []
        try:
            from transformers import conversion_mapping, core_model_loading
        except ImportError:
            return  # Before version 5, a model's names are the stored ones.

        transforms = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        sources: dict[str, dict[str, str]] = defaultdict(dict)
        # The order decides that of stacked experts, and some renamings depend on those before them.
        for name in sorted(stored_names, key=core_model_loading.dot_natural_key):
            renamed, pattern = core_model_loading.rename_source_key(name, renamings, converters)
            place = self.place(renamed)
            self.renamed[name] = name if place is None and name in own_names else renamed
            if place is not None and pattern is not None:
                sources[place][name] = pattern
        for target, patterns in sources.items():
            self.conversions.append(Conversion(by_pattern[next(iter(patterns.values()))], model, target, patterns))

    def place(self, name: str) -> str | None:
        """`name` with or without the base model's prefix, as the model has it."""
        spellings = (name.removeprefix(self._prefix), self._prefix + name, name)
        return next((spelling for spelling in spellings if spelling in self._own), None)
