"""What every contender must produce, worked out without weightlib and before the clock starts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.checkpoints import read_header, weight_files

DTYPE = torch.bfloat16
_FUSED = {"q": ("qkv", 0), "k": ("qkv", 1), "v": ("qkv", 2), "gate": ("gate_up", 0), "up": ("gate_up", 1)}
_ROW_CUT = re.compile(r"(q|k|v|gate|up)_proj|embed_tokens|lm_head")
_COLUMN_CUT = re.compile(r"(o|down)_proj")
_EXPERT = re.compile(r"(?<=experts)\.(\d+)")


class Part(NamedTuple):
    """What a rank keeps of one stored tensor."""

    name: str
    file: str
    offset: int
    stored_shape: tuple[int, ...]
    #: A slice for each axis.
    index: tuple[slice, ...]
    shape: tuple[int, ...]


class Output(NamedTuple):
    shape: tuple[int, ...]
    #: These follow each other in the output's memory.
    parts: list[Part]


class Job:
    def __init__(self, path: str, options: dict, device: str, cold: bool) -> None:
        self.path, self.options, self.device, self.cold = path, options, device, cold
        self.files = weight_files(Path(path))
        self.is_whole = not options

    def work_out_share(self) -> None:
        grouped = defaultdict(list)
        stored = [
            (name, file, start + entry["data_offsets"][0], tuple(entry["shape"]))
            for file in self.files
            for start, header in [read_header(file)]
            for name, entry in header.items()
        ]
        experts = len({match[1] for name, *_ in stored if (match := _EXPERT.search(name))})
        local = _cut(experts, self.options.get("ep_rank", 0), self.options.get("ep_size", 1))
        for name, file, offset, shape in stored:
            expert = int(match[1]) if (match := _EXPERT.search(name)) else None
            if expert is None or local.start <= expert < local.stop:
                output, position = self._output_of(name)
                grouped[output].append(((expert, position), self._part(name, file, offset, shape)))
        self.outputs = {}
        for name, found in grouped.items():
            parts = [part for _, part in sorted(found)]
            rows, stacked = sum(part.shape[0] for part in parts), len({key[0] for key, _ in found})
            leading = (stacked, rows // stacked) if ".experts." in name and not self.is_whole else (rows,)
            self.outputs[name] = Output(leading + parts[0].shape[1:], parts)
        self.parts = {part.name: part for output in self.outputs.values() for part in output.parts}

    @property
    def nbytes(self) -> int:
        return sum(math.prod(output.shape) for output in self.outputs.values()) * DTYPE.itemsize

    def allocate(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The outputs, and the place in them of each stored tensor's part."""
        outputs, places = {}, {}
        for name, (shape, parts) in self.outputs.items():
            outputs[name] = torch.empty(shape, dtype=DTYPE, device=self.device)
            pieces = outputs[name].view(-1).split([math.prod(part.shape) for part in parts])
            places |= {part.name: piece.view(part.shape) for part, piece in zip(parts, pieces, strict=True)}
        return outputs, places

    def keep(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """The outputs, from whole stored tensors. With nothing to cut or move, they are kept with no copy."""
        if self.is_whole:
            return {name: tensor.to(self.device) for name, tensor in tensors}
        outputs, places = self.allocate()
        for name, tensor in tensors:
            places[name].copy_(tensor[self.parts[name].index])
        return outputs

    def _output_of(self, name: str) -> tuple[str, int]:
        if self.options.get("layout") != "fused":
            return name, 0
        name = _EXPERT.sub("", name)
        if match := re.search(r"\.(q|k|v|gate|up)_proj", name):
            fused, position = _FUSED[match[1]]
            return name.replace(match[0], f".{fused}_proj"), position
        return name, 0

    def _part(self, name: str, file: str, offset: int, shape: tuple[int, ...]) -> Part:
        index = [slice(0, size) for size in shape]
        for axis, pattern in enumerate((_ROW_CUT, _COLUMN_CUT)):
            if pattern.search(name):
                index[axis] = _cut(shape[axis], self.options.get("tp_rank", 0), self.options.get("tp_size", 1))
        return Part(name, file, offset, shape, tuple(index), tuple(cut.stop - cut.start for cut in index))


def _cut(length: int, rank: int, size: int) -> slice:
    return slice(length * rank // size, length * (rank + 1) // size)
