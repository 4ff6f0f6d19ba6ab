"""Times one rank's cold load of a pre-sharded folder against other ways to get its share from the original.

python -m benchmarks.presharded [--folder DIR] [--tp-size 8] [--runs 5]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors import safe_open

import weightlib as wl
from benchmarks.checkpoints import LLAMA
from benchmarks.runner import prime_memory
from weightlib.tools import shard, synth

BASELINE = "map and copy, original"


def map_and_copy(folder, tp_size, tp_rank):
    """vLLM's default: map each file, narrow each tensor, and copy it into its parameter."""
    tensors = {}
    for path in sorted((folder / "original").glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                if tensor.ndim == 2:
                    axis = int(name.endswith(("o_proj.weight", "down_proj.weight")))
                    tensor = tensor.chunk(tp_size, axis)[tp_rank]
                tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return tensors


CONTENDERS = {
    BASELINE: map_and_copy,
    "weightlib, original": lambda folder, size, rank: wl.load(folder / "original", tp_size=size, tp_rank=rank),
    "weightlib, pre-sharded": lambda folder, size, rank: wl.load(folder / f"tp{size}", tp_size=size, tp_rank=rank),
}


def bytes_from_disk():
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])


def run_once(name, folder, tp_size):
    """Runs in a fresh process, and is timed after its imports."""
    for path in folder.rglob("*.safetensors"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    prime_memory(2 << 30)
    before, started = bytes_from_disk(), time.perf_counter()
    tensors = CONTENDERS[name](folder, tp_size, 3 % tp_size)
    seconds, from_disk = time.perf_counter() - started, bytes_from_disk() - before
    sums = [int(tensors[key].view(torch.int16).sum()) for key in sorted(tensors)]
    kept = sum(tensor.nbytes for tensor in tensors.values())
    return {"seconds": seconds, "from_disk": from_disk, "kept": kept, "sums": sums}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "out" / "presharded")
    parser.add_argument("--tp-size", type=int, default=8)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder, tp_size = options.folder, options.tp_size
    if options.contender:
        print(json.dumps(run_once(options.contender, folder, tp_size)))
        return

    synth(folder / "original", LLAMA, shards=4)
    shard(folder / "original", folder / f"tp{tp_size}", tp_size=tp_size)
    results = {name: [] for name in CONTENDERS}
    shuffler = random.Random(0)
    for _ in range(options.runs):
        for name in shuffler.sample(list(CONTENDERS), len(CONTENDERS)):
            command = [sys.executable, "-m", __spec__.name, f"--folder={folder}", f"--tp-size={tp_size}"]
            results[name].append(json.loads(subprocess.check_output([*command, f"--contender={name}"])))
    if not options.runs:
        return
    baseline = statistics.median(run["seconds"] for run in results[BASELINE])
    for name, runs in results.items():
        if any(run["sums"] != results[BASELINE][0]["sums"] for run in runs):
            sys.exit(f"{name} returned other values than {BASELINE}")
        if any(run["from_disk"] < 0.95 * run["kept"] for run in runs):
            sys.exit(f"{name} was not cold: choose a --folder on a disk")
        seconds = [run["seconds"] for run in runs]
        median, from_disk = statistics.median(seconds), statistics.median(run["from_disk"] for run in runs)
        spread = f"({min(seconds):.3f} to {max(seconds):.3f})"
        print(f"{name:24} {median:.3f} s {spread}  {baseline / median:.2f} x  {from_disk / 2**30:.2f} GiB from disk")


if __name__ == "__main__":
    main()
