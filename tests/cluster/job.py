"""Real processes in one gloo group on loopback, which run one function after another."""

import contextlib
import datetime
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist

DIED = "died"
PRELOADED = ["torch", "pytest", "weightlib.loading.entry_points", "weightlib.cluster"]
_PATIENCE_SECONDS = 120


class Job:
    def __init__(self, size, folder, timeout=60, backend="gloo"):
        # Forking from a server that has imported torch makes a launch cheap.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            args = (rank, size, str(folder / "rendezvous"), timeout, backend, theirs)
            self._processes.append(context.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def outcomes(self, function, *args, size=None, **kwargs):
        """What `function(group, ...)` returned or raised on each rank. With size=2, the last two ranks run it."""
        pipes = self._pipes[-size:] if size else self._pipes
        for pipe in pipes:
            pipe.send((function, len(pipes), args, kwargs))
        return [_receive(pipe) for pipe in pipes]

    def run(self, function, *args, **kwargs):
        outcomes = self.outcomes(function, *args, **kwargs)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        assert DIED not in outcomes
        return outcomes

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _receive(pipe):
    assert pipe.poll(_PATIENCE_SECONDS), "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return DIED


def _serve(rank, size, rendezvous, timeout, backend, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if "nccl" in backend:
        torch.cuda.set_device(rank)
    patience = datetime.timedelta(seconds=_PATIENCE_SECONDS)
    dist.init_process_group(backend, f"file://{rendezvous}", patience, size, rank)
    groups = {n: dist.new_group(range(size - n, size)) for n in sorted({min(2, size), size})}
    dist.barrier()
    for group in groups.values():
        if isinstance(group, dist.ProcessGroup):
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=timeout), group)
    with contextlib.suppress(EOFError):
        while True:
            function, members, args, kwargs = pipe.recv()
            try:
                pipe.send(function(groups[members], *args, **kwargs))
            except BaseException as error:
                error.add_note(traceback.format_exc())
                pipe.send(error)
