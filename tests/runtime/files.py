"""Files and storages for the reader's tests."""

import contextlib
import os
import threading

import pytest
import torch

from weightlib.checkpoint.places.local import LocalFile
from weightlib.lazy.storage import Handle, Storage, StoredTensor
from weightlib.lazy.views import Copy, View
from weightlib.runtime import linux
from weightlib.runtime.reader import Reader


def noise(nbytes):
    return torch.randint(1, 64, (nbytes,), dtype=torch.uint8, generator=torch.Generator().manual_seed(nbytes))


def noise_file(path, nbytes):
    """A file of bytes that are never zero, and are finite as any float."""
    data = noise(nbytes)
    path.write_bytes(data.numpy().tobytes())
    return LocalFile(path), data


def need_disk(file):
    with contextlib.closing(file.open()) as handle:
        if not linux.is_on_local_filesystem(handle.fd):
            pytest.skip("the temporary folder is not on a local Linux filesystem")


def mappings_of(file):
    with open("/proc/self/maps") as maps:
        return [line for line in maps if os.path.realpath(file.path) in line]


def view_of(storage, start, shape, strides, dtype=torch.uint8):
    return View(StoredTensor("t", dtype, tuple(shape), storage, start), 0, tuple(shape), tuple(strides))


def expected(data, view):
    covered = data[view.start : view.start + view.span].clone()
    return covered.view(view.tensor.dtype).as_strided(view.shape, view.strides)


def read(view, method="auto", target=None):
    """The view's elements, and the reader that read them."""
    target = torch.zeros(view.shape, dtype=view.tensor.dtype) if target is None else target
    with contextlib.closing(Reader([view.tensor.storage], method)) as reader:
        reader.read(Copy(view, target))
    return target, reader


class Recorded(Storage, Handle):
    """A storage in memory that lists its requests."""

    name = "recorded"

    def __init__(self, data, remote):
        self.data, self.size, self.remote = memoryview(data.numpy()), len(data), remote
        self.requests = []
        self._lock = threading.Lock()

    def open(self):
        return self

    def read_into(self, offset, buffer):
        with self._lock:
            self.requests.append((offset, len(buffer)))
        buffer[:] = self.data[offset : offset + len(buffer)]
