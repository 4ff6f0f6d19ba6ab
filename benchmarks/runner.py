"""Runs a row's contenders in turn, each time in another order."""

import compileall
import contextlib
import json
import mmap
import os
import random
import select
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import weightlib
from benchmarks.checkpoints import evict, read_header, weight_files
from benchmarks.contenders import CONTENDERS
from benchmarks.rows import Row
from benchmarks.worker import anonymous_bytes

_ROOT = Path(__file__).parent.parent
_MOST_PRIMED = 5 << 30
_PRIMED_SPARE = 256 << 20
_ATTEMPTS = 3
_SAMPLING_SECONDS = 0.005


class Worker(contextlib.AbstractContextManager):
    """A new process that imports one contender, and then runs it once."""

    def __init__(self, name: str, cold: bool) -> None:
        contender = CONTENDERS[name]
        environment = contender.cold_environment if cold else contender.warm_environment
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=_ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment,
        )
        greeting = json.loads(self._process.stdout.readline() or '{"skipped": "it failed to start"}')
        self.why_skipped: str | None = greeting.get("skipped")

    def run(self, request: dict) -> dict:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        peak = 0
        while not select.select([self._process.stdout], [], [], _SAMPLING_SECONDS)[0]:
            peak = max(peak, anonymous_bytes(self._process.pid))
        result = json.loads(self._process.stdout.readline() or '{"error": "the process died"}')
        if "error" not in result:
            result["peak_bytes"] = max(peak, result.pop("anonymous_after")) - result.pop("anonymous_before")
        return result

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.communicate()


class Runner:
    def __init__(self, device: str, seed: int) -> None:
        self._device = device
        self._random = random.Random(seed)
        # pip has done this for the peers, but does not for an editable install.
        compileall.compile_dir(Path(weightlib.__file__).parent, quiet=2)

    def measure(self, row: Row, path: Path, names: Sequence[str], repeats: int) -> dict:
        skipped = {n: "needs CUDA" for n in names if CONTENDERS[n].needs_cuda and self._device == "cpu"}
        runs: dict[str, list[dict]] = {name: [] for name in names if name not in skipped}
        files = weight_files(path)
        size = sum(map(os.path.getsize, files))
        request = {"path": str(path), "options": row.options, "cold": row.cold, "loads": row.loads}
        request["device"] = self._device if row.loads else "cpu"
        if row.loads and not row.cold:
            evict(files)  # How a file came into the cache decides how quickly it can be mapped.
        for _ in range(min(repeats, row.repeats)):
            for name in self._random.sample(list(runs), len(runs)):
                if _is_far_behind(name, runs):
                    continue
                result = _run(name, request, files, runs[name])
                if "skipped" in result:
                    skipped[name] = result["skipped"]
                    del runs[name]
                else:
                    runs[name].append(result)
        return {
            "title": row.title,
            "cold": row.cold,
            "checkpoint_bytes": size,
            "tensors": sum(len(read_header(file)[1]) for file in files),
            "sparse": sum(os.stat(file).st_blocks for file in files) * 512 < size // 100,
            "skipped": skipped,
            "contenders": {name: {"label": CONTENDERS[name].label, "runs": runs[name]} for name in runs},
        }


def _run(name: str, request: dict, files: list[str], earlier: list[dict]) -> dict:
    size = sum(map(os.path.getsize, files))
    must_be_warm = request["loads"] and not request["cold"]
    for _ in range(_ATTEMPTS):
        with Worker(name, request["cold"]) as worker:
            if worker.why_skipped:
                return {"skipped": worker.why_skipped}
            if must_be_warm:
                warm(files)
            if request["loads"]:
                needed = earlier[-1].get("peak_bytes", size) if earlier else size
                prime_memory(min(max(needed, 0) + _PRIMED_SPARE, _MOST_PRIMED))
            result = worker.run(request)
        # Something else on the machine may have emptied the cache.
        if not must_be_warm or result.get("disk_bytes", 0) < size // 100:
            break
    return result


def _is_far_behind(name: str, runs: dict[str, list[dict]]) -> bool:
    """Three runs are enough for a contender that takes over three times as long as the first."""
    own, first = ([run.get("seconds", 0) for run in found] for found in (runs[name], next(iter(runs.values()))))
    return len(own) >= 3 and min(own) > 3 * statistics.median(first)


def warm(files: list[str]) -> None:
    buffer = bytearray(1 << 20)
    for file in files:
        with open(file, "rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def prime_memory(nbytes: int) -> None:
    """A hypervisor takes back memory that has long been free, and whoever touches it next pays for that."""
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as region:
        region.madvise(mmap.MADV_HUGEPAGE)
        region[::4096] = bytes(len(range(0, nbytes, 4096)))
