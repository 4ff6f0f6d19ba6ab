"""The root of the model families. Defining a subclass registers it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from weightlib.checkpoint import Checkpoint, ModelConfig, StoredTensor
from weightlib.checkpoint.config import stated_value, text_section
from weightlib.checkpoint.limits import MAX_OTHER_SIZE, MAX_SIZES
from weightlib.errors import ConfigError, did_you_mean
from weightlib.options import NO_FAMILY
from weightlib.registry import Registered, claimants, most_specific, registered
from weightlib.weights.module import CompositeWeight, WeightModule
from weightlib.weights.stored_names import with_stored_names

#: The name of the stack that pipeline stages divide, and that `Share` describes.
TEXT = "text"
#: The stack of speculative layers, which the last stage holds. They are numbered on from the text model's.
DRAFT = "draft"
#: The encoder of an encoder-decoder model. The first stage holds it, even with `vision=False`.
ENCODER = "encoder"


class LayerStack(NamedTuple):
    """Numbered layers, with the weights before and after them. Any but those named above is a tower."""

    name: str
    depth: int
    layer: Callable[[int], Iterable[WeightModule]]
    inputs: Callable[[], Iterable[WeightModule]] = tuple
    outputs: Callable[[], Iterable[WeightModule]] = tuple
    first: int = 0


class Family(Registered):
    """Declares every weight of one architecture, under the names of the fused layout.

    Private: `stored_names`, `size_keys`, `strict`, `wrappers`, `maker`, `stacks`, `groups`, `root_in`,
    `is_presumed`, `other_keys`, `locate`, `stored_shape`, `is_outside`, `drafts`, `draft_patterns`, `recognizes`,
    `factor`, `layer_numbers`, `stored_shapes`, `is_task_head`.
    """

    #: The `model_type` values that it reads. Not inherited, so a subclass claims only what it names.
    model_types: ClassVar[tuple[str, ...]] = ()
    #: Values for keys that a config.json may leave out.
    defaults: ClassVar[dict[str, Any]] = {}
    #: More of them for a multimodal model, whose `text_config` may leave out even the basic sizes.
    nested_defaults: ClassVar[dict[str, Any]] = {}
    #: What the text model's names may begin with. Declarations use the first.
    roots: ClassVar[tuple[str, ...]] = ("model.", "")
    #: What follows the root in the name of every layer's tensors.
    layer_prefix: str = "layers."
    #: Prefixes of the parts that are loaded as stored and never sharded, such as a vision tower.
    towers: tuple[str, ...] = ()
    #: What parts of the declared tensors' names are stored as, such as {"self_attn.o_proj": "attention.wo"}.
    stored_names: Mapping[str, str] = {}
    #: The sizes that transformers reads only under another key, such as {"intermediate_size": "n_inner"}.
    size_keys: ClassVar[Mapping[str, str]] = {}
    #: Other spellings of the keys that it reads, as in {"num_experts": "moe.num_experts|n_experts"}.
    other_keys: ClassVar[Mapping[str, str]] = {}
    #: If false, a load that shards and fuses nothing keeps undeclared tensors, and takes a misfit as it is stored.
    strict: bool = True
    #: Multimodal model types that keep nothing of their own under the language model's root.
    wrappers: ClassVar[tuple[str, ...]] = ()
    #: Set for a maker's own layout, whose config does not say all that transformers needs.
    maker: str = ""
    #: The model's config, completed from `defaults`.
    config: ModelConfig
    #: The checkpoint's tensors, once it is located.
    _tensors: Mapping[str, StoredTensor] = MappingProxyType({})

    def __init__(self, config: ModelConfig) -> None:
        stated = text_section(config.raw)
        is_nested = stated is not config.raw or config.model_type != config.text_model_type
        #: Whether the model is the language model of a multimodal one.
        self.is_wrapped = is_nested or "vision_config" in config.raw
        defaults = self.defaults | self.nested_defaults if self.is_wrapped else self.defaults
        # As in transformers, a null overrides the default: DeepSeek's q_lora_rank=null means "none".
        defaults = {key: defaults[key] for key in defaults if key not in stated}
        respelt = {key: stated_value(config.raw, others.split("|")) for key, others in self.other_keys.items()}
        self.config = config.with_defaults(defaults | {key: v for key, v in respelt.items() if v is not None})

    @classmethod
    def support(cls, config: ModelConfig) -> bool:
        """Whether this is the family for a config. By default, `model_types` decides."""
        return bool({config.model_type, config.text_model_type} & set(cls.__dict__.get("model_types", ())))

    @classmethod
    def recognizes(cls, checkpoint: Checkpoint) -> bool:
        """For a model that shares another's config: whether these tensors are this family's all the same."""
        return False

    def size(self, key: str) -> int:
        """A size from the config, by its `ModelConfig` field or its key in config.json."""
        value = getattr(self.config, key) if key in ModelConfig.model_fields else self.config.get(key)
        limit = MAX_SIZES.get(key, MAX_OTHER_SIZE)
        if type(value) not in (int, float) or not 0 < value <= limit or value % 1:
            raise self._refuse(key, f"a whole number from 1 to {limit:,}")
        return int(value)

    def count(self, key: str) -> int:
        """Like `size`, for a number that may be 0 or absent."""
        return 0 if self.config.get(key, 0) == 0 else self.size(key)

    def flag(self, key: str) -> bool:
        """A switch in the config. It is off if absent."""
        value = self.config.get(key, False)
        if value not in (True, False):
            raise self._refuse(key, "true or false")
        return bool(value)

    def factor(self, key: str) -> float:
        """A positive number in the config, which need not be whole."""
        value = self.config.get(key)
        if type(value) not in (int, float) or not 0 < value < MAX_OTHER_SIZE:
            raise self._refuse(key, "a positive number")
        return float(value)

    def layer_numbers(self, key: str) -> set[int]:
        """A list of layers in the config, which may be a string with commas. It is empty if absent."""
        value = self.config.get(key, [])
        items = value.split(",") if isinstance(value, str) else value
        if not isinstance(items, list | tuple) or not all(re.fullmatch(r" *\d{1,6} *", str(item)) for item in items):
            raise self._refuse(key, "a list of layer numbers")
        return set(map(int, items))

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

    def stacks(self) -> Iterable[LayerStack]:
        """The text model, and any towers that are declared."""
        return [LayerStack(TEXT, self.num_layers, self.layer, self.inputs, self.outputs)]

    def drafts(self) -> Iterable[LayerStack]:
        """The speculative layers, which `draft=True` adds."""
        return ()

    def draft_patterns(self) -> Iterable[str]:
        """Those of `ignored` that stand for speculative layers."""
        return ()

    def groups(self, stack: LayerStack) -> Iterator[tuple[int | None, WeightModule]]:
        """A stack's inputs, each layer with its number, and its outputs, under their stored names."""
        yield None, self._group(f"{stack.name} inputs", stack.inputs())
        for index in range(stack.first, stack.first + stack.depth):
            yield index, self._group(f"{stack.name} layer", stack.layer(index))
        yield None, self._group(f"{stack.name} outputs", stack.outputs())

    def locate(self, checkpoint: Checkpoint) -> None:
        """Called before any weight is declared, for a family whose releases store the same weights in several ways."""
        self._tensors = checkpoint.tensors

    def stored_shape(self, suffix: str) -> tuple[int, ...]:
        """The shape of the first stored tensor whose name ends so. It is empty if there is none."""
        return next((tuple(tensor.shape) for name, tensor in self._tensors.items() if name.endswith(suffix)), ())

    def stored_shapes(self, part: str) -> dict[str, tuple[int, ...]]:
        """The shapes of the stored tensors whose names hold `part`, by what follows it."""
        return {name.partition(part)[2]: tuple(tensor.shape) for name, tensor in self._tensors.items() if part in name}

    def root_in(self, checkpoint: Checkpoint) -> str:
        """Which of `roots` the checkpoint uses."""
        for root in self.roots:
            prefix = root + self.layer_prefix
            if any(name.startswith(prefix) for name in checkpoint.tensors):
                return root
        return self.roots[0]

    def is_outside(self, name: str) -> bool:
        """Whether a stored tensor is a wrapper's own, and no part of the text model."""
        return False

    def is_task_head(self, name: str) -> bool:
        """Whether a stored tensor that is not declared belongs to a classifier's head, a value head or the like."""
        return False

    @classmethod
    def is_presumed(cls, config: ModelConfig) -> bool:
        """Whether only the language model is known, inside a wrapper that may hold anything else."""
        return config.model_type not in (config.text_model_type, *cls.model_types, *cls.wrappers)

    def _group(self, name: str, weights: Iterable[WeightModule]) -> WeightModule:
        group = CompositeWeight(name, weights)
        return with_stored_names(group, self.stored_names) if self.stored_names else group

    def _refuse(self, key: str, wanted: str) -> ConfigError:
        value = self.config.get(key)
        return ConfigError(
            f"the config of this {self.config.model_type} model needs {key} to be {wanted}, "
            f"but it is {'missing' if value is None else repr(value)}: correct its config.json"
        )


def find_family(
    config: ModelConfig | None, asked: object = None, checkpoint: Checkpoint | None = None
) -> type[Family] | None:
    """The family for a config, unless the `family` option has `asked` for one."""
    if asked is not None:
        return _named_family(asked, config)
    if config is None:
        return None
    matches = _without_superseded(claimants(registered(Family), "support", config), config)
    if checkpoint is not None and all(map(_is_built_in, matches)):
        matches = claimants(registered(Family), "recognizes", checkpoint) or matches
    # A family that names the wrapper beats one that only names the language model inside it.
    outer = config.model_copy(update={"text_model_type": config.model_type})
    matches = [family for family in matches if family.support(outer)] or matches
    return most_specific(matches, f"the model type {config.model_type!r}") if matches else None


def _without_superseded(matches: list[type[Family]], config: ModelConfig) -> list[type[Family]]:
    """A program's own family goes on being used when a later release declares the same model type."""
    if all(map(_is_built_in, matches)):
        return matches
    return [f for f in matches if not _is_built_in(f) or (f.strict and not f.is_presumed(config))]


def _is_built_in(family: type[Family]) -> bool:
    return family.__module__.startswith("weightlib.models.")


def _named_family(asked: object, config: ModelConfig | None) -> type[Family] | None:
    if asked == NO_FAMILY:
        return None
    if config is None:
        raise ConfigError("family= needs the model's sizes: give them with open_checkpoint(source, config=...)")
    if isinstance(asked, type) and issubclass(asked, Family):
        return asked
    families = registered(Family)
    matches = [f for f in families if asked in vars(f).get("model_types", ())]
    if matches := matches or [f for f in families if asked == f.__name__]:
        return most_specific(_without_superseded(matches, config), f"the name {asked!r}")
    raise ConfigError(
        f"family={asked!r} is not a declared family{did_you_mean(str(asked), known_model_types())}. "
        f"Pass {NO_FAMILY!r}, a Family subclass or one of the model types in docs/families.md"
    )


def known_model_types() -> list[str]:
    return sorted({name for family in registered(Family) for name in family.model_types})
