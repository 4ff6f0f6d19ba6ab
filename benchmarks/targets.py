"""The goals, each worked out from a run's results."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.report import MIB, Summary, summaries


class Target(NamedTuple):
    row: str
    measure: str
    value: float
    goal: float
    higher_is_better: bool

    @property
    def met(self) -> bool:
        return self.value >= self.goal if self.higher_is_better else self.value <= self.goal


def table(results: dict) -> str:
    lines = ["| Work | Measure | Result | Goal | |", "|---|---|--:|--:|---|"]
    for target in targets(results):
        goal = f"{'≥' if target.higher_is_better else '≤'} {target.goal:g}"
        verdict = "met" if target.met else "**missed**"
        lines.append(f"| {target.row} | {target.measure} | {target.value:.3g} | {goal} | {verdict} |")
    return "\n".join(lines)


def targets(results: dict) -> Iterator[Target]:
    on_gpu, extra = results["device"] != "cpu", []
    rows = {name: summaries(row, on_gpu) for name, row in results["rows"].items()}
    for name, found in rows.items():
        ours = next((summary for summary in found.values() if summary.label == "weightlib"), None)
        if ours is None:
            continue
        row = results["rows"][name]
        goals = _gpu_goals(ours, found) if on_gpu else _goals(name, row, ours, found)
        yield from (Target(row["title"], *goal) for goal in goals)
        if ours.extra_bytes is not None:
            extra.append(ours.extra_bytes / MIB)
    if all("plan" in rows.get(name, ()) for name in ("plan", "plan-half")):
        growth = rows["plan"]["plan"].seconds / rows["plan-half"]["plan"].seconds
        yield Target("Planning", "time for twice the tensors", growth, 2.2, False)
    if extra:
        yield Target("Every load above", "most memory beyond the outputs, MiB", max(extra), 128, False)


def _goals(name: str, row: dict, ours: Summary, found: dict[str, Summary]) -> Iterator[tuple]:
    speedups = {"whole-warm": {"map": 1.7}, "tp8-warm": {"map": 1.7, "read-all": 7}}.get(name, {})
    if "map-resident" in found:
        speedups = {"map-resident": 0.9}
    for peer, goal in speedups.items():
        if peer in found:
            yield f"speed-up over {found[peer].label}", found[peer].seconds / ours.seconds, goal, True
    if row["cold"] or name in ("moe-tp4-warm", "traced-warm"):
        yield from _against_best_peer(ours, found, 1.5 if name == "ep8-cold" else 1)
    if name.startswith("whole") and "floor" in found:
        yield "time / the floor's", ours.seconds / found["floor"].seconds, 1.15, False
    if name == "tp8-cold":
        yield "part of the checkpoint from disk", ours.disk_bytes / row["checkpoint_bytes"], 0.4, False
    if name == "ep8-cold":
        kept = row["contenders"]["weightlib"]["runs"][0]["kept_bytes"]
        yield "bytes from disk / bytes kept", ours.disk_bytes / kept, 1.05, False
        if "floor" in found:
            yield "time / the floor's", ours.seconds / found["floor"].seconds, 1.25, False
    if "link" in found:
        yield "part of the bandwidth", found["link"].seconds / ours.seconds, 0.8, True
    if "loader" in found:
        yield "µs added to a tensor", 1e6 * (ours.seconds - found["loader"].seconds) / row["tensors"], 60, False
    if name == "plan" and "json" in found:
        yield "time / parsing the headers", ours.seconds / found["json"].seconds, 1.5, False


def _gpu_goals(ours: Summary, found: dict[str, Summary]) -> Iterator[tuple]:
    if floors := [found[name].seconds for name in ("floor", "pinned") if name in found]:
        yield "part of the lower floor's rate", max(floors) / ours.seconds, 0.9, True
    yield from _against_best_peer(ours, found, 1)


def _against_best_peer(ours: Summary, found: dict[str, Summary], goal: float) -> Iterator[tuple]:
    peers = [summary for summary in found.values() if not summary.label.startswith(("weightlib", "floor"))]
    if best := min(peers, key=lambda summary: summary.seconds, default=None):
        yield f"speed-up over the best peer ({best.label})", best.seconds / ours.seconds, goal, True
