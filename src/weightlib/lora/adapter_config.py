"""An adapter_config.json: which of PEFT's options matter, and the rank and scale of each module."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from weightlib.checkpoint.patterns import Shortlist, matches
from weightlib.errors import AdapterError, warn

_TARGETING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
#: Options that only say how an adapter was trained or where it was put, which its tensors show.
_INERT = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "revision", "task_type"),
        *_TARGETING,
        *("modules_to_tie", "target_modules_to_tie", "bias", "lora_dropout", "init_weights"),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
        *("megatron_core", "merge_weights", "qalora_group_size", "runtime_config"),
        # Labels that other trainers and converters add.
        *("model_type", "transformers_version", "unsloth_load_in_4bit", "unsloth_training_method"),
    }
)
#: Initializations that leave the base as it is. PiSSA, OLoRA, CorDA, LoftQ and their like change it.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")

_Rank = Annotated[int, Field(gt=0, lt=1 << 31)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]
_Tokens = list[Annotated[int, Field(ge=0)]]


class KindTensors(NamedTuple):
    """What the kind that a config selects holds for a module."""

    has_pair: bool = True
    others: tuple[str, ...] = ()


class AdapterConfig(BaseModel):
    """The options that every variant shares. The others are in `special`.

    Public: `special`.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    peft_type: str = "LORA"
    peft_version: str | None = None
    r: _Rank | None = None
    lora_alpha: _Alpha | None = None
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    use_rslora: bool = False
    fan_in_fan_out: bool = False
    lora_bias: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    ensure_weight_tying: bool = False
    trainable_token_indices: _Tokens | dict[str, _Tokens] = []
    #: The same, in an adapter that has nothing but trainable tokens.
    token_indices: _Tokens = []

    #: Stands for the config in messages.
    where: str
    #: The options that are set and may change the arithmetic. A variant must implement exactly these.
    special: dict[str, Any]
    #: Whether it lists `target_modules`. Which they are, the tensors show.
    has_targets: bool = Field(default=False, exclude=True)
    #: The options that say which modules should have factors. They are only for a warning, so are not validated.
    targeting: dict[str, Any] = Field(default={}, exclude=True)
    kind: KindTensors = Field(default=KindTensors(), exclude=True)

    @classmethod
    def read(cls, raw: Mapping[str, Any], where: str) -> "AdapterConfig":
        given = {key: getattr(value, "value", value) for key, value in raw.items() if value is not None}
        shared = cls.model_fields.keys() - {"where", "special", "has_targets", "targeting", "kind"}
        if str(given.get("peft_type", "LORA")).upper() != "LORA":
            # Other kinds call it alpha, and write a rank of 0 for none.
            given = {"lora_alpha": given.get("alpha")} | given | ({"r": None} if given.get("r") == 0 else {})
        # A set's order differs between processes, and ranks compare their adapters' settings.
        given = {key: sorted(value, key=str) if isinstance(value, set) else value for key, value in given.items()}
        special = {str(key): value for key, value in given.items() if key not in shared and key not in _INERT and value}
        options = {key: given[key] for key in shared & given.keys()}
        options["targeting"] = {key: given[key] for key in _TARGETING if key in given}
        try:
            config = cls(where=where, special=special, has_targets=bool(given.get("target_modules")), **options)
        except ValidationError as error:
            faults = {fault["loc"][0]: fault["msg"] for fault in error.errors()}
            raise AdapterError(
                *(f"{where}: {key}={given[str(key)]!r:.80}: {why}. Correct it" for key, why in faults.items())
            ) from None
        init = config.init_lora_weights
        if isinstance(init, str) and init.lower() not in _PLAIN_INITS:
            raise AdapterError(
                f"{where}: init_lora_weights={init!r} trains against a changed base, so the adapter does not fit "
                "the original. Convert it with save_pretrained(path_initial_model_for_weight_conversion=...); "
                "or, if the model is that changed base, set init_lora_weights to true"
            )
        return config

    @property
    def orients_experts(self) -> bool | None:
        """Older versions of PEFT took every stack of experts for [experts, in, out]. `None` if it cannot be told."""
        version = tuple(map(int, re.findall(r"\d{1,9}", self.peft_version or "")[:3]))
        if version >= (0, 19, 1):
            return True
        return False if version and version < (0, 19) else None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        # The first key that matches wins, as in PEFT, however unspecific it is.
        rank = next((self.rank_pattern[key] for key in self._keys_for("rank_pattern", module)), self.r)
        alpha = next((self.alpha_pattern[key] for key in self._keys_for("alpha_pattern", module)), self.lora_alpha)
        if rank is None or alpha is None:
            raise AdapterError(
                f"{self.where} has no {'r' if rank is None else 'lora_alpha'}, so the scale is unknown. Add it"
            )
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def warn_of_idle_patterns(self, modules: Collection[str]) -> None:
        for option in ("rank_pattern", "alpha_pattern"):
            used: set[str] = set()
            for module in modules:
                used.update(self._keys_for(option, module, skip=used))
            if idle := [key for key in getattr(self, option) if key not in used]:
                warn(f"{self.where}: the {option} keys {idle} match no module of the adapter, and have no effect")

    def saved_as(self, parameter: str) -> set[str]:
        """The `modules_to_save` that name the parameter's module, or one above it."""
        return {module for module in self.modules_to_save if f"{module}." in parameter}

    def tokens_of(self, module: str) -> list[int]:
        """The token ids whose rows the adapter holds for an embedding or a head."""
        indices = self.trainable_token_indices or self.token_indices
        if isinstance(indices, list):
            return indices
        own = [ids for name, ids in indices.items() if module.endswith(name)]
        # A tied head is saved with the embedding's tokens, under a name that the config does not list.
        choices = own or list(indices.values())
        return choices[0] if all(ids == choices[0] for ids in choices) else []

    @cached_property
    def _shortlists(self) -> dict[str, tuple[list[str], Shortlist]]:
        keys = {"rank_pattern": list(self.rank_pattern), "alpha_pattern": list(self.alpha_pattern)}
        return {option: (own, Shortlist(own)) for option, own in keys.items()}

    def _keys_for(self, option: str, module: str, skip: Collection[str] = ()) -> Iterator[str]:
        keys, shortlist = self._shortlists[option]
        for key in (keys[number] for number in shortlist.for_name(module) if keys[number] not in skip):
            if key == module or matches(rf"(.*\.)?({key})$", module, where=self.where, mode="match"):
                yield key
