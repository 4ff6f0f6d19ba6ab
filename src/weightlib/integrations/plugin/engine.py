"""What weightlib must ask of an engine, and the plans that follow from the answers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from weightlib.checkpoint import Checkpoint, open_checkpoint
from weightlib.errors import AdapterError, ConfigError
from weightlib.integrations.engine_plan import changes_tensors, plan_for_engine, with_prefix
from weightlib.integrations.engine_run import EngineRun, Pairs
from weightlib.integrations.gaps import Gap
from weightlib.integrations.plugin.extra_config import GroupName, parse_settings
from weightlib.lazy.storage import StoredTensor
from weightlib.options import LoadConfig
from weightlib.planner.outputs import Output
from weightlib.planner.rank_plan import RankPlan

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

#: A quantization method may make these for every checkpoint of its format, though only some store them.
OPTIONAL_COMPONENTS = ("g_idx", "sort_indices", "zeros", "zero_point", "weight_shape")


class Engine(ABC):
    """One rank's engine, as it is configured for one load.

    Both engines' model configs have `dtype`, `hf_config` and `hf_text_config`. Their sources have `model_or_path`,
    `revision`, `prefix` and `allow_patterns_overrides`.
    """

    name: ClassVar[str]
    #: The flag that changes a model's config.
    override_flag: ClassVar[str]

    def __init__(self, load_config: Any, model_config: Any, extra: Any) -> None:
        self.load_config, self.model_config, self.extra = load_config, model_config, extra
        self.settings = parse_settings(extra, self.name)

    @abstractmethod
    def is_draft(self) -> bool:
        """Whether this is a speculative model, which is handed the main one's settings."""

    @abstractmethod
    def primary_source(self, model: nn.Module | None) -> Any: ...

    @abstractmethod
    def fetches_itself(self, source: Any) -> bool:
        """Whether a setting of the engine's own applies to getting this source."""

    @abstractmethod
    def fetch(self, source: Any) -> tuple[str, Sequence[str]]:
        """The local folder and files, from the engine's own loader."""

    @abstractmethod
    def load_weights(self, model: nn.Module, pairs: Pairs, run: EngineRun, plan: RankPlan) -> object:
        """The engine's own loading, without its post-processing."""

    @abstractmethod
    def unintended(self, model: nn.Module, gaps: Iterable[Gap]) -> Iterator[Gap]:
        """The gaps, less those that the engine means to leave whatever the checkpoint holds."""

    @abstractmethod
    def undo_post_processing(self, model: nn.Module) -> None:
        """Give the model the parameters that its loader expects. For a rehearsal, after which it is restored."""

    @abstractmethod
    def process_group(self, name: GroupName) -> "ProcessGroup": ...

    @abstractmethod
    def updating_groups(self) -> tuple[list["ProcessGroup"], bool]:
        """The groups whose ranks take an update at the same time, and whether they hold the whole model."""

    @abstractmethod
    def local_ranks(self) -> int:
        """How many ranks load on this host."""

    def options(self) -> LoadConfig:
        options = self.settings.options
        if self.is_draft():
            return LoadConfig(reader=options.reader, compute=options.compute)
        configs = (self.model_config.hf_config, self.model_config.hf_text_config)
        if options.dequantize and any(getattr(config, "quantization_config", None) for config in configs):
            raise ConfigError(
                f"dequantize gives ordinary weights, but {self.name} builds this model for packed ones. "
                f"""Also pass {self.override_flag} '{{"quantization_config": null}}'"""
            )
        # What weightlib computes is then rounded once, to the dtype that is served.
        computes = options.lora is not None or options.dequantize
        return options.replace(dtype=self.model_config.dtype) if computes else options

    def primary_checkpoints(self, model: nn.Module | None) -> list[Checkpoint]:
        """The model's checkpoint, or each of its files if the model picks them itself."""
        source = self.primary_source(model)
        if source.allow_patterns_overrides is not None and changes_tensors(self.options()):
            raise ConfigError(
                f"{type(model).__name__} picks its own files ({', '.join(source.allow_patterns_overrides)}), which "
                "can only be loaded as stored. Leave lora, dequantize and family out of model_loader_extra_config"
            )
        return self.open(source)

    def open(self, source: Any) -> list[Checkpoint]:
        if source.allow_patterns_overrides is not None or getattr(source, "subfolder", None) is not None:
            return [open_checkpoint(file) for file in sorted(self.fetch(source)[1])]
        if self.fetches_itself(source):
            return [open_checkpoint(self.fetch(source)[0])]
        is_local = os.path.exists(source.model_or_path)
        return [open_checkpoint(source.model_or_path, revision=None if is_local else source.revision)]

    def plans(self, model: nn.Module) -> list[RankPlan]:
        """The primary source's plans come first."""
        options = self.options()
        plans = [plan_for_engine(checkpoint, options) for checkpoint in self.primary_checkpoints(model)]
        if options.dtype is not None:
            plans = [replace(p, outputs={name: _uncast(o) for name, o in p.outputs.items()}) for p in plans]
        self._check_ties(model, plans[0])
        for source in getattr(model, "secondary_weights", ()):
            plans += [with_prefix(plan_for_engine(found, LoadConfig()), source.prefix) for found in self.open(source)]
        return plans

    def _check_ties(self, model: nn.Module, plan: RankPlan) -> None:
        """Engines skip a tied head without a word, so an adapter that unties it would be half lost."""
        if not (plan.adapters and plan.ties.broken):
            return
        shares_parameters = len(list(model.named_parameters(remove_duplicate=False))) > len(list(model.parameters()))
        if shares_parameters or getattr(self.model_config.hf_text_config, "tie_word_embeddings", False):
            raise AdapterError(
                f"the adapter makes {next(iter(plan.ties.broken))} differ from the weight it is tied to, but "
                f"""{self.name} keeps them as one. Start it with {self.override_flag} """
                """'{"tie_word_embeddings": false}'"""
            )


def _uncast(output: Output) -> Output:
    """A tensor that is only copied stays as stored, since the engine may keep it wider than the rest."""
    dtypes = {p.source.dtype if isinstance(p.source, StoredTensor) else None for p in output.value.patches}
    if len(dtypes) == 1 and (stored := dtypes.pop()) is not None:
        return output._replace(source=output.source.to(stored))
    return output
