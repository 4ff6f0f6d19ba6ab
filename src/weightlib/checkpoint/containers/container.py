"""The root of the file formats. Defining a subclass registers it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import torch

from weightlib.checkpoint import limits
from weightlib.checkpoint.checkpoint import Checkpoint
from weightlib.checkpoint.config import ModelConfig
from weightlib.checkpoint.containers.safetensors_file import is_possible_shape
from weightlib.checkpoint.places.folder import Folder
from weightlib.errors import CheckpointError
from weightlib.lazy.geometry import elementwise
from weightlib.lazy.steps import Box, Operand, Result, Step
from weightlib.lazy.storage import Handle, Storage, StoredTensor, read_bytes
from weightlib.lazy.tensor import Lazy, patchwork
from weightlib.registry import Registered
from weightlib.splits import Selection


class Container(Registered):
    """One weights file, whose header is being read. A subclass names its `suffixes` and lists its `tensors`.

    Private: `handle`, `folder`, `assemble`.
    """

    #: How the names of its files end. A folder with no safetensors or PyTorch files is searched for these.
    suffixes: ClassVar[tuple[str, ...]] = ()
    file: Storage
    #: Open until `tensors` has ended.
    handle: Handle
    #: The file's first bytes, as `claims` saw them.
    start: bytes
    folder: Folder | None

    def __init__(self, file: Storage, handle: Handle, start: bytes, folder: Folder | None) -> None:
        self.file, self.handle, self.start, self.folder = file, handle, start, folder

    @classmethod
    def claims(cls, filename: str, start: bytes) -> bool:
        """Whether a file that begins with `start` (4 KiB) is of this format. By default, `suffixes` decides."""
        return filename.endswith(cls.suffixes)

    def tensors(self) -> Iterable[StoredTensor]:
        """Parse the header with `read`, and describe each tensor with `tensor`."""
        raise NotImplementedError

    def config(self) -> Mapping[str, Any] | None:
        """What `tensors` found of the model's config, in config.json's keys. It goes before a config.json."""
        return None

    def read(self, offset: int, count: int) -> bytes:
        """Bytes of the header. Each call may be a request to a server."""
        self._check_inside(offset, count, "its header")
        if count > limits.MAX_HEADER_BYTES:
            raise CheckpointError(
                f"{self.file.name} has a header over the limit of {limits.MAX_HEADER_BYTES:,} bytes. Download it again"
            )
        if offset + count <= len(self.start):
            return self.start[offset : offset + count]
        return read_bytes(self.handle, offset, count)

    def tensor(self, name: str, dtype: torch.dtype, shape: Sequence[int], offset: int) -> StoredTensor:
        """A row-major, little-endian tensor that begins at this byte of the file."""
        shape = tuple(map(int, shape))
        if not is_possible_shape(shape):
            raise CheckpointError(
                f"{name!r} in {self.file.name} has the impossible shape {list(shape[:8])}. Download it again"
            )
        tensor = StoredTensor(name, dtype, shape, self.file, int(offset))
        self._check_inside(tensor.offset, tensor.nbytes, repr(name))
        return tensor

    @classmethod
    def select(cls, folder: Folder, filename: str | None) -> Sequence[str]:
        """The files to open, for a source that names a folder, or this file of the format. Empty if there are none."""
        if filename is not None:
            return [filename]
        return [name for name in folder.filenames() if name.endswith(cls.suffixes) and not name.startswith(".")]

    @classmethod
    def interpret(
        cls, opened: Sequence[Self], tensors: Mapping[str, StoredTensor]
    ) -> tuple[Iterable[StoredTensor], Mapping[str, Any] | None]:
        """The model's tensors and config, from all files' `tensors`. Here a format undoes what its writer did."""
        return tensors.values(), next((raw for one in opened if (raw := one.config()) is not None), None)

    @staticmethod
    def rows(tensor: StoredTensor, order: Selection) -> StoredTensor:
        """For `interpret`: a tensor with these rows of another. A rank still reads only its own."""
        return patchwork(tensor.name, Lazy.stored(tensor).take(0, order))

    @staticmethod
    def element(stack: StoredTensor, index: int) -> StoredTensor:
        """For `interpret`: `stack[index]`, such as one expert."""
        if not isinstance(stack.storage, Storage) or stack.strides is not None:
            return patchwork(stack.name, Lazy.stored(stack).element(index))
        offset = stack.offset + range(stack.shape[0])[index] * (stack.nbytes // stack.shape[0])
        return stack._replace(shape=stack.shape[1:], offset=offset)

    @staticmethod
    def transformed(tensor: StoredTensor, function: Callable[[torch.Tensor], torch.Tensor]) -> StoredTensor:
        """For `interpret`: an elementwise `function` of a tensor, in its dtype, which is run as tiles are read."""
        geometry = elementwise(len(tensor.shape))
        operands, results = [Operand(Lazy.stored(tensor), geometry)], [Result(tensor.dtype, geometry)]
        step = Step(f"restore {tensor.name}", tensor.shape, operands, results, partial(_on_tile, function))
        return patchwork(tensor.name, step.outputs()[0])

    @classmethod
    def assemble(cls, checkpoint: Checkpoint, opened: Sequence[Self]) -> Checkpoint:
        """The last word on a checkpoint whose files are all of this format. So far it is the union of their tensors."""
        listed, raw = cls.interpret(opened, checkpoint.tensors)
        tensors: dict[str, StoredTensor] = {}
        for tensor in listed:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise CheckpointError(f"{checkpoint.name} holds two tensors for {tensor.name!r}. Save it again")
        config = None if raw is None else ModelConfig.from_dict(raw, name=opened[0].file.name)
        packing = config.quantization_config if config else None
        return replace(checkpoint, tensors=tensors, config=config, own_quantization=packing)

    def _check_inside(self, offset: int, count: int, what: str) -> None:
        if offset < 0 or count < 0 or offset + count > self.file.size:
            raise CheckpointError(
                f"{self.file.name} is truncated or damaged: it has {self.file.size:,} bytes, and {what} "
                f"calls for bytes {offset:,} to {offset + count:,}. Download it again"
            )


def _on_tile(function: Callable[[torch.Tensor], torch.Tensor], _: Box, tile: torch.Tensor) -> torch.Tensor:
    return function(tile)
