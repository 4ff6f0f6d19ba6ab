"""One bar chart for each row that has peers."""

from pathlib import Path

from benchmarks.report import summaries

_COLOURS = {"weightlib": "#1f6feb", "floor": "#d0d7de"}
_PEER_COLOUR = "#8c959f"


def draw(results: dict, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [(row["title"], list(summaries(row).values())) for row in results["rows"].values()]
    rows = [row for row in rows if len(row[1]) > 2] or rows
    heights = [len(found) + 2 for _, found in rows]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "weightlib", "font.size": 9}):
        figure = Figure(figsize=(8, 0.22 * sum(heights) + 0.5), layout="constrained")
        panels = figure.subplots(len(rows), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, found) in zip(panels, rows, strict=True):
            found.sort(key=lambda summary: -summary.seconds)
            axes.barh(
                [s.label + (" (file-backed)" if s.file_backed else "") for s in found],
                [s.seconds for s in found],
                xerr=[[s.seconds - s.fastest for s in found], [s.slowest - s.seconds for s in found]],
                color=[_COLOURS.get(s.label.partition(":")[0], _PEER_COLOUR) for s in found],
                error_kw={"linewidth": 0.8},
            )
            for position, summary in enumerate(found):
                axes.text(summary.slowest, position, f" {summary.seconds:.3f}", va="center")
            axes.set_title(title, loc="left", fontweight="bold")
            axes.margins(x=0.1)
            axes.spines[["top", "right"]].set_visible(False)
        panels[-1].set_xlabel("seconds: median and range")
        figure.savefig(path, metadata={"Date": None})
