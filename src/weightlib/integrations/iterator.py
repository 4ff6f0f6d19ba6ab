"""A model's tensors one after another, in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator

import torch
from typing_extensions import Unpack

from weightlib.checkpoint import Source
from weightlib.integrations.engine_plan import plan_for_engine, read_outputs
from weightlib.keywords import LoadOptions
from weightlib.loading.group import lone_executor
from weightlib.options import LoadConfig, resolve_options
from weightlib.planner.outputs import Output
from weightlib.planner.rank_plan import RankPlan
from weightlib.runtime.devices import indexed, on_callers_streams
from weightlib.runtime.executor import Executor
from weightlib.threads import Background, result_of

BATCH_BYTES = 128 << 20


def iter_weights(
    source: Source, config: LoadConfig | None = None, **options: Unpack[LoadOptions]
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Yield (name, tensor) pairs for an engine's `load_weights`. Options are those of `load`.

    Each tensor owns its memory and stays valid. The iterator itself holds two batches, each of 128 MiB or of
    one larger tensor. Problems that headers can show are raised by this call, before the first pair.
    """
    config = resolve_options(config, options)
    plan, executor = plan_for_engine(source, config), lone_executor(config)
    return stream(checked_outputs(plan, executor), executor, indexed(config.device))


def checked_outputs(plan: RankPlan, executor: Executor) -> Iterator[Output]:
    """The plan's outputs. Its checks of the data run now, not when the first is drawn."""
    executor.tensors(plan.data_checks, torch.device("cpu"))
    return plan.each_output(executor)


def stream(
    outputs: Iterable[Output], executor: Executor, device: torch.device
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Read the next batch while the caller works through this one."""
    batches = _batches(outputs)

    def read_next() -> deque[tuple[str, torch.Tensor]]:
        batch = next(batches, [])
        return deque(zip([output.name for output in batch], read_outputs(batch, executor, device), strict=True))

    with Background(1, "weightlib-ahead") as pool:
        # On the caller's stream, which may still be reading the memory that a new batch is given.
        ahead = pool.submit(on_callers_streams(read_next, [device]))
        while ready := result_of(ahead):
            ahead = pool.submit(on_callers_streams(read_next, [device]))
            while ready:
                yield ready.popleft()


def _batches(outputs: Iterable[Output]) -> Iterator[list[Output]]:
    batch: list[Output] = []
    nbytes = 0
    for output in outputs:
        if batch and nbytes + output.nbytes > BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
        batch.append(output)
        nbytes += output.nbytes
    if batch:
        yield batch
