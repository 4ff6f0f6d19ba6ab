"""Reads many tiny tensors while planning, by range, so that no file is downloaded for them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from operator import attrgetter

import torch

from weightlib.lazy.storage import Storage, StoredTensor, read_bytes
from weightlib.lazy.tensor import Lazy
from weightlib.runtime.executor import Executor
from weightlib.threads import map_in_pool

#: Reading this much in between costs less than another request.
_GAP = 1 << 16
_THREADS = 16


def read_scalars(tensors: Iterable[StoredTensor]) -> dict[str, list[float]]:
    """The values of each tensor, by its name."""
    by_file: dict[int, list[StoredTensor]] = defaultdict(list)
    others: list[StoredTensor] = []
    for tensor in tensors:
        is_plain_range = isinstance(tensor.storage, Storage) and tensor.strides is None
        (by_file[id(tensor.storage)] if is_plain_range else others).append(tensor)
    values: dict[str, list[float]] = {}
    for found in map_in_pool(_read_file, list(by_file.values()), _THREADS):
        values |= found
    if others:
        read = Executor().tensors(list(map(Lazy.stored, others)), torch.device("cpu"))
        values |= {tensor.name: data.reshape(-1).tolist() for tensor, data in zip(others, read, strict=True)}
    return values


def _read_file(tensors: Sequence[StoredTensor]) -> dict[str, list[float]]:
    spans: list[list[StoredTensor]] = []
    for tensor in sorted(tensors, key=attrgetter("offset")):
        if not spans or tensor.offset - spans[-1][-1].offset > _GAP:
            spans.append([])
        spans[-1].append(tensor)
    file, values = tensors[0].storage, {}
    assert isinstance(file, Storage)
    with closing(file.open()) as handle:
        for span in spans:
            start = span[0].offset
            data = read_bytes(handle, start, max(tensor.offset + tensor.nbytes for tensor in span) - start)
            for tensor in span:
                own = bytearray(data[tensor.offset - start : tensor.offset - start + tensor.nbytes])
                values[tensor.name] = torch.frombuffer(own, dtype=tensor.dtype).tolist()
    return values
