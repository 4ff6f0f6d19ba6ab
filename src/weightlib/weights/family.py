"""The root of the model families. Defining a subclass registers it."""

from collections.abc import Iterable
from typing import Any, ClassVar

from weightlib.checkpoint import Checkpoint, ModelConfig
from weightlib.checkpoint.config import text_section
from weightlib.checkpoint.limits import MAX_OTHER_SIZE, MAX_SIZES
from weightlib.errors import ConfigError
from weightlib.registry import Registered, most_specific, registered
from weightlib.weights.module import WeightModule

#: Multimodal model types whose every tensor is the language model's or a tower's.
_KNOWN_WRAPPERS = ("idefics3", "llava", "llava_next", "mistral3", "paligemma", "qwen3_vl", "qwen3_vl_moe")


class Family(Registered):
    """Declares every weight of one architecture, under the names of the fused layout."""

    #: The `model_type` values that it reads. Not inherited, so a subclass claims only what it names.
    model_types: ClassVar[tuple[str, ...]] = ()
    #: Values for keys that a config.json may leave out.
    defaults: ClassVar[dict[str, Any]] = {}
    #: More of them for a multimodal model, whose `text_config` may leave out even the basic sizes.
    nested_defaults: ClassVar[dict[str, Any]] = {}
    #: What the text model's names may begin with. Declarations use the first.
    roots: ClassVar[tuple[str, ...]] = ("model.", "")
    #: What follows the root in the name of every layer's tensors.
    layer_prefix: ClassVar[str] = "layers."
    #: Prefixes of the parts that are loaded as stored and never cut, such as a vision tower.
    towers: tuple[str, ...] = ()
    #: The model's config, completed from `defaults`.
    config: ModelConfig

    def __init__(self, config: ModelConfig) -> None:
        stated = text_section(config.raw)
        is_nested = stated is not config.raw or config.model_type != config.text_model_type
        #: Whether the model is the language model of a multimodal one.
        self.is_wrapped = is_nested or "vision_config" in config.raw
        defaults = self.defaults | self.nested_defaults if self.is_wrapped else self.defaults
        # As in transformers, a null overrides the default: DeepSeek's q_lora_rank=null means "none".
        self.config = config.with_defaults({key: defaults[key] for key in defaults if key not in stated})

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        """Whether this is the family for a config. By default, `model_types` decides."""
        return bool({config.model_type, config.text_model_type} & set(cls.__dict__.get("model_types", ())))

    def size(self, key: str) -> int:
        """A size from the config, by its `ModelConfig` field or its key in config.json."""
        value = getattr(self.config, key) if key in ModelConfig.model_fields else self.config.get(key)
        limit = MAX_SIZES.get(key, MAX_OTHER_SIZE)
        if type(value) is not int or not 0 < value <= limit:
            raise self._refuse(key, f"a whole number from 1 to {limit:,}")
        return value

    def count(self, key: str) -> int:
        """Like `size`, for a number that may be 0 or absent."""
        return 0 if self.config.get(key, 0) == 0 else self.size(key)

    def flag(self, key: str) -> bool:
        """A switch in the config. It is off if absent."""
        value = self.config.get(key, False)
        if value not in (True, False):
            raise self._refuse(key, "true or false")
        return bool(value)

    @property
    def num_layers(self) -> int:
        """In the whole model, without speculative ones."""
        return self.size("num_hidden_layers")

    def inputs(self) -> Iterable[WeightModule]:
        """The first pipeline stage's own weights."""
        raise NotImplementedError

    def layer(self, index: int) -> Iterable[WeightModule]:
        """One layer's weights. Their names hold `{i}`."""
        raise NotImplementedError

    def outputs(self) -> Iterable[WeightModule]:
        """The last pipeline stage's own weights."""
        raise NotImplementedError

    def ignored(self) -> Iterable[str]:
        """Regular expressions, searched for in the names of stored tensors that are knowingly left out."""
        return ()

    def _refuse(self, key: str, wanted: str) -> ConfigError:
        value = self.config.get(key)
        return ConfigError(
            f"the config of this {self.config.model_type} model needs {key} to be {wanted}, "
            f"but it is {'missing' if value is None else repr(value)}: correct its config.json"
        )


def find_family(config: ModelConfig | None) -> type[Family] | None:
    if config is None:
        return None
    matches = [family for family in registered(Family) if family.support(config)]
    # A family that names the wrapper beats one that only names the language model inside it.
    outer = config.model_copy(update={"text_model_type": config.model_type})
    matches = [family for family in matches if family.support(outer)] or matches
    return most_specific(matches, f"the model type {config.model_type!r}") if matches else None


def is_presumed(family: Family) -> bool:
    """Whether only the language model is known, inside a wrapper that may hold anything else."""
    config = family.config
    return config.model_type not in (config.text_model_type, *family.model_types, *_KNOWN_WRAPPERS)


def root_in(checkpoint: Checkpoint, family: Family) -> str:
    """Which of the family's roots the checkpoint uses."""
    for root in family.roots:
        prefix = root + family.layer_prefix
        if any(name.startswith(prefix) for name in checkpoint.tensors):
            return root
    return family.roots[0]


def known_model_types() -> list[str]:
    return sorted({name for family in registered(Family) for name in family.model_types})
