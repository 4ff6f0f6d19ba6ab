"""Turns a source into a `Checkpoint`."""

import dataclasses
import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import TypeAlias

import torch

from weightlib.checkpoint import discovery
from weightlib.checkpoint.checkpoint import Checkpoint
from weightlib.checkpoint.config import ConfigSource, ModelConfig, from_meta_params, to_model_config
from weightlib.checkpoint.containers.dcp import read_dcp
from weightlib.checkpoint.containers.dcp_safetensors import check_every_rank_is_there
from weightlib.checkpoint.containers.headers import SafetensorsContainer, TorchContainer, read_headers
from weightlib.checkpoint.discovery import FileSet, Presharded
from weightlib.checkpoint.index import absent_tensors, lost_extras
from weightlib.checkpoint.places.folder import Folder
from weightlib.checkpoint.places.local import LocalFolder
from weightlib.checkpoint.places.locating import open_folder
from weightlib.checkpoint.wrappers import without_wrappers
from weightlib.collector import collector_paused
from weightlib.errors import CheckpointError, ConfigError, Problems, at_resource_limits
from weightlib.lazy.feed import Feed
from weightlib.lazy.storage import Pieces, StoredTensor
from weightlib.registry import blaming

Source: TypeAlias = str | os.PathLike[str] | Checkpoint | Mapping[str, torch.Tensor] | Feed


def open_checkpoint(source: Source, *, revision: str | None = None, config: ConfigSource | None = None) -> Checkpoint:
    """Read the names, shapes and dtypes of a model's tensors, and its config, but no data.

    `source` is a folder, a weights file, an index, a Hub id, an fsspec URL, an open checkpoint or a
    mapping of tensors. `config` replaces the source's config.json.
    """
    given = None if config is None else to_model_config(config)
    opened = open_source(source, revision, given)
    if isinstance(opened, Presharded):
        raise opened.refusal()
    if opened.config is None and opened is not source:
        opened.check_index()  # Only a family could do without a listed tensor.
    return opened


@at_resource_limits()
def open_source(source: Source, revision: str | None, config: ModelConfig | None = None) -> Checkpoint | Presharded:
    """A model, or a folder of its ranks' shares."""
    if not isinstance(source, str | os.PathLike):
        checkpoint = _from_object(source, revision)
        return checkpoint if config is None else dataclasses.replace(checkpoint, config=config)
    folder, filename = open_folder(source, revision)
    chosen = discovery.select_model(folder) if filename is None else discovery.select_file(folder, filename)
    if isinstance(chosen, Presharded):
        return chosen
    # Once for all headers, unless a network could make that long.
    with collector_paused() if isinstance(folder, LocalFolder) else nullcontext():
        checkpoint = _from_files(folder, filename, chosen)
    if any(name.startswith(discovery.ADAPTER) for name in checkpoint.filenames):
        raise discovery.IsAdapter.at(checkpoint.name)
    checkpoint = dataclasses.replace(checkpoint, config=config or checkpoint.config or _read_config(checkpoint))
    check_every_rank_is_there(checkpoint)
    return checkpoint


def open_adapter_files(source: Source, revision: str | None = None) -> Checkpoint:
    """Open an adapter's tensors. Its settings are `read_json("adapter_config.json")`."""
    if not isinstance(source, str | os.PathLike):
        return _from_object(source, revision)
    folder, filename = open_folder(source, revision)
    chosen = discovery.select_adapter(folder) if filename is None else discovery.select_file(folder, filename)
    adapter = _from_files(folder, filename, chosen)
    adapter.check_index()
    return adapter


def _from_object(source: object, revision: str | None) -> Checkpoint:
    if isinstance(source, Feed):
        source = source.checkpoint
    if not isinstance(source, Mapping):
        hint = "its state_dict()" if hasattr(source, "state_dict") else "a path, Hub id, URL or mapping of tensors"
        raise ConfigError(f"a source cannot be a {type(source).__name__}. Pass {hint}")
    if isinstance(source, Checkpoint):
        if revision is not None and not (source.folder and source.folder.was_opened_at(revision)):
            raise ConfigError(f"revision={revision!r} is not the one that {source.name} was opened at. Leave it out")
        return source
    if revision is not None:
        raise ConfigError(f"revision={revision!r} is for Hub ids, not for tensors in memory. Leave it out")
    return _from_memory(source)


def _read_config(checkpoint: Checkpoint) -> ModelConfig | None:
    if checkpoint.folder is None:
        return None
    readers = [("config.json", ModelConfig.from_dict), ("params.json", from_meta_params)]
    # Mistral ships both layouts in one folder, each with its own config.
    for filename, read in reversed(readers) if checkpoint.filenames[0].startswith("consolidated") else readers:
        if (raw := checkpoint.read_json(filename)) is not None:
            return read(raw, name=checkpoint.folder.path(filename))
    return None


def _from_memory(source: Mapping[str, torch.Tensor]) -> Checkpoint:
    name, tensors, problems = "the mapping of tensors", {}, Problems()
    for key, value in source.items():
        if fault := why_unusable(key, value):
            problems.add(CheckpointError(f"{key!r} in {name} {fault}"))
        else:
            tensors[key] = StoredTensor(key, value.dtype, tuple(value.shape), value.detach())
    problems.raise_any()
    return _finish(Checkpoint(name, tensors))


def why_unusable(key: object, value: object) -> str | None:
    if not isinstance(key, str):
        return "is not a string. Name every tensor"
    if not isinstance(value, torch.Tensor):
        return f"is a {type(value).__name__}, not a tensor. Pass a flat mapping, such as a state_dict()"
    if value.is_meta:
        return "is on the meta device, so it has no data. Pass real tensors"
    if hasattr(value, "full_tensor"):
        return "is a DTensor, of which this process holds only a part. Pass its full_tensor()"
    if value.layout != torch.strided or value.is_quantized or value.is_nested:
        return "is sparse, nested or torch-quantized. Pass an ordinary dense tensor"
    return None


def _from_files(folder: Folder, filename: str | None, chosen: FileSet) -> Checkpoint:
    name = folder.name if filename is None else folder.path(filename)
    if chosen.is_dcp:
        found, by_name = read_dcp(folder, chosen.filenames)
        return _finish(Checkpoint(name, found, None, tuple(by_name.values()), folder, tuple(by_name)))
    lost = lost_extras(folder, chosen)
    headers = read_headers(folder, [name for name in chosen.filenames if name not in lost])
    tensors: dict[str, StoredTensor] = {}
    copies: dict[str, list[StoredTensor]] = {}
    for header in headers.values():
        for key in tensors.keys() & header.tensors.keys():
            copies.setdefault(key, [tensors[key]]).append(header.tensors[key])
        tensors.update(header.tensors)
    absent = absent_tensors(folder, chosen, headers, lost)
    for key in sorted(copies):
        if chosen.weight_map and key in chosen.weight_map:
            tensors[key] = headers[chosen.weight_map[key]].tensors[key]
        else:
            tensors[key] = copies[key][0]._replace(storage=Pieces(tuple(copies[key])))
    files = tuple(header.file for header in headers.values())
    checkpoint = Checkpoint(name, tensors, None, files, folder, tuple(headers), absent=absent)
    opened = [header.container for header in headers.values()]
    if len(set(map(type, opened))) == 1:
        kind = type(opened[0])
        with blaming(kind, f"reading {name}", CheckpointError):
            checkpoint = kind.assemble(checkpoint, opened)
    elif odd := next((one for one in opened if not isinstance(one, SafetensorsContainer | TorchContainer)), None):
        raise CheckpointError(f"{odd.file.name} is not in the format of the other files of {name}. Download them again")
    return _finish(checkpoint)


def _finish(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.tensors:
        checkpoint.check_index()
        raise CheckpointError(f"{checkpoint.name} holds no tensors. Check how it was saved")
    return without_wrappers(checkpoint)
