"""Calculates one server rank's part in a sync of DeepSeek-V3 from 256 trainer ranks to 128 server ranks.

    python -m benchmarks.sync_schedule

The trainers hold bfloat16 row shards under transformers' names in memory, as FSDP2 leaves them. No data moves: the
senders' lists of tensors are made up here, and the rank plans onto the meta device. The time is this process's CPU time
from those lists to its orders. Most of it is spent once, since the schedule is kept.
"""

import argparse
import json
import time
from math import prod
from pathlib import Path
from types import SimpleNamespace

import torch

import weightlib as wl
from benchmarks.checkpoints import default_folder, prepare
from weightlib.collector import collector_paused
from weightlib.lazy.feed import PeerMemory
from weightlib.loading.parameters import chunk_of
from weightlib.sync.catalog import Assembly, Catalog
from weightlib.sync.fetching import Fetching
from weightlib.sync.schedule import KeptSchedule, only_copies

TRAINERS, SERVERS = 256, 128
LAYOUTS = {
    "TP 16 x DP 8": {"tp_size": 16},
    "TP 8 x DP 16, EP 128": {"tp_size": 8, "ep_size": 128},
    "DP 128, EP 128": {"ep_size": 128},
}


def shapes_in_memory(checkpoint):
    """The model without its scales, and with each layer's experts stacked."""
    config, shapes = checkpoint.config.raw, {}
    experts, width, hidden = (config[key] for key in ("n_routed_experts", "moe_intermediate_size", "hidden_size"))
    for name, tensor in checkpoint.items():
        layer, is_expert, _ = name.partition(".experts.")
        if is_expert:
            shapes[f"{layer}.experts.gate_up_proj"] = (experts, 2 * width, hidden)
            shapes[f"{layer}.experts.down_proj"] = (experts, hidden, width)
        elif not name.endswith("_scale_inv"):
            shapes[name] = tensor.shape
    return shapes


def catalog_of(rank, shapes, config):
    tensors = {}
    for number, (name, shape) in enumerate(shapes.items()):
        rows = chunk_of(range(shape[0]), rank, TRAINERS)
        block = [number, [rows.start] + [0] * len(shape[1:]), [len(rows), *shape[1:]], None]
        tensors[name] = ["bfloat16", shape, shape, [block] if rows else []]
    fields = {"tensors": tensors, "config": config, "adapters": [], "quantized_to": None, "dtype": None, "delta": False}
    return json.dumps(fields).encode()


def schedule(catalogs, options):
    """The steps of a `Receiver`'s first transfer, without the messages."""
    link = SimpleNamespace(senders=range(TRAINERS), size=TRAINERS + SERVERS)
    fetching = Fetching(link, ())
    with collector_paused():
        parsed = {PeerMemory(fetching, rank): Catalog.model_validate_json(text) for rank, text in enumerate(catalogs)}
        checkpoint = Assembly(parsed, 0, str).checkpoint()
    plan = wl.plan(checkpoint, layout="fused", device="meta", **options)
    with collector_paused():
        fills = [o.fill(torch.empty(o.shape, dtype=o.dtype, device="meta")) for o in plan.outputs.values()]
        assert all(only_copies(value, parsed) for value, _ in fills)
        rounds = KeptSchedule(fills).rounds(fills)
        json.dumps(fetching._orders(rounds))
    return plan, rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=default_folder())
    checkpoint = wl.open_checkpoint(prepare("deepseek", parser.parse_args().folder))
    shapes = shapes_in_memory(checkpoint)
    config = {key: value for key, value in checkpoint.config.raw.items() if key != "quantization_config"}
    catalogs = [catalog_of(rank, shapes, config) for rank in range(TRAINERS)]
    whole = 2 * sum(map(prod, shapes.values()))
    print(f"Calculated. A broadcast would bring each rank {whole / 1e9:,.0f} GB.\n")
    print("| Servers | A rank keeps | It receives | Slices | Senders | Its schedule |\n|---|---|---|---|---|---|")
    for layout, options in LAYOUTS.items():
        started = time.process_time()
        plan, rounds = schedule(catalogs, options)
        seconds = time.process_time() - started
        slices = [delivery for round_ in rounds for found in round_.deliveries.values() for delivery in found]
        received, senders = sum(d.piece.nbytes for d in slices), len({d.peer.rank for d in slices})
        cells = f"{plan.nbytes / 1e9:.1f} GB | {received / 1e9:.1f} GB | {len(slices):,} | {senders} | {seconds:.1f} s"
        print(f"| {layout} | {cells} |", flush=True)
        del plan, rounds, slices


if __name__ == "__main__":
    main()
