"""Calculates, from plans alone, what a cluster asks of shared storage to load DeepSeek-V3.

    python -m benchmarks.cluster_bytes

The checkpoint is sparse, so it takes no space. The ranks of each layout are alike, so only the first is planned.
"""

import argparse
from pathlib import Path

import torch

import weightlib as wl
from benchmarks.checkpoints import default_folder, prepare
from weightlib.runtime.reader import _LOCAL_GAP
from weightlib.runtime.runs import Runs
from weightlib.runtime.tasks import tasks_for

LAYOUTS = {
    "TP 16": (16, {"tp_size": 16}),
    "TP 8 x DP 2, EP 16": (16, {"tp_size": 8, "ep_size": 16}),
    "TP 16 x DP 16": (256, {"tp_size": 16}),
    "TP 8 x DP 32, EP 256": (256, {"tp_size": 8, "ep_size": 256}),
    "DP 256, EP 256": (256, {"ep_size": 256}),
}


def asked_alone(plan: wl.Plan) -> int:
    """On a network filesystem, the reader only skips a column cut's gaps when they are long."""
    outputs = [output for name, output in plan.outputs.items() if name not in plan.ties.aliases]
    fills = [output.fill(torch.empty(output.shape, dtype=output.dtype, device="meta")) for output in outputs]
    views = (view for task in tasks_for(fills) for view in task.views())
    return sum(view.nbytes if Runs.of(view).gap >= _LOCAL_GAP else view.span for view in views)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=default_folder())
    checkpoint = wl.open_checkpoint(prepare("deepseek", parser.parse_args().folder))
    stored = sum(tensor.nbytes for tensor in checkpoint.values())
    print("| Ranks | Layout | Each rank keeps | Independent | Cooperative | Pre-sharded |")
    print("|---|---|---|---|---|---|")
    for layout, (ranks, options) in LAYOUTS.items():
        plan = wl.plan(checkpoint, layout="fused", **options)
        totals = (ranks * asked_alone(plan), stored, ranks * plan.nbytes)
        cells = " | ".join(f"{total / 1e9:,.0f} GB" for total in totals)
        print(f"| {ranks} | {layout} | {plan.nbytes / 1e9:.1f} GB | {cells} |", flush=True)


if __name__ == "__main__":
    main()
