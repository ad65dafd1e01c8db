"""The chart for the README. Needs matplotlib."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.results import Results, describe, select
from benchmarks.summary import HOST_BOUND
from benchmarks.variants import LEVELS, VARIANTS

_ORDER = ("again", "ends", "standard", "ops", "loss_check", "nan_asserts", "hooks", "anomaly")


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels: dict[str | None, dict[str, list[float]]] = {}
    rows = [row for row in select(results, "steps") if "ratio" in row]
    rows = [row for row in rows if row["workload"] != HOST_BOUND] or rows
    for name in _ORDER:
        for row in rows:
            if row["variant"] == name:
                panels.setdefault(row["mode"], {}).setdefault(name, []).append(row["ratio"][0])
    if not panels:
        raise ValueError("the chart shows the section `steps`, and these results have none")
    panels = dict(sorted(panels.items(), key=lambda panel: panel[0] or ""))
    heights = [len(ratios) + 1.5 for ratios in panels.values()]
    figure = Figure(figsize=(8, 0.7 + 0.34 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (mode, ratios) in zip(grid[:, 0], panels.items(), strict=True):
        _panel(axes, ratios)
        base = f'mode="{mode}"' if mode else "torch.compile"
        axes.set_title(f"Time added to plain {base}", loc="left", fontsize=11, fontweight="bold")
    workloads = ", ".join(dict.fromkeys(row["workload"] for row in rows))
    caption = f"Bars: geometric mean. Dots: {workloads}.\n{describe(results)}"
    figure.supxlabel(caption, fontsize=8, color="#555555")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def _panel(axes: Any, ratios: dict[str, list[float]]) -> None:
    for place, (name, values) in enumerate(ratios.items()):
        mean = 100 * (statistics.geometric_mean(values) - 1)
        axes.barh(place, mean, 0.66, color="#2f7ed8" if name in LEVELS else "#c3c7cd")
        added = [100 * (value - 1) for value in values]
        axes.plot(added, [place] * len(added), "o", color="#30343a", markersize=3, alpha=0.7)
        weight = "bold" if name == "standard" else "normal"
        transform = axes.get_yaxis_transform()
        axes.text(
            1.11,
            place,
            f"{mean:+.1f}%",
            transform=transform,
            ha="right",
            va="center",
            weight=weight,
        )
    axes.set_yticks(range(len(ratios)), [VARIANTS[name].label for name in ratios])
    axes.invert_yaxis()
    axes.axvline(0, color="#30343a", linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:+g}%")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
