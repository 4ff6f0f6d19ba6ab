"""Runs a rank's tasks on bytes that the whole group reads.

Three things overlap: threads read the coming rounds, the calling thread exchanges the current one, and other
threads run the tasks whose bytes have arrived.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from weightlib.checkpoint import Storage
from weightlib.cluster.addresses import Addresses
from weightlib.cluster.channel import Channel
from weightlib.cluster.inbox import Inbox
from weightlib.cluster.outbox import Outbox
from weightlib.cluster.schedule import Schedule
from weightlib.options import LoadConfig
from weightlib.runtime import staging
from weightlib.runtime.batches import batched
from weightlib.runtime.executor import Executor, survey
from weightlib.runtime.memory import allocate
from weightlib.runtime.progress import progress_bar
from weightlib.runtime.reader import Reader
from weightlib.runtime.tasks import Task

#: What all ranks together read in a round, and so the most that one of them receives.
ROUND_BYTES = 64 << 20
#: Bounds on what one rank reads in a round.
MIN_QUOTA, MAX_QUOTA = 1 << 20, 8 << 20
#: How much work may pile up behind the running tasks before the exchange waits.
BACKLOG_BYTES = 64 << 20

_CPU = torch.device("cpu")


class CooperativeExecutor(Executor):
    """`run` is collective. `bytes_read` counts what this rank read, whoever it was for."""

    def __init__(self, channel: Channel, agreed: Sequence[Storage | int], options: LoadConfig) -> None:
        super().__init__(options.reader)
        self._channel, self._agreed, self._options = channel, agreed, options

    def run(self, tasks: Sequence[Task]) -> None:
        channel = self._channel
        with channel.together():
            ordered, sources = survey(tasks)
            addresses = Addresses(self._agreed)
            inbox = Inbox(ordered, addresses)
            schedule, rounds, device = self._negotiate(inbox)
            requests = channel.scatter_json("request", inbox.order(schedule, channel.size))
            inbox.line_up(rounds, device)
            with (
                self.reading(sources) as reader,
                contextlib.closing(Outbox(requests, addresses, reader.read)) as outbox,
                contextlib.closing(_Backlog(functools.partial(self._perform_batch, reader))) as backlog,
                progress_bar(lambda: inbox.nbytes, self._options.progress) as bar,
            ):
                wire = _Wire(channel, inbox, outbox, schedule.rounds, device)
                for round_ in range(rounds):
                    if round_ < schedule.rounds:
                        wire.exchange(round_)
                    else:
                        channel.gather("keep in step")
                    for task, held in inbox.take_ready(round_):
                        backlog.add(task, held)
                    backlog.start()
                    if bar is not None:
                        bar(inbox.nbytes // rounds)
                backlog.finish()

    def _perform_batch(self, reader: Reader, tasks: Sequence[Task]) -> None:
        self.perform(batched(tasks, reader), reader)

    def _negotiate(self, inbox: Inbox) -> tuple[Schedule, int, torch.device]:
        """The schedule, the number of rounds, and the device that this rank's bytes travel through."""
        channel, device = self._channel, self._options.device
        spans = channel.gather("plan", inbox.spans().tobytes())
        quota = max(MIN_QUOTA, min(ROUND_BYTES // channel.size, MAX_QUOTA))
        schedule = Schedule([np.frombuffer(rows, np.int64).reshape(-1, 3) for rows in spans], quota)
        fast = channel.has_fast_path_to(device)
        sizes, all_fast = zip(*channel.gather_json("pace", [inbox.nbytes, fast]), strict=True)
        # With little to exchange, ranks still meet often: to hear of a failure, and to stay within the timeout.
        rounds = max(schedule.rounds, max(sizes) // BACKLOG_BYTES + 1)
        if channel.device == _CPU and all(all_fast):
            index = torch.accelerator.current_device_index() if device.index is None else device.index
            return schedule, rounds, torch.device(device.type, index)
        return schedule, rounds, channel.device


class _Wire:
    """The buffers of the exchange, allocated before it starts."""

    def __init__(self, channel: Channel, inbox: Inbox, outbox: Outbox, rounds: int, device: torch.device) -> None:
        self._channel, self._inbox, self._outbox, self._device = channel, inbox, outbox, device
        most_sent = max((sum(outbox.sizes(n)) for n in range(rounds)), default=0)
        most_received = max((sum(inbox.sizes(n, channel.size)) for n in range(rounds)), default=0)
        self._outgoing = allocate((most_sent,), torch.uint8, device)
        self._incoming = allocate((most_received,), torch.uint8, device)
        link = staging.link_to(device)
        self._packed = self._outgoing if link is None else link.buffer(most_sent)
        # The targets' memory may still be in use by work that the caller has queued.
        staging.wait_for(device)

    def exchange(self, round_: int) -> None:
        sent, received = self._outbox.sizes(round_), self._inbox.sizes(round_, self._channel.size)
        outgoing, incoming = self._outgoing[: sum(sent)], self._incoming[: sum(received)]
        self._outbox.pack(round_, self._packed)
        if self._packed is not self._outgoing:
            outgoing.copy_(self._packed[: len(outgoing)])
        self._channel.exchange("exchange", outgoing, sent, incoming, received)
        self._inbox.unpack(round_, incoming)
        # The tasks run in other threads, and so on other streams.
        staging.wait_for(self._device)


class _Backlog:
    """Runs tasks in the background, a batch at a time."""

    def __init__(self, perform: Callable[[Sequence[Task]], None]) -> None:
        self._perform = perform
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="weightlib")
        self._running: Future[None] | None = None
        self._waiting: list[Task] = []
        self._nbytes = 0

    def add(self, task: Task, held: int) -> None:
        self._waiting.append(task)
        self._nbytes += max(task.nbytes, held)

    def start(self) -> None:
        """Start the waiting tasks if the last batch is done. If too many wait, wait for it."""
        if self._running is None or self._running.done() or self._nbytes >= BACKLOG_BYTES:
            self._next_batch()

    def finish(self) -> None:
        while self._running is not None or self._waiting:
            self._next_batch()

    def close(self) -> None:
        self._pool.shutdown()

    def _next_batch(self) -> None:
        if self._running is not None:
            self._running.result()
        self._running = self._pool.submit(self._perform, self._waiting) if self._waiting else None
        self._waiting, self._nbytes = [], 0
