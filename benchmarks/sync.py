"""A Llama from two trainer ranks to two tensor-parallel servers: four real processes, on gloo over loopback.

    python -m benchmarks.sync [--repeats 3] [--megabytes-per-second 100] [--json FILE]

The trainers hold row shards as DTensors, and the servers the fused layout. The limited link is simulated: one link
carries all tensor data, and each message waits its turn on it. Every way's result is checked. It needs Linux.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import weightlib as wl
from benchmarks.checkpoints import default_folder, prepare
from benchmarks.cooperative import Link as SharedLink
from weightlib.loading.borrowed import checksum
from weightlib.sync.link import Link

CHANGED = 0.02


class Trainer:
    def __init__(self, model, rank, mesh, to_servers):
        self._rank, self._mesh, self._to_servers = rank, mesh, to_servers
        whole = wl.load(model, progress=False)
        self.shards = {name: tensor.chunk(2)[rank].clone() for name, tensor in whole.items()}
        self._state = {name: DTensor.from_local(shard, mesh, [Shard(0)]) for name, shard in self.shards.items()}
        self._buffer = torch.zeros(max(tensor.numel() for tensor in whole.values()), dtype=torch.bfloat16)
        self._generator = torch.Generator().manual_seed(rank)

    def join(self, delta):
        self._sender = wl.Sender(self._state, dist.group.WORLD, delta=delta)

    def step(self):
        """Change one element, at random, in each fifty."""
        stride = round(1 / CHANGED)
        for shard in self.shards.values():
            places = torch.arange(0, shard.numel() - stride + 1, stride)
            places += torch.randint(stride, places.shape, generator=self._generator)
            shard.view(torch.int16).view(-1).numpy()[places.numpy()] ^= 1

    def gathered(self):
        for name, shard in self.shards.items():
            full = self._buffer[: 2 * shard.numel()].view(self._state[name].shape)
            dist.all_gather_into_tensor(full, shard, group=self._mesh.get_group())
            if self._rank == 0:
                dist.broadcast(full, 0, group=self._to_servers)

    def sync(self):
        self._sender.send()

    stage = sync

    def commit(self):
        pass

    copy = commit


class Server:
    def __init__(self, model, rank, from_trainer):
        self.weights = wl.load(model, tp_size=2, tp_rank=rank, layout="fused", progress=False)
        self._from_trainer = from_trainer
        self._shapes = {name: tensor.shape for name, tensor in wl.load(model, device="meta").items()}
        self._buffer = torch.zeros(max(shape.numel() for shape in self._shapes.values()), dtype=torch.bfloat16)

    def join(self, _):
        self._receiver = wl.Receiver(dist.group.WORLD)

    def step(self):
        pass

    def gathered(self):
        def stream():
            for name, shape in self._shapes.items():
                full = self._buffer[: shape.numel()].view(shape)
                dist.broadcast(full, 0, group=self._from_trainer)
                yield name, full

        self.weights.reload(stream())

    def sync(self):
        self.weights.reload(self._receiver)

    def stage(self):
        self._update = self.weights.stage(self._receiver)
        self._plain = {name: tensor.clone() for name, tensor in self.weights.items()}

    def commit(self):
        self._update.commit()

    def copy(self):
        """Of the same values, and past the version counters, so that the staged update stays valid."""
        for name, tensor in self.weights.items():
            tensor.data.copy_(self._plain[name])


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def run_rank(rank, args, rendezvous, link, results):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "4"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", world_size=4, rank=rank)
    mesh, fan_out = DeviceMesh("cpu", [0, 1]), dist.new_group([0, 2, 3])
    side = Trainer(args.model, rank, mesh, fan_out) if rank < 2 else Server(args.model, rank - 2, fan_out)
    found = defaultdict(list)

    def timed(label, action):
        dist.barrier()
        started = time.perf_counter()
        action()
        dist.barrier()
        found[label].append(time.perf_counter() - started)
        if rank >= 2 and action == side.sync:
            found[f"{label} bytes"].append(side.weights.stats.bytes_received / side.weights.stats.bytes_kept)

    def digest():
        return [checksum(tensor) for tensor in side.weights.values()] if rank >= 2 else None

    def check_against_gathering():
        synced = digest()
        timed("gathered", side.gathered)
        assert digest() == synced

    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    side.join(False)
    timed("first slices", side.sync)
    timed("slices", side.sync)
    found["memory"].append(memory("VmHWM") - before)
    for _ in range(args.repeats):
        side.step()
        timed("slices", side.sync)
        check_against_gathering()
        timed("stage", side.stage)
        timed("copy", side.copy)
        timed("commit", side.commit)

    post_send = Link.post_send

    def limited(self, tensor, receiver):
        link.carry(tensor.nbytes)
        post_send(self, tensor, receiver)

    Link.post_send = limited
    timed("limited slices", side.sync)
    Link.post_send = post_send
    side.join(True)
    side.sync()
    for label, sending in [("delta", post_send), ("limited delta", limited)] * args.repeats:
        side.step()
        Link.post_send = sending
        timed(label, side.sync)
    check_against_gathering()
    results.put((rank, dict(found)))
    dist.destroy_process_group()


def report(ranks, megabytes_per_second):
    seconds = {label: statistics.median(runs) for label, runs in ranks[2].items() if "bytes" not in label}
    link = f"on a link of {megabytes_per_second:g} MB/s"

    def most(label):
        return max(value for found in ranks.values() for value in found.get(label, ()))

    def ratio(slow, fast):
        return seconds[slow] / seconds[fast], f"{seconds[slow]:.3f} s over {seconds[fast]:.3f} s"

    rows = [
        ("Speed-up over gather, broadcast and `reload`", *ratio("gathered", "slices"), "at least", 5),
        ("Bytes received over bytes kept", most("slices bytes"), "", "at most", 1.02),
        (f"The same with {CHANGED:.0%} of the elements changed", most("delta bytes"), "", "at most", 0.05),
        (f"Speed-up of that delta over full slices, {link}", *ratio("limited slices", "limited delta"), "at least", 5),
        ("The pause at `commit`, over a plain copy of the share", *ratio("commit", "copy"), "at most", 1.3),
        ("MiB beyond the tensors on any rank, unstaged and without deltas", most("memory") / 2**20, "", "at most", 256),
    ]
    lines = ["| Measure | Result | From | Target | Met |", "|---|---|---|---|---|"]
    for measure, value, parts, bound, target in rows:
        is_met = value >= target if bound == "at least" else value <= target
        lines.append(f"| {measure} | {value:.3g} | {parts} | {bound} {target} | {'yes' if is_met else 'no'} |")
    first, delta = seconds["first slices"], seconds["delta"]
    return "\n".join([*lines, f"\nThe first sync takes {first:.2f} s, and a delta on plain loopback {delta:.2f} s."])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a bfloat16 Llama; by default the benchmarks' of 2.1 GiB")
    parser.add_argument("--megabytes-per-second", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every rank's figures here")
    args = parser.parse_args()
    args.model = args.model or prepare("llama", default_folder())

    context = multiprocessing.get_context("fork")
    link, results = SharedLink(context, args.megabytes_per_second * 1e6), context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run_rank, (args, f"{folder}/store", link, results), 4, start_method="fork"
        )
    ranks = dict(results.get() for _ in range(4))
    print(report(ranks, args.megabytes_per_second))
    if args.json:
        args.json.write_text(json.dumps(ranks, indent=2))


if __name__ == "__main__":
    main()
