"""The host's ceiling for a load onto a GPU: python -m tests.simcuda -m benchmarks.ceiling

Python runs one thread at a time, so its CPU time for each MiB bounds a load however fast the disk and the bus are.
Here the reads' system calls and the simulated device's copies do nothing. The result is not a GPU's speed.
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import weightlib as wl
from benchmarks import checkpoints
from weightlib.runtime import disk, linux

GOAL = 50
MODELS = {
    "Llama-70B at TP 8": ("llama-70b", 8),
    "Qwen3-30B-A3B at TP 4": ("qwen3-30b-a3b", 4),
    "DeepSeek-V3 FP8 at TP 8": ("deepseek", 8),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.simcuda -m benchmarks.ceiling", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the quickest counts (default: 3)")
    parser.add_argument("--checkpoints", type=Path, default=checkpoints.default_folder(), help="for sparse files")
    arguments = parser.parse_args()
    arguments.checkpoints.mkdir(parents=True, exist_ok=True)
    print(f"| One rank of | GB | CPU time, µs/MiB | Ceiling, GB/s | Goal: {GOAL} |\n|---|--:|--:|--:|---|")
    rates = []
    for title, (name, tp_size) in MODELS.items():
        path = checkpoints.prepare(name, arguments.checkpoints)
        seconds, nbytes = min(measure(path, tp_size) for _ in range(arguments.repeats))
        rates.append(nbytes / seconds / 1e9)
        verdict = "met" if rates[-1] >= GOAL else "**missed**"
        print(
            f"| {title} | {nbytes / 1e9:.1f} | {seconds * 1e6 / (nbytes / 2**20):.1f} | {rates[-1]:.0f} | {verdict} |"
        )
    return int(min(rates) < GOAL)


def measure(path: Path, tp_size: int) -> tuple[float, int]:
    """The CPU time of all threads for running a plan, and the bytes that it uploads."""
    plan = wl.plan(path, device="cuda", layout="fused", tp_size=tp_size, tp_rank=1, progress=False)
    with stubbed() as state:
        started = time.process_time()
        weights = plan.run()
        seconds = time.process_time() - started
        if not weights.stats.bytes_read <= state.uploaded_bytes <= 1.01 * weights.stats.bytes_kept:
            raise SystemExit(f"{path} was not uploaded once: {weights.stats}, {state.uploaded_bytes:,} bytes sent")
    return seconds, weights.stats.bytes_read


@contextlib.contextmanager
def stubbed() -> Iterator[object]:
    """Every page is cached, and moving its bytes is free."""
    from tests.simcuda.device import state

    state.reset()
    state.drops_copies = True
    with (
        mock.patch.object(os, "preadv", lambda fd, buffers, offset: sum(map(len, buffers))),
        mock.patch.object(
            linux._libc,
            "process_vm_writev",
            lambda pid, near, runs, far, copies, _: copies * far[1],
        ),
        mock.patch.object(disk.DiskFile, "is_cached", _after_asking(disk.DiskFile.is_cached)),
    ):
        yield state
    state.reset()


def _after_asking(is_cached):
    return lambda *arguments, **keywords: is_cached(*arguments, **keywords) or True


if __name__ == "__main__":
    sys.exit(main())
