"""Write the figures of a run log as CSV, or for TensorBoard."""

import csv
import importlib.util
import itertools
import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import TextIO

from guarded.files.runlog.lines import metric_name
from guarded.files.runlog.reading import ByModule, LoggedEvent, LoggedRun, LoggedStep, Progress
from guarded.files.runlog.summary import Timeline

_OF_THE_STEP = ("loss", "grad_norm", "clip", "skipped", "lr", "rate_factor", "test", "rewinds")
_MOST_POINTS = 2000  # of a module's gradient norm; TensorBoard itself shows 1,000 by default

_Figures = tuple[float | None, ...]  # as named in `_OF_THE_STEP`


def write_csv(run: LoggedRun, file: TextIO, progress: Progress) -> None:
    names, writer = _names(run), csv.writer(file)
    headings = [_as_text(name) for of_measure in names.values() for name in of_measure]
    writer.writerow(["step", *_OF_THE_STEP, "time", "events", *headings])
    for step, own, health, events in _rows(run, progress):
        cells = {measure: [""] * len(of_measure) for measure, of_measure in names.items()}
        for measure, modules, values in (step.norms, *health):
            for module, value in zip(modules, values, strict=True):
                cells[measure][module] = f"{value:.4g}"
        reports = " || ".join(f"{event.kind}: {_on_one_line(event.report)}" for event in events)
        figures = itertools.chain.from_iterable(cells.values())
        time = step.pace and step.pace.time
        writer.writerow([step.step, *own, time, _as_text(reports), *figures])


def require_tensorboard(folder: str) -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise ValueError("--tensorboard needs that package: pip install tensorboard")
    if not folder or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise ValueError(f"--tensorboard needs a folder, and {folder!r} is not one")


def write_tensorboard(run: LoggedRun, folder: str, progress: Progress) -> None:
    from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
    from torch.utils.tensorboard import SummaryWriter

    names, stride = _names(run), math.ceil(len(run.steps) / _MOST_POINTS)
    # An absolute path, since TensorBoard would take some others for the address of a server.
    with SummaryWriter(os.path.abspath(folder), max_queue=1000) as writer:
        for index, (step, own, health, events) in enumerate(_rows(run, progress)):
            scalars = dict(zip(_OF_THE_STEP, own, strict=True))
            time = step.pace and step.pace.time
            norms = [step.norms] if index % stride == 0 or events or step.skipped else []
            for measure, modules, values in (*norms, *health):
                scalars.update(zip((names[measure][m] for m in modules), values, strict=True))
            summary = Summary()  # one for the whole step is many times quicker than `add_scalar`
            for name, value in scalars.items():
                if value is not None:
                    summary.value.add(tag=_encodable(name), simple_value=value)
            writer.file_writer.add_summary(summary, step.step, time)
            for kind in dict.fromkeys(event.kind for event in events):
                text = "\n\n".join(event.report for event in events if event.kind == kind)
                # TensorBoard reads text as Markdown, in which an indented block stays as it is.
                block = textwrap.indent(_encodable(text), "    ")
                writer.add_text(_encodable(kind), block, step.step, time)


def _names(run: LoggedRun) -> dict[str, list[str]]:
    return {
        measure: [metric_name(measure, module) for module in modules]
        for measure, modules in run.modules.items()
    }


def _own_figures(step: LoggedStep, rewinds: int) -> _Figures:
    pace = step.pace
    newer = (pace.lr, pace.rate_factor, int(pace.is_test), rewinds) if pace else (None,) * 4
    return step.loss, step.norm, step.clip, int(step.skipped), *newer


def _rows(
    run: LoggedRun, progress: Progress
) -> Iterator[tuple[LoggedStep, _Figures, list[ByModule], list[LoggedEvent]]]:
    """Each step, with its own figures, its health figures and its events."""
    if not run.steps:
        return
    timeline, rewinds = Timeline(run), 0
    health: dict[int, list[ByModule]] = defaultdict(list)
    events: dict[int, list[LoggedEvent]] = defaultdict(list)
    for record in run.health:
        health[timeline.index_of(record)] += record.figures
    for event in run.events:
        events[timeline.index_of(event)].append(event)
    for index, step in enumerate(run.steps):
        progress(index, len(run.steps))
        rewinds += sum(event.action == "back" for event in events.get(index, []))
        yield step, _own_figures(step, rewinds), health.get(index, []), events.get(index, [])


def _on_one_line(report: str) -> str:
    return " | ".join(" ".join(line.split()) for line in report.splitlines())


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
