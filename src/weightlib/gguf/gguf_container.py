"""GGUF files, single or split. Those of a verified architecture appear as the model that they were converted from."""

import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import torch

from weightlib import CheckpointError
from weightlib.checkpoint import Container, Folder, StoredTensor
from weightlib.gguf.architectures import ROPE_FACTORS, Architecture, architecture_of
from weightlib.gguf.gguf_blocks import block_of, require_package
from weightlib.splits import Run, Selection

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
#: What publishers put beside a model: its vision projector, and the statistics that guided its quantization.
_COMPANION = re.compile(r"(.*[-_.])?(mmproj|imatrix)([-_.].*)?\.gguf")
_PLAIN = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_MOST_ROPE_BYTES = 1 << 14


class GgufContainer(Container):
    suffixes = (".gguf",)

    metadata: dict[str, Any]
    count: int
    #: The ggml type of each tensor that is stored in blocks.
    block_types: dict[str, str]
    rope_factors: list[float] | None = None

    @classmethod
    def claims(cls, filename: str, start: bytes) -> bool:
        """The first bytes decide, since Ollama's blobs have no suffix."""
        return start.startswith(b"GGUF") or filename.endswith(cls.suffixes)

    @classmethod
    def select(cls, folder: Folder, filename: str | None) -> Sequence[str]:
        if filename is not None:
            return _parts_with(filename)
        names = super().select(folder, None)
        models = sorted({_parts_with(name)[0] for name in [n for n in names if not _COMPANION.fullmatch(n)] or names})
        if len(models) > 1:
            raise CheckpointError(
                f"{folder.name} holds {len(models)} GGUF models: {', '.join(models[:30])}. Pass the wanted file as "
                "the source; on the Hub, that is hf://OWNER/NAME/FILE"
            )
        return _parts_with(models[0]) if models else []

    def tensors(self) -> Iterable[StoredTensor]:
        if not self.start.startswith(b"GGUF"):
            raise CheckpointError(f"{self.file.name} is not a GGUF file. Download it again, or correct its suffix")
        require_package(self.file.name)
        from weightlib.gguf.gguf_header import GgufHeader

        try:
            header = GgufHeader(self.read, self.file.size)
        except (ValueError, KeyError, IndexError, TypeError, RecursionError) as fault:
            raise CheckpointError(
                f"{self.file.name} cannot be read as GGUF: {fault!s:.300}. Download it again; "
                "or, if it is whole, upgrade the gguf package or convert the model again"
            ) from None
        self.metadata, self.block_types, self.count = header.metadata, {}, len(header.listed)
        tensors = [self._stored(name, kind.name, shape, offset) for name, kind, shape, offset in header.listed]
        for first, second in pairwise(sorted((t for t in tensors if t.nbytes), key=lambda tensor: tensor.offset)):
            if first.offset + first.nbytes > second.offset:
                raise CheckpointError(f"{first.name} overlaps {second.name} in {self.file.name}. Download it again")
        return tensors

    @classmethod
    def interpret(
        cls, opened: Sequence[Self], tensors: Mapping[str, StoredTensor]
    ) -> tuple[Iterable[StoredTensor], Mapping[str, Any] | None]:
        _check_parts(opened)
        first = opened[0]
        types = {name: kind for part in opened for name, kind in part.block_types.items()}
        architecture = architecture_of(first.metadata, first.file.name)
        config: dict[str, Any]
        if architecture is None:
            # No family may take these tensors for its own.
            config = {"model_type": f"{first.metadata.get('general.architecture', 'unknown')} (unverified GGUF)"}
            listed = list(tensors.values())
        else:
            rope_factors = next((part.rope_factors for part in opened if part.rope_factors), None)
            config = architecture.config(tensors, rope_factors)
            kept = {name: tensor for name, tensor in tensors.items() if not (rope_factors and name == ROPE_FACTORS)}
            restored = [(name, one) for name in kept for one in cls._restored(architecture, kept[name], config)]
            listed = [tensor for _, tensor in restored]
            types = {tensor.name: types[name] for name, tensor in restored if name in types}
        if types:
            config["quantization_config"] = {"quant_method": "gguf", "types": types}
        return listed, config

    @classmethod
    def _restored(cls, model: Architecture, tensor: StoredTensor, config: Mapping[str, Any]) -> list[StoredTensor]:
        """What llama.cpp's converter made `tensor` from. One of no known role keeps its name, and so is refused."""
        name = model.names.get(tensor.name, tensor.name)
        if "{expert}" in name and name != tensor.name and len(tensor.shape) == 3:
            return [cls.element(tensor, n).renamed(name.format(expert=n)) for n in range(model.experts_in(tensor))]
        stored, tensor = tensor.name, tensor.renamed(name)
        if model.pairs_rotary_rows and re.search(r"\.[qk]_proj\.", name):
            rows, width = sum(tensor.shape[:1]), config["head_dim"]
            heads = config["num_attention_heads" if ".q_proj." in name else "num_key_value_heads"]
            if width % 2 or rows != heads * width:
                raise model.refusal(f"{stored} has {rows} rows, which are not {heads} rotary heads of {width}")
            runs = (Run(head + odd, 1, width // 2, 2) for head in range(0, rows, width) for odd in (0, 1))
            tensor = cls.rows(tensor, Selection.from_runs(runs))
        if model.adds_one_to_norms and name.endswith("norm.weight") and name != stored:
            if not tensor.dtype.is_floating_point:
                raise model.refusal(f"the norm {stored} is quantized")
            tensor = cls.transformed(tensor, _less_one)
        return [tensor]

    def _stored(self, name: str, kind: str, shape: tuple[int, ...], offset: int) -> StoredTensor:
        if kind in _PLAIN:
            tensor = self.tensor(name, _PLAIN[kind], shape, offset)
            if name == ROPE_FACTORS and kind == "F32" and 0 < tensor.nbytes <= _MOST_ROPE_BYTES:
                self.rope_factors = [factor for (factor,) in struct.iter_unpack("<f", self.read(offset, tensor.nbytes))]
            return tensor
        elements, nbytes = block_of(kind)
        if not shape or shape[-1] % elements:
            raise CheckpointError(
                f"{name} in {self.file.name} has the shape {list(shape)}, whose rows are not whole {kind} blocks. "
                "Download it again"
            )
        self.block_types[name] = kind
        return self.tensor(name, torch.uint8, (*shape[:-1], shape[-1] // elements * nbytes), offset)


def _parts_with(filename: str) -> list[str]:
    """All parts of the model that this file belongs to."""
    if not (found := _PART.fullmatch(filename)) or not 0 < int(found[2]) <= int(found[3]):
        return [filename]
    return [f"{found[1]}-{n:05}-of-{found[3]}.gguf" for n in range(1, int(found[3]) + 1)]


def _check_parts(opened: Sequence[GgufContainer]) -> None:
    total = sum(part.count for part in opened)
    for number, part in enumerate(opened):
        stated = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if stated != (number, len(opened)) or part.metadata.get("split.tensors.count", total) != total:
            raise CheckpointError(
                f"{part.file.name} is part {stated[0]!r:.20} (from 0) of {stated[1]!r:.20} of a model, and does not "
                f"fit the {len(opened)} that were found. Keep all parts of one model together, under their own names"
            )


def _less_one(values: torch.Tensor) -> torch.Tensor:
    return values - 1
