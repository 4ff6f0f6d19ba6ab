"""Runs a rank's tasks on bytes that the whole group reads.

Three things overlap: threads read the coming rounds, the calling thread exchanges the current one, and other
threads run the tasks whose bytes have arrived.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

import numpy as np
import torch
from typing_extensions import override

from weightlib.checkpoint import Storage
from weightlib.cluster.addresses import Addresses
from weightlib.cluster.channel import Channel
from weightlib.cluster.inbox import Inbox
from weightlib.cluster.outbox import Outbox
from weightlib.cluster.read_schedule import Schedule
from weightlib.options import LoadConfig
from weightlib.runtime import devices
from weightlib.runtime.executor import Executor
from weightlib.runtime.memory import allocate
from weightlib.runtime.ordering import survey
from weightlib.runtime.progress import progress_bar
from weightlib.runtime.routing import destinations, placed
from weightlib.runtime.tasks import Task, unstacked
from weightlib.threads import Background, result_of

#: What all ranks together read in a round, and so the most that one of them receives.
ROUND_BYTES = 64 << 20
#: Bounds on what one rank reads in a round.
MIN_QUOTA, MAX_QUOTA = 1 << 20, 8 << 20
#: How much work may pile up behind the running tasks before the exchange waits.
BACKLOG_BYTES = 64 << 20


class CooperativeExecutor(Executor):
    """`run` is collective. `bytes_read` counts what this rank read, whoever it was for."""

    def __init__(self, channel: Channel, agreed: Sequence[Storage | int], options: LoadConfig) -> None:
        super().__init__(options.reader, compute=options.compute)
        self._channel, self._agreed, self._options = channel, agreed, options

    @override
    def run(self, tasks: Sequence[Task]) -> None:
        channel = self._channel
        with channel.together():
            # A whole stack would hold its bytes until the last of them had arrived.
            ordered, sources = survey([placed(task, self._compute) for task in unstacked(tasks)])
            written = {device for task in ordered for device in destinations(task)}
            addresses = Addresses(self._agreed)
            inbox = Inbox(ordered, addresses)
            schedule, rounds, device = self._negotiate(inbox)
            requests = channel.scatter_json("request", inbox.order(schedule, channel.size))
            inbox.line_up(rounds, device)
            with (
                self.reading(sources) as reader,
                contextlib.closing(Outbox(requests, addresses, reader.read, device)) as outbox,
                contextlib.closing(_Backlog(lambda batch: self.perform(batch, reader), written)) as backlog,
                progress_bar(lambda: inbox.nbytes, self._options.progress) as bar,
            ):
                buffers = _ExchangeBuffers(channel, inbox, outbox, schedule.rounds, device)
                for round_ in range(rounds):
                    if round_ < schedule.rounds:
                        buffers.exchange(round_)
                    else:
                        channel.gather("keep in step")
                    for task, held in inbox.take_ready(round_):
                        backlog.add(task, held)
                    backlog.start()
                    if bar is not None:
                        bar(inbox.nbytes // rounds)
                backlog.finish()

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
        if channel.device == devices.CPU and all(all_fast):
            return schedule, rounds, devices.indexed(device)
        return schedule, rounds, channel.device


class _ExchangeBuffers:
    """Allocated before the exchange starts."""

    def __init__(self, channel: Channel, inbox: Inbox, outbox: Outbox, rounds: int, device: torch.device) -> None:
        self._channel, self._inbox, self._outbox, self._device = channel, inbox, outbox, device
        most_sent = max((sum(outbox.sizes(n)) for n in range(rounds)), default=0)
        most_received = max((sum(inbox.sizes(n, channel.size)) for n in range(rounds)), default=0)
        self._outgoing = allocate((most_sent,), torch.uint8, device)
        self._incoming = allocate((most_received,), torch.uint8, device)

    def exchange(self, round_: int) -> None:
        sent, received = self._outbox.sizes(round_), self._inbox.sizes(round_, self._channel.size)
        outgoing, incoming = self._outgoing[: sum(sent)], self._incoming[: sum(received)]
        self._outbox.pack(round_, outgoing)
        self._channel.exchange("exchange", outgoing, sent, incoming, received)
        self._inbox.unpack(round_, incoming)
        # A task on the CPU reads what arrived from another thread, and so on another stream.
        devices.wait_for(self._device)


class _Backlog:
    """Runs tasks in the background, a batch at a time, as if on the caller's streams on the devices `written`."""

    def __init__(self, perform: Callable[[Sequence[Task]], None], written: Iterable[torch.device]) -> None:
        self._perform = devices.on_callers_streams(perform, written)
        self._pool = Background(1, "weightlib")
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
            result_of(self._running)
        self._running = self._pool.submit(self._perform, self._waiting) if self._waiting else None
        self._waiting, self._nbytes = [], 0
