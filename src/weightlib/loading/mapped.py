"""Outputs that are views of a pre-sharded folder's files. A write to one is private to the process."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing

import torch
from safetensors import SafetensorError, safe_open

from weightlib.errors import ConfigError, ReadError
from weightlib.lazy.local_handle import LocalHandle
from weightlib.lazy.sources import sources
from weightlib.lazy.storage import Storage
from weightlib.planner.outputs import Output


def mapped_tensors(outputs: Iterable[Output]) -> dict[str, torch.Tensor]:
    """Each output must be one whole tensor of a file."""
    by_file: dict[Storage, dict[str, str]] = defaultdict(dict)
    tensors = {}
    with torch.inference_mode(False):
        for output in outputs:
            if not output.nbytes:
                tensors[output.name] = torch.empty(output.shape, dtype=output.dtype, device="cpu")
                continue
            (stored,) = sources(output.source)
            assert isinstance(stored.storage, Storage)
            by_file[stored.storage][output.name] = stored.name
        for file, names in by_file.items():
            tensors |= _map(file, names)
    return tensors


def _map(file: Storage, stored_names: Mapping[str, str]) -> dict[str, torch.Tensor]:
    file.prepare()
    with closing(file.open()) as handle:
        if not isinstance(handle, LocalHandle):
            raise ConfigError(f"mmap=True needs local files, and {file.name} is not one: leave it out")
    try:
        with safe_open(handle.path, "pt") as opened:
            tensors = {name: opened.get_tensor(stored) for name, stored in stored_names.items()}
    except (OSError, RuntimeError, SafetensorError) as error:
        raise ReadError(f"{file.name} cannot be mapped: {error}. Leave mmap out") from error
    file.check_unchanged()
    return tensors
