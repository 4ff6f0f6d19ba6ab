"""A model's tensors one after another, in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from weightlib.checkpoint import Source, open_checkpoint
from weightlib.integrations.offer import Item, make_offer, read_items
from weightlib.options import LoadConfig, resolve_options
from weightlib.runtime.executor import Executor
from weightlib.runtime.staging import check_device

BATCH_BYTES = 128 << 20


def iter_weights(
    source: Source, config: LoadConfig | None = None, **options: Any
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Yield (name, tensor) pairs for an engine's `load_weights`. Options are those of `load`.

    Each tensor owns its memory and stays valid. The iterator itself holds two batches, each of 128 MiB or of
    one larger tensor. Problems that headers can show are raised by this call, before the first pair.
    """
    config = resolve_options(config, options)
    check_device(config.device)
    offer = make_offer(open_checkpoint(source, revision=config.revision), config)
    executor = Executor(config.reader)
    return stream(offer.items(executor), executor, config.device)


def stream(
    items: Iterable[Item], executor: Executor, device: torch.device
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Read the next batch while the caller works through this one."""
    batches = _batches(items)

    def read_next() -> deque[tuple[str, torch.Tensor]]:
        batch = next(batches, [])
        return deque(zip([item.name for item in batch], read_items(batch, executor, device), strict=True))

    with ThreadPoolExecutor(1, "weightlib-ahead") as pool:
        ahead = pool.submit(read_next)
        while ready := ahead.result():
            ahead = pool.submit(read_next)
            while ready:
                yield ready.popleft()


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    nbytes = 0
    for item in items:
        if batch and nbytes + item.value.nbytes > BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
        batch.append(item)
        nbytes += item.value.nbytes
    if batch:
        yield batch
