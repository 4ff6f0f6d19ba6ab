"""What a pre-sharded folder says beyond checksums. docs/presharded-format.md describes it."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import closing
from typing import Any, Self

from pydantic import Field

from weightlib.checkpoint import Checkpoint, Folder, Storage
from weightlib.errors import CheckpointError
from weightlib.lazy.storage import read_bytes
from weightlib.lora.option import open_adapters
from weightlib.options import LoadConfig, mesh_of
from weightlib.planner.manifest import FileName, Job, Manifest, Record
from weightlib.runtime.executor import stored_bytes

METADATA_KEY = "weightlib"
#: The fields of `Share` that are ranges.
RANGES = ("layers", "heads", "kv_heads", "vocab")
#: The options that say how or where to load, and leave a rank's values as they are.
_NOT_RECORDED = frozenset({"device", "revision", "reader", "compute", "progress", "mmap", "dp_size"})
_FIRST_OPTIONS = {
    *("tp_size", "pp_size", "pp_boundaries", "ep_size", "expert_placement", "ffn_tp_size", "moe_tp_size"),
    *("hidden_tp_size", "split_vocab", "bias_on_rank0", "vision", "layout", "dtype", "lora", "dequantize"),
    *("quantize", "pad"),
}


class ShardManifest(Manifest):
    job: Job
    #: A rank takes one file from each section: the one whose ranks, by kind of parallelism, are all its own.
    sections: dict[str, dict[FileName, dict[str, int]]]
    #: The source's dtype, if all the weights that the `dtype` option applies to had the same.
    source_dtype: str | None = None
    #: What the stored names of the source's text model begin with.
    root: str = ""


class OutputRecord(Record):
    module: str
    component: str = "weight"
    transposed: bool = False
    #: It is a component of its module's quantization format.
    packed: bool = False
    #: The layer, if the first axis holds its local experts.
    expert_layer: int | None = None


class PackedRecord(Record):
    format: str
    params: dict[str, Any]
    shape: tuple[int, ...]
    segments: dict[str, int]
    cells: dict[str, tuple[int, ...]]


class RankRecord(Record):
    """What a rank's file says of itself, in its header."""

    job: str
    ranks: dict[str, int]
    #: As start and stop.
    ranges: dict[str, tuple[int, int]] = Field(default_factory=dict)
    experts: dict[int, tuple[int, ...]] = Field(default_factory=dict)
    reductions: dict[str, tuple[int, int]] = Field(default_factory=dict)
    outputs: dict[str, OutputRecord]
    packed: dict[str, PackedRecord] = Field(default_factory=dict)
    #: By fused module: the number of rows of each segment, in order. Release 0.1.0 did not record them.
    segments: dict[str, dict[str, int]] | None = None
    #: Weights that are not stored, and share the memory of the output named.
    same_as: dict[str, str] = Field(default_factory=dict)
    #: Outputs that are stored, and share the memory of the output named if their values are equal.
    tied_to: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def read(cls, folder: Folder, file: Storage) -> Self:
        """The file's header must already have been found valid."""
        with closing(folder.open_header(file)) as handle:
            header = read_bytes(handle, 8, min(int.from_bytes(read_bytes(handle, 0, 8), "little"), file.size - 8))
        try:
            return cls.model_validate_json(json.loads(header)["__metadata__"][METADATA_KEY])
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(f"{file.name} does not describe a rank's share: shard the source again") from None


def recorded_options(options: LoadConfig) -> dict[str, Any]:
    """What a manifest says of its options. Later ones are left out while at their defaults, so 0.1.0 reads it."""
    defaults = share_options(LoadConfig())
    return {
        key: value for key, value in share_options(options).items() if key in _FIRST_OPTIONS or value != defaults[key]
    }


def share_options(options: LoadConfig) -> dict[str, Any]:
    """The options that decide the ranks' values, as JSON, with every size spelt out."""
    skipped = {"lora", *_NOT_RECORDED, *(name for name in LoadConfig.model_fields if name.endswith("_rank"))}
    parts = mesh_of(options).parts
    recorded = options.model_dump(mode="json", exclude=skipped)
    recorded |= {name: parts[name.removesuffix("_size")].size for name in recorded if name.endswith("_size")}
    adapters = [
        {"sha256": content_digest(adapter.checkpoint, adapter.settings), "weight": adapter.weight}
        for adapter in open_adapters(options.lora)
    ]
    return recorded | {"lora": adapters or None}


def content_digest(checkpoint: Checkpoint, settings: object = None) -> str:
    """Identifies tensors by their values, wherever they are kept."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=_as_json).encode())
    for name, stored in sorted(checkpoint.tensors.items()):
        digest.update(json.dumps([name, str(stored.dtype), stored.shape]).encode())
        digest.update(stored_bytes(stored))
    return digest.hexdigest()


def _as_json(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, Iterable) else str(value)
