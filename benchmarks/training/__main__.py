"""Train small models on real data, and print what the spike rule and the alerts did."""

import argparse
import logging
import sys
from collections.abc import Sequence

from benchmarks.training import cost, drift, spikes
from benchmarks.training.tasks import Digits, Text

SECTIONS = ("text", "images", "float16", "exp", "divergence", "operators", "time")


def show(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows)]
    print(f"## {title}", "", *lines, "", sep="\n", flush=True)


def compare_rules(task: Text | Digits, seeds: range, steps: int, inner: str) -> None:
    rows, spared = [], []
    for rule in spikes.RULES:
        print(f"{task.name}: {rule}", file=sys.stderr)
        clean, planted, uneven = (
            [spikes.train(task, rule, seed, steps, kind, inner) for seed in seeds]
            for kind in ("clean", "planted", "uneven")
        )
        rows.append([rule, *spikes.summary(rule, clean, planted)])
        spared.append([rule, *spikes.spared(uneven)])
    show(f"{task.name}: {spikes.sizes(planted)}", ["Rule", *spikes.COLUMNS], rows)
    show(f"{task.name}: healthy but uneven", ["Rule", *spikes.UNEVEN_COLUMNS], spared)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--steps", type=int, default=500, help="of each run, 100 or more")
    parser.add_argument("--inner", default="inductor", help="the backend inside the guard")
    parser.add_argument("--seconds", type=float, default=100, help="for the section `time`")
    options = parser.parse_args(arguments)
    if options.seeds < 1 or options.steps < 100:
        parser.error("this needs at least 1 seed and 100 steps")
    seeds, steps, inner = range(options.seeds), options.steps, options.inner
    for section in options.sections:
        if section in ("text", "images"):
            compare_rules(Text() if section == "text" else Digits(), seeds, steps, inner)
        elif section in ("float16", "exp"):
            rows = drift.drifts(section, seeds, inner)
            show(f"A layer that drifts: {section}", drift.DRIFT_COLUMNS, rows)
        elif section == "divergence":
            rows = drift.divergences(seeds, steps, inner)
            show("Too high a learning rate", drift.DIVERGENCE_COLUMNS, rows)
        elif section == "operators":
            show("Operators", cost.OPERATOR_COLUMNS, cost.operators(inner))
        else:
            show("Time", cost.TIME_COLUMNS, cost.time(options.seconds, inner))


if __name__ == "__main__":
    logging.getLogger("guarded").setLevel(logging.ERROR)  # the tables count the skips and alerts
    main()
