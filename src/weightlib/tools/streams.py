"""Runs lazy tensors through the executor a bounded batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import torch

from weightlib.checkpoint import Storage
from weightlib.lazy.storage import read_bytes
from weightlib.lazy.tensor import Lazy
from weightlib.runtime.executor import Executor
from weightlib.runtime.memory import allocate

BATCH_BYTES = 32 << 20
_FILE_CHUNK = 4 << 20


def batches(
    values: Iterable[Lazy], executor: Executor, advance: Callable[[int], None] | None = None
) -> Iterator[torch.Tensor]:
    """The bytes of `values`, one after another. Wider dtypes must come first, so that all are aligned."""
    batch: list[Lazy] = []
    nbytes = 0
    for slab in (slab for value in values for slab in slabs(value, BATCH_BYTES)):
        if nbytes + slab.nbytes > BATCH_BYTES and batch:
            yield _computed(batch, executor, advance)
            batch, nbytes = [], 0
        batch.append(slab)
        nbytes += slab.nbytes
    if batch:
        yield _computed(batch, executor, advance)


def slabs(value: Lazy, limit: int) -> Iterator[Lazy]:
    """Consecutive parts of `value`, in row-major order, of at most `limit` bytes or one element."""
    if value.nbytes <= limit or not value.shape:
        if value.nbytes:
            yield value
        return
    count = value.shape[0]
    if rows := limit // (value.nbytes // count):
        yield from (value.narrow(0, start, min(start + rows, count)) for start in range(0, count, rows))
    else:
        for index in range(count):
            yield from slabs(value.element(index), limit)


def contents(file: Storage) -> Iterator[bytes]:
    file.prepare()
    with closing(file.open()) as handle:
        for offset in range(0, file.size, _FILE_CHUNK):
            yield read_bytes(handle, offset, min(_FILE_CHUNK, file.size - offset))
    file.check_unchanged()


def _computed(values: list[Lazy], executor: Executor, advance: Callable[[int], None] | None) -> torch.Tensor:
    sizes = [value.nbytes for value in values]
    data = allocate((sum(sizes),), torch.uint8, torch.device("cpu"))
    parts = zip(values, data.split(sizes), strict=True)
    executor.fill([(value, part.view(value.dtype).view(value.shape)) for value, part in parts])
    if advance is not None:
        advance(data.nbytes)
    return data
