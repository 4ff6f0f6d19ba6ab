"""Each subcommand's settings. A field is both a flag and a key in a config file."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from weightlib.options import LoadConfig

_RANKS = tuple(name for name in LoadConfig.model_fields if name.endswith("_rank"))
_SOURCE = "A folder, a weights file, a Hub id or a URL"
_OUT = "A new or empty folder"
_REVISION = "The Hub branch, tag or commit"
_OVERWRITE = "Replace what weightlib wrote in OUT before. Other files are never touched"
_SHARD_SIZE = "The largest file of a standard checkpoint, such as 500MB; default: 5GB"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: object, info: Any) -> object:
        if isinstance(value, bool) and cls.model_fields[info.field_name].annotation is not bool:
            raise ValueError("true and false do not fit here")
        return value


class Log(Section):
    level: Literal["debug", "info", "warning", "error"] = Field(default="warning", description="How much to log")
    file: str | None = Field(default=None, description="Also log to this file; {rank} in its name becomes the rank")

    @field_validator("level", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value


class Command(Section):
    #: The positional arguments, with their help.
    arguments: ClassVar[dict[str, str]] = {"source": _SOURCE}
    #: The fields of `LoadConfig` that it also takes.
    load_options: ClassVar[tuple[str, ...]] = ()

    log: Log = Field(default_factory=Log)


class Load(Command):
    """Load one rank's share and print the load report."""

    load_options = tuple(LoadConfig.model_fields)


class PlanCommand(Command):
    """Show the bytes of every rank, and the TP sizes that work, from headers alone."""

    load_options = tuple(LoadConfig.model_fields)

    device_memory: str | None = Field(None, description="Check that the largest rank fits, such as in 80GiB")
    explain: str | None = Field(None, description="Show how the output of this name is made")


class Inspect(Command):
    """Describe a checkpoint from its headers, without downloading it."""

    load_options = ("family", "ignore")

    revision: str | None = Field(None, description=_REVISION)


class Verify(Command):
    """Read all of a checkpoint, and check its structure, values and checksums."""

    load_options = ("family", "ignore")

    revision: str | None = Field(None, description=_REVISION)
    max_abs: float | None = Field(None, description="Report values of a greater magnitude")
    zero_tails: bool = Field(True, description="Report tensors that end in zeros")
    manifest: str | None = Field(None, description="The file of checksums, if it is not in the source's folder")
    write_manifest: bool = Field(False, description="Record the checksums, if nothing is wrong")
    progress: bool = Field(True, description="Show a progress bar on a terminal")


class Shard(Command):
    """Write every rank's final tensors or, with no mesh, a standard checkpoint."""

    arguments: ClassVar[dict[str, str]] = {"source": _SOURCE, "out": _OUT}
    load_options = tuple(name for name in LoadConfig.model_fields if name not in (*_RANKS, "device", "mmap"))

    rank: int | None = Field(None, description="This process among those that divide the work; default: RANK")
    world_size: int | None = Field(None, description="How many processes do; default: WORLD_SIZE")
    shard_size: str | None = Field(None, description=_SHARD_SIZE)
    overwrite: bool = Field(False, description=_OVERWRITE)


class Synth(Command):
    """Write a random checkpoint of a declared family."""

    arguments: ClassVar[dict[str, str]] = {"out": _OUT}

    like: str | None = Field(None, description="A model's config as JSON or YAML, or its folder or Hub id")
    model: dict[str, Any] = Field({}, description="Keys to lay over that config, as JSON or YAML")
    dtype: str | None = Field(None, description="bfloat16, float16, float32 or float64; default: the config's")
    init: Literal["normal", "xavier", "kaiming"] = Field("normal", description="How matrices are drawn")
    seed: int = Field(0, description="The same seed gives the same bytes")
    shards: int | None = Field(None, description="The number of files")
    shard_size: str | None = Field(None, description=_SHARD_SIZE)
    threads: int | None = Field(None, description="Default: one for each core")
    text_only: bool = Field(False, description="Write a multimodal model's language model alone")
    sparse: bool = Field(False, description="Write zeros that take no disk space, for planning huge models")
    dry_run: bool = Field(False, description="Only count the parameters and bytes")
    overwrite: bool = Field(False, description=_OVERWRITE)
    progress: bool = Field(True, description="Show a progress bar on a terminal")


class Publish(Command):
    """Upload a folder to a branch of a Hub repository, making both if needed."""

    arguments: ClassVar[dict[str, str]] = {"folder": "A local folder", "repo": "OWNER/NAME"}

    branch: str = Field("main", description="The branch to commit to")
    private: bool = Field(True, description="Make a new repository or collection private")
    collection: str | None = Field(None, description="Add the repository to this collection, by slug or title")
    message: str = Field("Upload weights", description="The commit's message")
    rank: int | None = Field(None, description="Only rank 0 uploads; default: RANK")
    progress: bool = Field(True, description="Show progress bars")


class Plugins(Command):
    """List the registered families, formats, schemes, adapter kinds, containers, layouts and sources."""

    arguments: ClassVar[dict[str, str]] = {}

    built_in: bool = Field(True, description="List weightlib's own too")


COMMANDS: dict[str, type[Command]] = {
    command.__name__.removesuffix("Command").lower(): command
    for command in (Load, PlanCommand, Inspect, Verify, Shard, Synth, Publish, Plugins)
}
#: The keys under `model` that have flags of their own.
MODEL_FLAGS = {
    "model_type": str,
    "hidden_size": int,
    "intermediate_size": int,
    "num_hidden_layers": int,
    "num_attention_heads": int,
    "num_key_value_heads": int,
    "head_dim": int,
    "vocab_size": int,
    "max_position_embeddings": int,
    "num_experts": int,
    "num_experts_per_tok": int,
    "moe_intermediate_size": int,
}
