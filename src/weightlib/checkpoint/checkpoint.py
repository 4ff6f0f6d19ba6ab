"""An open checkpoint: names, shapes and places, with no data read and no descriptor held."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from weightlib.checkpoint.config import ModelConfig
from weightlib.checkpoint.places.folder import Denied, Folder
from weightlib.errors import CheckpointError, UnknownNameError, did_you_mean, warn
from weightlib.lazy.feed import Feed
from weightlib.lazy.storage import Pieces, Storage, StoredTensor


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, StoredTensor]):
    """A read-only mapping from names to stored tensors. `open_checkpoint` makes one.

    Public: `name`, `config`, `revision`, `read_json`, `add_adapter`.
    """

    #: Stands for the checkpoint in messages. It holds no credentials.
    name: str
    tensors: dict[str, StoredTensor]
    config: ModelConfig | None = None
    files: tuple[Storage, ...] = ()
    #: Where the files are, and the name there of each of `files`. A checkpoint in memory has neither.
    folder: Folder | None = None
    filenames: tuple[str, ...] = ()
    #: Adapters by name, for `load_lora`.
    adapters: dict[str, object] = field(default_factory=dict)
    #: What a trainer's own module had put before every name.
    dropped_prefix: str = ""
    #: The names that the index lists and no file holds, each with the error to raise if it is needed.
    absent: dict[str, str] = field(default_factory=dict)
    #: The `Receiver` that its tensors come through, if they are in other processes.
    feed: Feed | None = None
    #: The `quantize` option that a replica's tensors have been through, and so need not go through again.
    quantized_to: str | None = None
    #: The `quantization_config` that the weights files state. It describes their bytes, whatever config is given.
    own_quantization: Mapping[str, Any] | None = None

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def revision(self) -> str | None:
        """The commit that all files come from, for a source that has commits."""
        return self.folder.revision if self.folder else None

    @cached_property
    def pieces(self) -> dict[str, tuple[StoredTensor, ...]]:
        """The names that several files hold with no index to decide, each with what those files hold."""
        return {name: t.storage.tensors for name, t in self.tensors.items() if isinstance(t.storage, Pieces)}

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The object in a JSON file beside the weights, or `None` if there is no such file.

        A file that a server denies, or that a partial cache lacks, may exist all the same. It counts as absent,
        but not silently if weights are packed, since it may then say how to decode them.
        """
        if self.folder is None:
            return None
        try:
            contents = self.folder.read_json(filename)
        except Denied as error:
            if packed := self._packed_name():
                raise Denied(
                    f"{error}. That file may say how to decode {packed}. If it does not exist, pass "
                    "open_checkpoint a config= with a complete quantization_config (for GPTQ, with checkpoint_format)"
                ) from None
            return None
        if contents is None and (why := self.folder.why_unknown(filename)) and (packed := self._packed_name()):
            warn(f"{packed} may be decoded wrongly, if {filename} says how: {self.folder.path(filename)} {why}")
        return contents

    def check_index(self, is_unneeded: Callable[[str], object] = lambda name: False) -> None:
        """Refuse an index that lists a tensor which is needed and is not there."""
        if problems := [problem for name, problem in self.absent.items() if not is_unneeded(name)]:
            raise CheckpointError(*dict.fromkeys(problems))

    def _packed_name(self) -> str | None:
        return next((name for name, tensor in self.tensors.items() if _is_packed(tensor)), None)

    def add_adapter(self, name: str, source: object) -> None:
        """Register a LoRA adapter (a source or an `Adapter`) for `load_lora`. It is opened when it is loaded."""
        self.adapters[name] = source

    def get(self, name: str, default: Any = None) -> Any:
        return self.tensors.get(name, default)  # Without the search for a hint.

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise UnknownNameError(f"{self.name} has no tensor {name!r}{did_you_mean(str(name), self.tensors)}")
        return self.tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name!r}: {len(self)} tensors in {len(self.files)} files>"


def _is_packed(tensor: StoredTensor) -> bool:
    """Integer buffers, such as masks and position ids, are not weights."""
    last = tensor.name.rpartition(".")[2]
    if tensor.dtype.is_floating_point:
        return tensor.dtype.itemsize == 1
    return "weight" in last or last.endswith("blocks")
