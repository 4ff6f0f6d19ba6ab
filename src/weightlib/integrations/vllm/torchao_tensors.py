"""torchao stores each of its tensor subclasses as several plain tensors, which vLLM's models expect joined."""

import json
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby

import torch

from weightlib.checkpoint import Checkpoint, Storage
from weightlib.errors import CheckpointError
from weightlib.integrations.engine_run import Pairs
from weightlib.lazy.storage import read_bytes


def unflattened(pairs: Pairs, checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    """Each file's header says how. The parts of one tensor may lie in several files."""
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    named = zip(checkpoint.files, checkpoint.filenames, strict=True)
    safetensors = {id(file): file for file, name in named if name.endswith(".safetensors")}
    parts: dict[str, torch.Tensor] = {}
    for key, in_file in groupby(pairs, lambda pair: id(getattr(checkpoint.get(pair[0]), "storage", None))):
        if key in safetensors and "tensor_names" in (metadata := _metadata(safetensors[key])):
            joined, parts = unflatten_tensor_state_dict(parts | dict(in_file), metadata)
            yield from joined.items()
        else:
            yield from in_file
    if parts:
        raise CheckpointError(
            f"{checkpoint.name} has {min(parts)}, but not the rest of its torchao tensor. "
            "Check that the files are complete"
        )


def _metadata(file: Storage) -> dict[str, str]:
    file.prepare()
    with closing(file.open()) as handle:
        header = read_bytes(handle, 8, int.from_bytes(read_bytes(handle, 0, 8), "little"))
    return json.loads(header).get("__metadata__") or {}
