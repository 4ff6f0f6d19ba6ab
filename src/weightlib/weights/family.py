"""The root of the model families. Defining a subclass registers it."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from weightlib.checkpoint import Checkpoint, ModelConfig
from weightlib.errors import ConfigError
from weightlib.plugins import load_plugins
from weightlib.weights.module import WeightModule, most_specific, subclasses


class Family:
    """Declares every weight of one architecture, under the names of the fused layout."""

    #: The `model_type` values that it reads. Not inherited, so a subclass claims only what it names.
    model_types: ClassVar[tuple[str, ...]] = ()
    #: Values for keys that a config.json may leave out.
    defaults: ClassVar[Mapping[str, Any]] = {}
    #: What the text model's names may begin with. Declarations use the first.
    roots: ClassVar[tuple[str, ...]] = ("model.", "")
    #: What follows the root in the name of every layer's tensors.
    layer_prefix: ClassVar[str] = "layers."
    #: Prefixes of the parts that are loaded as stored and never cut, such as a vision tower.
    towers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: ModelConfig) -> None:
        self.config = config.with_defaults(self.defaults)

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        return bool({config.model_type, config.text_model_type} & set(cls.__dict__.get("model_types", ())))

    def size(self, key: str) -> int:
        """A size from the config, by its `ModelConfig` field or its key in config.json."""
        value = getattr(self.config, key) if key in ModelConfig.model_fields else self.config.get(key)
        if not isinstance(value, int) or isinstance(value, bool) or not 0 < value < 1 << 31:
            raise ConfigError(
                f"the config of this {self.config.model_type} model needs {key} to be a positive whole number, "
                f"but it is {'missing' if value is None else repr(value)}"
            )
        return value

    @property
    def num_layers(self) -> int:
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

    def root_in(self, checkpoint: Checkpoint) -> str:
        for root in self.roots:
            prefix = root + self.layer_prefix
            if any(name.startswith(prefix) for name in checkpoint.tensors):
                return root
        return self.roots[0]


def find_family(config: ModelConfig | None) -> type[Family] | None:
    load_plugins()
    if config is None:
        return None
    matches = [family for family in subclasses(Family) if family.support(config)]
    return most_specific(matches, f"the model type {config.model_type!r}") if matches else None


def known_model_types() -> list[str]:
    load_plugins()
    return sorted({name for family in subclasses(Family) for name in family.model_types})
