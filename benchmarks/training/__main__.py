"""Train small models on real data, and print what the spike rule, alerts and rewind did."""

import argparse
import logging
import sys
from collections.abc import Sequence

import guarded
from benchmarks.training import cost, drift, rewinds, spikes
from benchmarks.training.tasks import Digits, Text

SECTIONS = (
    *("text", "images", "float16", "exp", "divergence", "operators", "time"),
    *("incidents", "healthy", "rewind-cost"),
)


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
    parser.add_argument("--first-seed", type=int, default=0, help="tune on others than you report")
    parser.add_argument(
        "--steps", type=int, default=500, help="100 or more, for `text`, `images` and `divergence`"
    )
    parser.add_argument("--every", type=int, help="steps between snapshots, if not the default")
    parser.add_argument("--inner", default="inductor", help="the backend inside the guard")
    parser.add_argument("--seconds", type=float, default=100, help="for `time` and `rewind-cost`")
    options = parser.parse_args(arguments)
    if options.seeds < 1 or options.steps < 100:
        parser.error("this needs at least 1 seed and 100 steps")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    steps, inner = options.steps, options.inner
    rewind = {"rewind": True if options.every is None else guarded.Rewind(every=options.every)}
    for section in options.sections:
        if section in ("text", "images"):
            compare_rules(Text() if section == "text" else Digits(), seeds, steps, inner)
        elif section in ("float16", "exp"):
            rows = drift.drifts(section, seeds, inner)
            show(f"A layer that drifts: {section}", drift.DRIFT_COLUMNS, rows)
        elif section == "divergence":
            rows = drift.divergences(seeds, steps, inner)
            show("Too high a learning rate", drift.DIVERGENCE_COLUMNS, rows)
        elif section == "incidents":
            rows = rewinds.incidents(seeds, rewind, inner)
            show("Held-out loss over the healthy run's", rewinds.INCIDENT_COLUMNS, rows)
        elif section == "healthy":
            show("Healthy runs", rewinds.HEALTHY_COLUMNS, rewinds.healthy(seeds, rewind, inner))
        elif section == "rewind-cost":
            rows = cost.rewind(options.seconds, rewind, inner)
            show("The cost of rewind", cost.REWIND_COLUMNS, rows)
        elif section == "operators":
            show("Operators", cost.OPERATOR_COLUMNS, cost.operators(inner))
        else:
            show("Time", cost.TIME_COLUMNS, cost.time(options.seconds, inner))


if __name__ == "__main__":
    logging.getLogger("guarded").setLevel(logging.ERROR)  # the tables count the skips and alerts
    main()
