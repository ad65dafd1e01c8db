"""Measure what the guard costs, beside the alternatives."""

import argparse
import importlib.util
import signal
import sys
from pathlib import Path

import torch

from benchmarks import chart, plan, results, schedule, tables, workloads
from benchmarks.job import Job
from benchmarks.variants import VARIANTS
from guarded.cli.bench import builder_of

_BUDGETS = {"cpu": 2400, "cuda": 450}
_MODES = {"default": None, "reduce-overhead": "reduce-overhead"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument

    def add_selection(flag: str, choices: object, default: str) -> None:
        help = f"any of {', '.join(choices)} (default: {default})"
        add(flag, nargs="+", choices=list(choices), metavar="NAME", help=help)

    add("--device", choices=list(_BUDGETS), default="cpu")
    add_selection("--sections", plan.SECTIONS, "all, or steps with --model or --workloads")
    add_selection("--workloads", workloads.WORKLOADS, "all in steps, and gpt in other sections")
    add_selection("--variants", VARIANTS, "all; this is for steps, and plain always runs")
    add_selection("--modes", _MODES, "both with cuda")
    add(
        "--model",
        metavar="FILE.py:FUNCTION",
        help="your own workload: a function that returns (model, inputs) or "
        "(model, inputs, loss_function)",
    )
    add("--budget", type=float, metavar="SECONDS", help=f"for the whole run (default: {_BUDGETS})")
    add("--seconds", type=float, help="of timing for each workload, if the budget allows")
    add("--jobs", type=int, help="how many workers compile at once (default: by the cores)")
    add("--size", choices=workloads.SIZES, help="of the models (default: as the device)")
    add("--inner", choices=("inductor", "aot_eager"), default="inductor")
    add("--json", type=Path, default=Path("build/benchmark.json"), help="default: %(default)s")
    add("--chart", type=Path, help="a .png or .svg file (default: beside the JSON)")
    add("--show", type=Path, metavar="JSON", help="print and draw saved results, and run nothing")
    return parser


def _jobs(arguments: argparse.Namespace) -> list[Job]:
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: torch sees no GPU")
    graphs = device == "cuda" and arguments.inner == "inductor"
    modes = [_MODES[name] for name in arguments.modes or (_MODES if graphs else ["default"])]
    if any(modes) and not graphs:
        raise ValueError("reduce-overhead needs --device cuda and Inductor")
    for name in ("budget", "jobs"):
        if getattr(arguments, name) is not None and not getattr(arguments, name) > 0:
            raise ValueError(f"--{name} must be positive")
    chosen = arguments.workloads
    if arguments.model:
        builder_of(arguments.model)
        chosen = [*(chosen or ()), arguments.model]
    variants = tuple(dict.fromkeys(["plain", *(arguments.variants or VARIANTS)]))
    template = Job("", "", variants, device, arguments.size or device, arguments.inner)
    sections = arguments.sections or (["steps"] if chosen else list(plan.SECTIONS))
    return plan.jobs_for(template, sections, chosen, modes, arguments.seconds)


def _measure(jobs: list[Job], found: results.Results, arguments: argparse.Namespace) -> None:
    def record(row: results.Row) -> None:
        results.add(found, row)
        results.save(found, arguments.json)

    # With a GPU, compiling is most of the run, and nearly all jobs start at once.
    slots = arguments.jobs or (
        schedule.cores() if arguments.device == "cuda" else min(4, schedule.cores())
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        schedule.Schedule(slots, arguments.budget or _BUDGETS[arguments.device], record).run(jobs)
    except KeyboardInterrupt:
        record(Job("run", "", ()).row("all", failed="interrupted"))
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    can_draw = importlib.util.find_spec("matplotlib") is not None
    try:
        if arguments.chart and not can_draw:
            raise ValueError("--chart needs matplotlib: pip install matplotlib")
        if arguments.show:
            found = results.load(arguments.show)
        else:
            jobs = _jobs(arguments)
            found = results.begin(
                arguments.device, arguments.size or arguments.device, arguments.inner
            )
            results.save(found, arguments.json)
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))
    if not arguments.show:
        _measure(jobs, found, arguments)
        print(f"results: {arguments.json}", file=sys.stderr)
    picture = arguments.chart or (
        can_draw and not arguments.show and arguments.json.with_suffix(".png")
    )
    print(tables.render(found), flush=True)
    if picture:
        try:
            chart.draw(found, picture)
            print(f"chart: {picture}", file=sys.stderr)
        except (ValueError, OSError) as error:
            if arguments.chart:
                parser.error(str(error))
    return int(any("failed" in row for row in found["rows"]))


if __name__ == "__main__":
    sys.exit(main())
