"""One pass of an engine's own loader over the outputs of some plans."""

import re
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import nn

from weightlib.collector import collector_paused
from weightlib.errors import CheckpointError, DeclarationError, WeightlibError
from weightlib.integrations.gaps import Gap, find_gaps
from weightlib.integrations.iterator import stream
from weightlib.integrations.tracing.modes import unobserved
from weightlib.integrations.tracing.placeholder import Placeholder, lacks_memory
from weightlib.integrations.tracing.tracer import Tracer
from weightlib.integrations.tracing.writes import RehearsedWrites, Writes
from weightlib.lazy.storage import Storage
from weightlib.loading.destination import Destination
from weightlib.loading.group import LoadGroup, lone_executor
from weightlib.planner.rank_plan import RankPlan
from weightlib.runtime.devices import CPU
from weightlib.runtime.executor import Executor

Pairs: TypeAlias = Iterable[tuple[str, torch.Tensor]]
LoadWeights: TypeAlias = Callable[[Pairs], object]

#: What engines raise for a name or a shape that they do not expect.
_REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, ValueError)


@dataclass(frozen=True)
class TraceReport:
    """What became of each tensor that the engine was offered."""

    #: Only the parts that the engine copied were read, straight into place.
    traced: tuple[str, ...]
    #: Read as real tensors, each with the operator that needed its values.
    fallbacks: Mapping[str, str]
    #: Never read: another rank's, or of no use to the engine.
    unread: tuple[str, ...]
    bytes_read: int
    seconds: float

    def __str__(self) -> str:
        text = f"read {self.bytes_read:,} bytes in {self.seconds:.2f} s: {len(self.traced)} tensors traced"
        text += f", {len(self.unread)} not needed, {len(self.fallbacks)} read as real tensors"
        kinds = Counter((re.sub(r"\.\d+\.", ".*.", name), why) for name, why in self.fallbacks.items())
        return text + "".join(f"\n  {count} x {name} ({why})" for (name, why), count in kinds.items())


class EngineRun:
    """`writing` and `rehearsal` make one."""

    def __init__(
        self, plans: Sequence[RankPlan], writes: Writes, ranks: LoadGroup, bulk: Executor, *, trace: bool
    ) -> None:
        """`bulk` does the writes that could wait, together with `ranks`."""
        self._started = time.perf_counter()
        self._plans, self._writes, self._ranks, self._bulk, self._trace = plans, writes, ranks, bulk, trace
        self._tracer = Tracer(writes)
        self._offered: list[str] = []

    def call(self, module: nn.Module, load_weights: LoadWeights) -> list[Gap]:
        """Hand the engine the plans' outputs, as one stream. Returns what it left unfilled."""
        try:
            with closing(self._pairs()) as pairs, collector_paused(), torch.no_grad(), self._tracer.watching():
                loaded = load_weights(pairs)
        except (WeightlibError, torch.OutOfMemoryError):
            raise
        except _REFUSALS as error:
            place = self._offered[-1] if self._offered else "its start"
            raise CheckpointError(
                f"{type(module).__name__} refused the checkpoint at {place}: {type(error).__name__}: {error}. "
                "Check that the files belong to this model and config"
                + ("; if they do, load with trace=False" if self._trace else "")
            ) from error
        self._replace_kept_placeholders(module)
        return list(find_gaps(module, self._writes, loaded))

    def prepare(self, module: nn.Module, change: Callable[[], None]) -> None:
        """Let the engine change which tensors the module has, and count the writes to those from then on."""
        with torch.no_grad(), self._tracer.watching():
            change()
        self._writes.start_counting([*module.parameters(), *module.buffers()])

    def write_waiting(self) -> None:
        """Do the writes that have been put off. Every rank of the group must call this equally often."""
        with self._tracer.lock, unobserved():
            with self._ranks.together():  # A refusal on any rank comes before these count as written.
                self._writes.executor.prepare(self._writes.waiting_files())
            waves = self._writes.take_waiting()
            for n in range(self._ranks.most(len(waves))):
                self._bulk.fill(waves[n] if n < len(waves) else [])

    def write_waiting_alone(self) -> None:
        with self._tracer.lock, unobserved():
            for wave in self._writes.take_waiting():
                self._writes.executor.fill(wave)

    def report(self) -> TraceReport:
        traced = self._tracer.traced
        fallbacks = dict(self._tracer.fallbacks) if self._trace else dict.fromkeys(self._offered, "trace=False")
        return TraceReport(
            traced=tuple(name for name in self._offered if name in traced and name not in fallbacks),
            fallbacks=fallbacks,
            unread=tuple(name for name in self._offered if name not in traced and name not in fallbacks),
            bytes_read=sum(executor.bytes_read for executor in {self._bulk, self._writes.executor}),
            seconds=time.perf_counter() - self._started,
        )

    def _pairs(self) -> Generator[tuple[str, torch.Tensor], None, None]:
        executor = self._writes.executor
        outputs = (output for plan in self._plans for output in plan.each_output(executor))
        if self._trace:
            for output in outputs:
                self._offer(output.name)
                yield output.name, self._tracer.placeholder(output)
            return
        with closing(stream(outputs, executor, CPU)) as pairs:
            while True:
                with unobserved():  # Or the threads that read ahead would be watched too.
                    pair = next(pairs, None)
                if pair is None:
                    return
                self._offer(pair[0])
                yield pair

    def _offer(self, name: str) -> None:
        self._offered.append(name)
        self._tracer.latest = name

    def _replace_kept_placeholders(self, module: nn.Module) -> None:
        """An engine may keep a loaded tensor instead of copying it."""
        for path, part in module.named_modules(prefix=type(module).__name__):
            for holder in (vars(part), part._parameters, part._buffers):
                for key, kept in list(holder.items()):
                    if isinstance(kept, Placeholder):
                        real = self._tracer.real(kept, "kept")
                        holder[key] = nn.Parameter(real, kept.requires_grad) if holder is part._parameters else real
                    elif isinstance(kept, torch.Tensor) and lacks_memory(kept):
                        raise DeclarationError(
                            f"another thread of the engine set {path}.{key}.data to a loaded tensor, which cannot "
                            "be traced. Load with trace=False"
                        )


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Where a model runs. Offloading may keep some of its tensors on the host."""
    return next((tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)), CPU)


@contextmanager
def writing(
    destination: Destination, plans: Sequence[RankPlan], ranks: LoadGroup, *, trace: bool, in_temporaries: bool = False
) -> Iterator[EngineRun]:
    """A run into a destination that is being updated. Whatever still waits is written when the block ends.

    A rank that loads alone starts to read while the engine goes on. A group reads when it is told to, and so does a
    rank with files to download: only the engine can show which it needs, and a failed download must change nothing.
    """
    plan = plans[0]
    options = plan.config.replace(device=device_of(destination.tensors.values()), progress=False)
    bulk, alone = ranks.executor(replace(plan, config=options)), lone_executor(options)
    checkpoints = [plan.checkpoint for plan in plans] + [adapter.checkpoint for adapter in plan.adapters]
    files = [file for checkpoint in checkpoints for file in checkpoint.files]
    present = [file for file in files if file.remote or type(file).prepare is Storage.prepare]
    background = bulk if ranks.is_alone and len(present) == len(files) else None
    writes = Writes(destination.tensors.values(), alone, background, in_temporaries=in_temporaries)
    try:
        with ranks.together():
            alone.prepare(present)
            destination.check([check for plan in plans for check in plan.data_checks], (), alone)
            run = EngineRun(plans, writes, ranks, bulk, trace=trace)
            yield run
            run.write_waiting()
    finally:
        writes.close()
        for name, tensor in destination.tensors.items():
            if writes.has_changed(tensor):
                destination.mark(name)


@contextmanager
def rehearsal(protected: Iterable[torch.Tensor], plans: Sequence[RankPlan], *, trace: bool) -> Iterator[EngineRun]:
    """A run in which writes to the `protected` tensors are counted, but not done."""
    executor = lone_executor(plans[0].config)
    with closing(RehearsedWrites(protected, executor)) as writes:
        yield EngineRun(plans, writes, LoadGroup(None), executor, trace=trace)
