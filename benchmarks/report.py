"""Turns results into Markdown tables, and checks that they can be trusted."""

import statistics
from typing import NamedTuple

MIB = 1 << 20


class Summary(NamedTuple):
    label: str
    seconds: float
    fastest: float
    slowest: float
    disk_bytes: float
    #: Peak anonymous memory beyond the outputs, in the worst run. `None` for a floor.
    extra_bytes: int | None
    file_backed: bool
    runs: int


def summaries(row: dict, on_gpu: bool = False) -> dict[str, Summary]:
    """The contenders that ran without an error, in the row's order."""
    found = {}
    for name, contender in row["contenders"].items():
        runs = contender["runs"]
        if any("error" in run for run in runs):
            continue
        seconds = [run["seconds"] for run in runs]
        file_backed = any(run.get("file_backed") for run in runs)
        extra = [
            run["peak_bytes"] - (0 if on_gpu or file_backed else run["kept_bytes"])
            for run in runs
            if "kept_bytes" in run
        ]
        found[name] = Summary(
            contender["label"],
            statistics.median(seconds),
            min(seconds),
            max(seconds),
            statistics.median(run["disk_bytes"] for run in runs),
            max(*extra, 0) if extra else None,
            file_backed,
            len(runs),
        )
    return found


def problems(row: dict) -> list[str]:
    """Errors, outputs that differ, and runs that were not as cold or as warm as they should be."""
    found, digests = [], {}
    for name, contender in row["contenders"].items():
        for run in contender["runs"]:
            if "error" in run:
                found.append(f"{name} failed: {run['error']}")
            elif "digest" in run:
                digests.setdefault(run["digest"], set()).add(name)
                if row["cold"] and not row["sparse"] and run["disk_bytes"] < 0.98 * run["kept_bytes"]:
                    found.append(f"{name} found data in the cache; put --checkpoints on a disk")
                if not row["cold"] and run["disk_bytes"] > row["checkpoint_bytes"] // 100:
                    found.append(f"{name} had to read from the disk; free some memory for the page cache")
    if len(digests) > 1:
        found.append(f"the outputs differ between these groups: {[sorted(g) for g in digests.values()]}")
    return [f"{row['title']}: {problem}" for problem in dict.fromkeys(found)]


def table(row: dict, on_gpu: bool = False) -> str:
    found = summaries(row, on_gpu)
    ours = next((summary.seconds for summary in found.values() if summary.label == "weightlib"), None)
    lines = [
        f"### {row['title']}",
        "",
        "| Loader | Seconds | Range | Runs | Time / weightlib's | From disk, MiB | Extra memory, MiB |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for summary in sorted(found.values(), key=lambda summary: summary.seconds):
        label = summary.label + (" (file-backed)" if summary.file_backed else "")
        cells = (
            f"**{label}**" if label == "weightlib" else label,
            f"{summary.seconds:.3f}",
            f"{summary.fastest:.3f} to {summary.slowest:.3f}",
            str(summary.runs),
            f"{summary.seconds / ours:.2f}" if ours else "",
            f"{summary.disk_bytes / MIB:,.0f}",
            "" if summary.extra_bytes is None else f"{summary.extra_bytes / MIB:,.0f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def has_peers(row: dict) -> bool:
    return any(not found["label"].startswith(("weightlib", "floor")) for found in row["contenders"].values())


def side_by_side(rows: list[dict]) -> str:
    """Median seconds, with a line for each row and a column for each loader. The best of each line is in bold."""
    found = {row["title"]: {s.label.partition(": ")[0]: s for s in summaries(row).values()} for row in rows}
    labels = sorted(dict.fromkeys(label for line in found.values() for label in line), key="floor".__eq__)
    lines = [f"| Work | {' | '.join(labels)} | weightlib's range |", f"|---{'|--:' * (len(labels) + 1)}|"]
    for title, line in found.items():
        best = min(summary.seconds for label, summary in line.items() if label != "floor")
        cells = [f"{line[label].seconds:.3f}" if label in line else "" for label in labels]
        cells = [f"**{cell}**" if cell == f"{best:.3f}" else cell for cell in cells]
        ours = line.get("weightlib")
        spread = f"{ours.fastest:.3f} to {ours.slowest:.3f}" if ours else ""
        lines.append(f"| {title} | {' | '.join(cells)} | {spread} |")
    return "\n".join(lines)


def machine_line(results: dict) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"Measured on {machine['cpus']} CPUs ({machine['cpu']}), {machine['memory_gib']} GiB of memory, "
        f"{machine['filesystem']}, Linux {machine['kernel']}, loading to {machine['device']}. "
        f"Versions: {versions}."
    )


def spliced(page: str, name: str, text: str) -> str:
    """`page` with `text` between the two markers of this name."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    return f"{page[: page.index(start)]}{start}\n{text}\n{page[page.index(end) :]}"
