"""The tests and then the benchmark on a GPU, within a time limit: python -m benchmarks.gpu

The most telling measurements come first, each in a process of its own, and each is written as soon as it is known.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import checkpoints, gpu_report

ROOT = Path(__file__).parent.parent
PEERS = ("instanttensor", "fastsafetensors", "runai", "map")
#: With less time left, a process would only start.
_LEAST_SECONDS = 12
#: The largest part of the whole time that one process may take.
_MOST = {"tests": 0.39, "checkpoint": 0.27, "sweep": 0.17, "other": 0.1}


def schedule() -> Iterator[tuple[str, str]]:
    """The row and the contender of each process."""
    yield from (("whole-warm", name) for name in ("weightlib", "floor", "pinned", "computed", "sweep", *PEERS))
    yield from (("tp8-warm", name) for name in ("weightlib", "floor", "pinned"))
    yield from (("whole-cold", name) for name in ("weightlib", "floor", *PEERS))
    yield from (("tp8-warm", name) for name in PEERS)


def main() -> int:
    arguments = _parser().parse_args()
    deadline = time.monotonic() + arguments.seconds
    arguments.out.mkdir(parents=True, exist_ok=True)
    arguments.checkpoints.mkdir(parents=True, exist_ok=True)
    results, report = arguments.out / "gpu.jsonl", arguments.out / "gpu.md"
    results.write_text("")

    def run(command: list, kind: str = "other", **about: str) -> bool:
        seconds = min(deadline - time.monotonic(), arguments.seconds * _MOST.get(kind, _MOST["other"]))
        problem = "no time was left" if seconds < _LEAST_SECONDS else _run([sys.executable, *command], seconds)
        if problem:
            gpu_report.append(results, **about, problem=problem)
        report.write_text(gpu_report.markdown(results))
        return not problem

    worker = ["-m", "benchmarks.gpu_worker", results, arguments.checkpoints.resolve(), arguments.model]
    if not run([*worker, "machine"], step="machine"):
        return 1
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
    tests = ["-m", "pytest", "-q", "-m", "gpu", "-rs", f"--junitxml={arguments.out / 'gpu-tests.xml'}", *files]
    if passed := run(tests, "tests", step="tests"):
        gpu_report.append(results, step="tests")
    if run([*worker, "checkpoint"], "checkpoint", step="checkpoint"):
        for row, name in schedule():
            run([*worker, name, row], name, row=row, contender=name)
    print(f"\n{gpu_report.markdown(results)}\nWrote {results} and {report}")
    return int(not passed or bool(gpu_report.faults(results)))


def _run(command: list, seconds: float) -> str | None:
    """What went wrong, if anything."""
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}, process_group=0) as process:
        try:
            return f"it ended with status {process.returncode}" if process.wait(seconds) else None
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=440, help="the limit for everything (default: 440)")
    add("--model", choices=checkpoints.FILLED, default="llama-8b", help="the default takes 16 GB")
    add("--checkpoints", type=Path, default=checkpoints.default_folder(), help="a folder on the disk to test")
    add("--out", type=lambda path: Path(path).resolve(), default=ROOT / "benchmarks/out", help="the results' folder")
    return parser


if __name__ == "__main__":
    sys.exit(main())
