"""Reads a folder that torch.distributed.checkpoint saved: a pickled index, and one `torch.save` for each chunk."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch

from weightlib.checkpoint import limits
from weightlib.checkpoint.containers.safetensors_file import is_possible_shape
from weightlib.checkpoint.containers.state_dict import MODEL_KEYS, is_training_state
from weightlib.checkpoint.containers.torch_file import read_embedded
from weightlib.checkpoint.containers.unpickle import Call, HoldsCode, dtype_named, unpickle
from weightlib.checkpoint.damage import within_memory
from weightlib.checkpoint.places.folder import Folder
from weightlib.errors import CheckpointError, Problems
from weightlib.lazy.storage import Storage, StoredTensor, read_bytes
from weightlib.lazy.tensor import Lazy, Shape, patchwork
from weightlib.lazy.tiling import from_chunks
from weightlib.threads import map_in_pool

#: With `use_collectives=False`, each rank writes an index of its own.
METADATA = re.compile(r"(__\d+)?\.metadata")
_THREADS = 8
_PROGRESS = re.compile(r"train(ing|er)?_state|data_?loader|opt")


class _Saved(NamedTuple):
    corner: Shape
    shape: Shape
    filename: str
    offset: int
    length: int


class _Entry(NamedTuple):
    #: The keys that led to the tensor in the nested state dict.
    path: tuple[str, ...]
    dtype: torch.dtype
    shape: Shape
    chunks: dict[Shape, _Saved]
    transforms: set[str]


def read_dcp(folder: Folder, indexes: Sequence[str]) -> tuple[dict[str, StoredTensor], dict[str, Storage]]:
    """The model's tensors, and the files that hold them by name. The optimizer's state is not opened."""
    entries: dict[str, _Entry] = {}
    for index in indexes:
        for key, entry in _read_index(folder.file(index)):
            # Ranks that do not coordinate each save what they all hold.
            entries.setdefault(key, entry).chunks.update(entry.chunks)
    model = _model_among(entries.values(), folder.name)
    if transforms := sorted({name for entry in model.values() for name in entry.transforms}):
        raise CheckpointError(
            f"{folder.name} was saved through {', '.join(transforms)}, so it cannot be read by range. "
            "Save it without _extensions, or join it with torch.distributed.checkpoint.format_utils.dcp_to_torch_save"
        )
    by_file: dict[str, dict[_Saved, torch.dtype]] = defaultdict(dict)
    for entry in model.values():
        for chunk in entry.chunks.values():
            by_file[chunk.filename][chunk] = entry.dtype
    files = {filename: folder.file(filename) for filename in sorted(by_file)}
    found = map_in_pool(lambda filename: _locate(folder, files[filename], by_file[filename]), list(files), _THREADS)
    located = {saved: tensor for in_file in found for saved, tensor in in_file.items()}
    tensors, problems = {}, Problems()
    for name, entry in model.items():
        chunks = [(corner, located[saved]) for corner, saved in entry.chunks.items()]
        with problems.collect():
            if chunks:
                tensors[name] = from_chunks(name, entry.shape, chunks, folder.name)
            elif 0 in entry.shape:
                tensors[name] = patchwork(name, Lazy.zeros(entry.shape, entry.dtype))
            else:
                raise CheckpointError(f"{folder.name} lists {name}, but no chunk of it. Save it again")
    problems.raise_any()
    return tensors, files


def _read_index(file: Storage) -> list[tuple[str, _Entry]]:
    try:
        if file.size > limits.MAX_DCP_INDEX_BYTES:
            raise ValueError(f"it is over the limit of {limits.MAX_DCP_INDEX_BYTES:,} bytes")
        file.prepare()
        with closing(file.open()) as handle, within_memory(file.name):
            root = unpickle(io.BytesIO(read_bytes(handle, 0, file.size)), limits.MAX_DCP_INDEX_STEPS)
            return list(_entries(_state(root)))
    except HoldsCode as cause:
        raise CheckpointError(
            f"{file.name} is a pickle that holds code ({cause}), which weightlib never runs. If you trust it, join "
            "the checkpoint with torch.distributed.checkpoint.format_utils.dcp_to_torch_save"
        ) from None
    except (ValueError, TypeError, AttributeError, LookupError) as cause:
        reason = str(cause)[:300] if isinstance(cause, ValueError) else "its records are malformed"
        raise CheckpointError(
            f"{file.name} is not the index of a distributed checkpoint, or is damaged: {reason}. Copy it again"
        ) from None


def _entries(metadata: dict[str, Any]) -> Iterator[tuple[str, _Entry]]:
    indexes = ((_state(index), _state(place)) for index, place in metadata["storage_data"].items())
    places = {(index["fqn"], _sizes(index["offset"])): place for index, place in indexes if index.get("offset")}
    paths = metadata.get("planner_data")
    for key, record in metadata["state_dict_metadata"].items():
        if not record.function.endswith(".TensorStorageMetadata"):
            continue
        state = _state(record)
        properties = _state(state["properties"])
        dtype = dtype_named((properties["dtype"] if isinstance(properties, dict) else properties[0]).path)
        path = paths.get(key, (key,)) if isinstance(paths, dict) else (key,)
        if dtype is None or not path or not all(isinstance(part, str | int) for part in path):
            raise TypeError
        entry = _Entry(tuple(map(str, path)), dtype, _sizes(state["size"]), {}, set())
        for chunk in map(_state, state["chunks"]):
            corner, shape = _sizes(chunk["offsets"]), _sizes(chunk["sizes"])
            if 0 not in shape:
                place = places[key, corner]
                filename, offset, length = place["relative_path"], place["offset"], place["length"]
                if re.search(r"^\.*$|[/\\:\0]", filename) or type(offset) is not int or type(length) is not int:
                    raise ValueError(f"it places {key!r} outside its folder")
                entry.chunks[corner] = _Saved(corner, shape, filename, offset, length)
                entry.transforms.update(f"{name:.100}" for name in place.get("transform_descriptors") or ())
        yield key, entry


def _state(instance: Call) -> Any:
    """What the pickle would have set an object's attributes from."""
    return instance.contents[0]


def _sizes(size: Call | Sequence[int]) -> Shape:
    sizes = tuple(size.arguments[0] if isinstance(size, Call) else size)
    if not all(type(n) is int for n in sizes) or not is_possible_shape(sizes):
        raise TypeError
    return sizes


def _model_among(entries: Iterable[_Entry], source: str) -> dict[str, _Entry]:
    """The tensors under a key such as "model", or else the only ones that are not the state of training."""
    named: dict[tuple[str, ...], dict[str, _Entry]] = defaultdict(dict)
    others: dict[tuple[str, ...], dict[str, _Entry]] = defaultdict(dict)
    for entry in entries:
        *outer, last = entry.path
        depth = next((n + 1 for n, key in enumerate(outer) if key in MODEL_KEYS), None)
        keys = outer[:depth] if outer else [last.partition(".")[0]]
        if any(is_training_state(key) or _PROGRESS.fullmatch(key) for key in keys):
            continue
        if depth is not None:
            named[entry.path[:depth]][".".join(entry.path[depth:])] = entry
        elif "." in last or not is_training_state(last):
            others[tuple(outer)][last] = entry
    found = named or others
    if len(found) > 1:
        keys = [repr(".".join(path)) for path in found]
        raise CheckpointError(
            f"{source} holds several sets of weights ({', '.join(keys[:8])}). Save the wanted one under the key 'model'"
        )
    return next(iter(found.values()), {})


def _locate(folder: Folder, file: Storage, chunks: dict[_Saved, torch.dtype]) -> dict[_Saved, StoredTensor]:
    """Where each chunk's data is. Chunks of one form begin with the same bytes, which are parsed once."""
    tensors = {}
    parsed: dict[object, tuple[bytes, StoredTensor]] = {}
    with closing(folder.open_header(file)) as handle, within_memory(file.name):
        for chunk, dtype in chunks.items():
            if not 0 <= chunk.offset <= chunk.offset + chunk.length <= file.size:
                raise CheckpointError(
                    f"{file.name} is truncated: it has {file.size:,} bytes, and the index calls for "
                    f"{chunk.offset + chunk.length:,}. Copy it again"
                )
            form = (dtype, chunk.shape, chunk.length)
            if form not in parsed or read_bytes(handle, chunk.offset, len(parsed[form][0])) != parsed[form][0]:
                tensor = read_embedded(file, handle, chunk.offset, chunk.length)
                if (tensor.dtype, tensor.shape) != (dtype, chunk.shape):
                    raise CheckpointError(f"{file.name} is not the file that the index describes. Copy one whole save")
                parsed[form] = read_bytes(handle, chunk.offset, min(tensor.offset, limits.MAX_HEADER_BYTES)), tensor
            tensor = parsed[form][1]
            tensors[chunk] = tensor._replace(offset=chunk.offset + tensor.offset)
    return tensors
