"""Cooperative against independent loading, on storage whose bandwidth all ranks share.

    python benchmarks/cooperative.py [--ranks 4] [--megabytes-per-second 100] [--json FILE]

The ranks are real processes in a gloo group on loopback. They read a random Llama from the page cache, through a
source that makes each request wait its turn on one simulated link, as on a file server. It has no client-side
cache, which is the case for ranks on different hosts.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import weightlib as wl
from weightlib.checkpoint import Folder, Handle, Storage
from weightlib.checkpoint.places.local import LocalFolder
from weightlib.tools import synth

SCHEME = "throttled://"
LLAMA = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 4096,
    "tie_word_embeddings": False,
}


class Link:
    """Carries one request at a time, for all processes."""

    def __init__(self, context, bytes_per_second):
        self._bytes_per_second = bytes_per_second
        self._free_at = context.Value("d", 0.0)
        self.carried = context.Value("q", 0, lock=False)

    def carry(self, nbytes):
        with self._free_at.get_lock():
            arrival = max(self._free_at.value, time.monotonic()) + nbytes / self._bytes_per_second
            self._free_at.value = arrival
            self.carried.value += nbytes
        time.sleep(max(arrival - time.monotonic(), 0))


class ThrottledHandle(Handle):
    def __init__(self, handle):
        self._handle = handle

    def read_into(self, offset, buffer):
        ThrottledFolder.link.carry(buffer.nbytes)
        self._handle.read_into(offset, buffer)

    def close(self):
        self._handle.close()


class ThrottledFile(Storage):
    def __init__(self, file):
        self._file, self.name, self.size = file, file.name, file.size

    def open(self):
        return ThrottledHandle(self._file.open())


class ThrottledFolder(Folder):
    link: Link

    def __init__(self, path):
        self.name, self._local = SCHEME + path, LocalFolder(path)

    @classmethod
    def claims(cls, source):
        return source.startswith(SCHEME)

    @classmethod
    def locate(cls, source, revision):
        return cls(source.removeprefix(SCHEME)), None

    def filenames(self):
        return self._local.filenames()

    def file(self, filename):
        return ThrottledFile(self._local.file(filename))


def timed_load(source, config, group):
    """The weights, the seconds until the last rank had its own, and the bytes that the link carried."""
    carried = ThrottledFolder.link.carried.value
    dist.barrier()
    started = time.perf_counter()
    weights = wl.load(source, config, group=group)
    dist.barrier()
    return weights, time.perf_counter() - started, ThrottledFolder.link.carried.value - carried


def run_rank(rank, args, folder, link, results):
    ThrottledFolder.link = link
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=args.ranks, rank=rank)
    source, rows = f"{SCHEME}{folder}/model", []
    wl.plan(source)  # Imports the families, which is no part of either method.
    for tp_size in (size for size in range(args.ranks, 0, -1) if args.ranks % size == 0):
        dp_rank, tp_rank = divmod(rank, tp_size)
        dp_size = args.ranks // tp_size
        config = wl.LoadConfig(
            tp_size=tp_size, tp_rank=tp_rank, dp_size=dp_size, dp_rank=dp_rank, layout="fused", progress=False
        )
        pairs = []
        for _ in range(args.repeats):
            alone, alone_seconds, alone_bytes = timed_load(source, config, None)
            together, together_seconds, together_bytes = timed_load(source, config, dist.group.WORLD)
            assert all(torch.equal(together[name], alone[name]) for name in alone)
            pairs.append((alone_seconds, together_seconds))
            del alone, together
        rows.append(
            {
                "ranks": f"TP {tp_size} x DP {dp_size}",
                "independent_seconds": statistics.median(pair[0] for pair in pairs),
                "cooperative_seconds": statistics.median(pair[1] for pair in pairs),
                "speedup": statistics.median(pair[0] / pair[1] for pair in pairs),
                "independent_bytes": alone_bytes,
                "cooperative_bytes": together_bytes,
            }
        )
    if rank == 0:
        results.put(rows)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4, choices=(2, 4, 8, 16))
    parser.add_argument("--layers", type=int, default=8, help="each takes 27 MB")
    parser.add_argument("--megabytes-per-second", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    link, results = Link(context, args.megabytes_per_second * 1e6), context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        config = LLAMA | {"num_hidden_layers": args.layers}
        nbytes = synth(f"{folder}/model", config, dtype="bfloat16", shards=2, progress=False).nbytes
        torch.multiprocessing.spawn(run_rank, (args, folder, link, results), args.ranks)
    rows = results.get()

    print(f"A {nbytes / 1e6:.0f} MB Llama at {args.megabytes_per_second:g} MB/s, median of {args.repeats}\n")
    print("| Ranks | Independent | Cooperative | Speed-up | Read, independent | Read, cooperative |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        print(
            f"| {row['ranks']} | {row['independent_seconds']:.2f} s | {row['cooperative_seconds']:.2f} s "
            f"| {row['speedup']:.2f} x | {row['independent_bytes'] / nbytes:.3f} x "
            f"| {row['cooperative_bytes'] / nbytes:.3f} x |"
        )
    if args.json:
        settings = {"checkpoint_bytes": nbytes, "megabytes_per_second": args.megabytes_per_second}
        args.json.write_text(json.dumps(settings | {"rows": rows}, indent=2))


if __name__ == "__main__":
    main()
