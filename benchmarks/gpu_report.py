"""The results of `benchmarks.gpu`: a line of JSON for each, and tables of those so far."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rows import ROWS

_FLOORS = ("floor", "pinned")
_OURS = ("weightlib", "computed", "sweep")
_SIMULATED = "**A rehearsal on a simulated device.** Its times say nothing about a GPU, so none is shown."


def append(results: Path, **record: object) -> None:
    line = json.dumps(record)
    with results.open("a") as file:
        print(line, file=file)
    print(line, flush=True)


def faults(results: Path) -> list[str]:
    """Our own failures, and outputs that differ. A peer may fail, and time may run out."""
    found, digests = [], defaultdict(set)
    for record in _read(results):
        if "digest" in record:
            digests[record["row"]].add(record["digest"])
        if "problem" in record and ("step" in record or ("status" in record["problem"] and _is_ours(record))):
            found.append(f"{_title(record)}: {record['problem']}")
    return found + [f"{row}: the contenders' outputs differ" for row, seen in digests.items() if len(seen) > 1]


def markdown(results: Path) -> str:
    records = _read(results)
    machine = next((record for record in records if "device" in record), None)
    lines = []
    if machine:
        about = "{model} on {device}, with {cpus} CPUs, Python {python} and torch {torch}.".format(**machine)
        lines += [about, "The tests passed." * ({"step": "tests"} in records), ""]
        times = defaultdict(list)
        for record in (record for record in records if "seconds" in record):
            times[record["row"], record["contender"], _variant(record), record["bytes"]].append(record["seconds"])
        lines += [_SIMULATED * machine["simulated"], "", *_table(times, hidden=machine["simulated"]), ""]
        lines += [*_goals(times, hidden=machine["simulated"]), ""]
    problems = [f"{_title(record)}: {record['problem']}" for record in records if "problem" in record]
    return "\n".join(lines + [f"- {problem}" for problem in dict.fromkeys(problems + faults(results))]) + "\n"


def _table(times: dict, hidden: bool) -> Iterator[str]:
    yield "| Work | Loader | Runs | First, s | Best, s | Best, GB/s |\n|---|---|--:|--:|--:|--:|"
    for (row, contender, variant, nbytes), runs in times.items():
        figures = "| |" if hidden else f"{runs[0]:.3f} | {min(runs):.3f} | {nbytes / min(runs) / 1e9:.1f}"
        yield f"| {ROWS[row].title} | {contender} {variant} | {len(runs)} | {figures} |"


def _goals(times: dict, hidden: bool) -> Iterator[str]:
    yield "| Work | Measure | Result | Goal | |\n|---|---|--:|--:|---|"
    for row in dict.fromkeys(key[0] for key in times):
        best = {(name, variant): min(runs) for (own, name, variant, _), runs in times.items() if own == row}
        for measure, value, goal, at_least in _ratios(best):
            verdict = "met" if (value >= goal if at_least else value <= goal) else "**missed**"
            cells = ["" if hidden else f"{value:.2f}", f"{'≥' if at_least else '≤'} {goal}", "" if hidden else verdict]
            yield f"| {ROWS[row].title} | {measure} | {' | '.join(cells)} |"


def _ratios(best: dict[tuple[str, str], float]) -> Iterator[tuple[str, float, float, bool]]:
    if (ours := best.get(("weightlib", ""))) is None:
        return
    if floors := [seconds for (name, _), seconds in best.items() if name in _FLOORS]:
        yield "part of the lower floor's rate", max(floors) / ours, 0.9, True
    if peers := [seconds for (name, _), seconds in best.items() if name not in _FLOORS + _OURS]:
        yield "speed-up over the best peer", min(peers) / ours, 1, True
    for (name, variant), seconds in best.items():
        if name == "computed":
            yield f"time with {variant} / a plain load's", seconds / ours, 1.3, False


def _read(results: Path) -> list[dict]:
    return [json.loads(line) for line in results.read_text().splitlines()]


def _variant(record: dict) -> str:
    return "{slot_mib} MiB slots, {workers} workers".format(**record) if "workers" in record else record.get("work", "")


def _title(record: dict) -> str:
    return record.get("step") or f"{record['row']}, {record['contender']}"


def _is_ours(record: dict) -> bool:
    return record["contender"] in _OURS + _FLOORS
