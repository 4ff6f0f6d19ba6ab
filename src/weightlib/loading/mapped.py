"""Outputs that are views of a pre-sharded folder's files. A write to one is private to the process."""

import mmap
from collections.abc import Iterable
from contextlib import closing

import torch

from weightlib.errors import ConfigError, ReadError
from weightlib.lazy.local_handle import LocalHandle
from weightlib.lazy.sources import sources
from weightlib.lazy.storage import Storage
from weightlib.planner.outputs import Output


def mapped_tensors(outputs: Iterable[Output]) -> dict[str, torch.Tensor]:
    """Each output must be one whole tensor of a file."""
    regions: dict[Storage, mmap.mmap] = {}
    tensors = {}
    with torch.inference_mode(False):
        for output in outputs:
            if not output.nbytes:
                tensors[output.name] = torch.empty(output.shape, dtype=output.dtype, device="cpu")
                continue
            (stored,) = sources(output.source)
            file = stored.storage
            assert isinstance(file, Storage)
            if file not in regions:
                regions[file] = _map(file)
            data = torch.frombuffer(regions[file], dtype=torch.uint8, count=stored.nbytes, offset=stored.offset)
            tensors[output.name] = data.view(stored.dtype).view(stored.shape)
    return tensors


def _map(file: Storage) -> mmap.mmap:
    file.prepare()
    with closing(file.open()) as handle:
        if not isinstance(handle, LocalHandle):
            raise ConfigError(f"mmap=True needs local files, and {file.name} is not one: leave it out")
        try:
            return mmap.mmap(handle.fd, file.size, access=mmap.ACCESS_COPY)
        except (OSError, ValueError) as error:
            raise ReadError(f"{file.name} cannot be mapped: {error}. Leave mmap out") from error
