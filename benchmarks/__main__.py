"""Times weightlib beside other loaders, and writes JSON, tables and a chart. Linux only."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import chart, checkpoints, report, targets
from benchmarks.contenders import CONTENDERS
from benchmarks.rows import ROWS
from benchmarks.runner import Runner

_HERE = Path(__file__).parent
_DOCS = _HERE.parent / "docs"
_PACKAGES = ("torch", "safetensors", "transformers", "fastsafetensors", "runai-model-streamer", "instanttensor")


def main() -> int:
    arguments = _parser().parse_args()
    results = _merged(arguments.results) if arguments.results else _measure(arguments)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    if importlib.util.find_spec("matplotlib"):
        chart.draw(results, arguments.out / "results.svg")
    print(f"{targets.table(results)}\n\nWrote {arguments.out}")
    if problems := [problem for row in results["rows"].values() for problem in report.problems(row)]:
        print("\n".join(problems), file=sys.stderr)
        return 1
    if arguments.docs:
        compared = report.side_by_side(list(filter(report.has_peers, results["rows"].values())))
        page = _DOCS / "performance.md"
        text = report.spliced(page.read_text(), "results", f"{report.machine_line(results)}\n\n{compared}")
        page.write_text(report.spliced(text, "goals", targets.table(results)))
        chart.draw(results, _DOCS / "performance.svg")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    add("--repeats", type=int, default=5, help="runs of each contender (default: 5)")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--seed", type=int, default=0, help="for the order of the runs")
    add("--checkpoints", type=Path, default=checkpoints.default_folder(), help="a folder on the disk to test")
    add("--out", type=Path, default=_HERE / "out", help="the folder for results.json and results.svg")
    add("--results", type=Path, nargs="+", metavar="JSON", help="report on earlier runs instead of measuring")
    add("--docs", action="store_true", help="also rewrite the figures and the chart of docs/performance.md")
    return parser


def _measure(arguments: argparse.Namespace) -> dict:
    device = "cuda:0" if arguments.device == "cuda" else arguments.device
    if device != "cpu" and not torch.cuda.is_available():
        raise SystemExit(f"--device {arguments.device}: torch {torch.__version__} sees no CUDA device")
    folder = arguments.checkpoints.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: checkpoints.prepare(ROWS[name].checkpoint, folder) for name in arguments.rows}
    rows = {}
    runner = Runner(device, arguments.seed)
    for name, path in paths.items():
        names = _chosen(ROWS[name].contenders, arguments.contenders)
        if names:
            rows[name] = runner.measure(ROWS[name], path, names, max(arguments.repeats, 1))
            skipped = "".join(f"\nSkipped {peer}: {why}" for peer, why in rows[name]["skipped"].items())
            print(f"{report.table(rows[name], device != 'cpu')}\n{skipped}\n", flush=True)
    if not rows:
        raise SystemExit("none of these rows has any of these contenders")
    return {"machine": _machine(folder, device), "device": device, "repeats": arguments.repeats, "rows": rows}


def _merged(files: list[Path]) -> dict:
    """Runs on one machine, as one. Where several have a row, the last one counts."""
    runs = [json.loads(file.read_text()) for file in files]
    if any(run["machine"] != runs[0]["machine"] for run in runs):
        raise SystemExit("these results come from different machines or versions")
    rows = {name: row for run in runs for name, row in run["rows"].items()}
    repeats = max(run["repeats"] for run in runs)
    return runs[0] | {"repeats": repeats, "rows": {name: rows[name] for name in ROWS if name in rows}}


def _chosen(usual: tuple[str, ...], asked: list[str] | None) -> list[str]:
    """`weightlib-direct` and its kind can join any row that has `weightlib`."""
    if asked is None:
        return list(usual)
    return [name for name in asked if name in usual or (name.startswith("weightlib-") and "weightlib" in usual)]


def _machine(folder: Path, device: str) -> dict:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    installed = [name for name in _PACKAGES if any(importlib.metadata.distributions(name=name))]
    return {
        "cpu": models[0].partition(":")[2].strip() if models else platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "filesystem": subprocess.check_output(["df", "--output=fstype", folder], text=True).split()[-1],
        "kernel": platform.release().partition("-")[0],
        "device": "the CPU" if device == "cpu" else torch.cuda.get_device_name(device),
        "versions": {"Python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in installed},
    }


if __name__ == "__main__":
    sys.exit(main())
