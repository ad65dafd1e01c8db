"""Write the figures of a run log as CSV, or for TensorBoard."""

import csv
import importlib.util
import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from guarded.runlog.lines import metric_name
from guarded.runlog.reading import Health, History, LoggedFault, Progress
from guarded.runlog.summary import Timeline

_OF_THE_STEP = ("loss", "grad_norm", "clip", "skipped")
_MOST_POINTS = 2000  # of a module's gradient norm; TensorBoard itself shows 1,000 by default


class Row(NamedTuple):
    step: int
    own: tuple[float | None, ...]  # see `_OF_THE_STEP`
    norms: Iterator[tuple[int, float]]  # by index of `History.modules`
    health: list[Health]
    events: list[LoggedFault]


def write_csv(history: History, file: TextIO, progress: Progress) -> None:
    norms, figures = _names(history)
    writer = csv.writer(file)
    writer.writerow(["step", *_OF_THE_STEP, "events", *map(_as_text, [*norms, *figures])])
    for row in _rows(history, progress):
        cells = [""] * (len(norms) + len(figures))
        for column, norm in row.norms:
            cells[column] = f"{norm:.4g}"
        for record in row.health:
            for column, value in zip(record.columns, record.values, strict=True):
                cells[len(norms) + column] = f"{value:.4g}"
        events = " || ".join(f"{event.kind}: {_on_one_line(event.report)}" for event in row.events)
        writer.writerow([row.step, *row.own, _as_text(events), *cells])


def require_tensorboard(folder: str) -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise ValueError("--tensorboard needs that package: pip install tensorboard")
    if not folder or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise ValueError(f"--tensorboard needs a folder, and {folder!r} is not one")


def write_tensorboard(history: History, folder: str, progress: Progress) -> None:
    from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
    from torch.utils.tensorboard import SummaryWriter

    norms, figures = _names(history)
    stride = math.ceil(len(history.steps) / _MOST_POINTS)
    # An absolute path, since TensorBoard would take some others for the address of a server.
    with SummaryWriter(os.path.abspath(folder), max_queue=1000) as writer:
        for index, row in enumerate(_rows(history, progress)):
            values = dict(zip(_OF_THE_STEP, row.own, strict=True))
            if index % stride == 0 or row.events or values["skipped"]:
                values.update((norms[column], norm) for column, norm in row.norms)
            for record in row.health:
                names = map(figures.__getitem__, record.columns)
                values.update(zip(names, record.values, strict=True))
            summary = Summary()  # one for the whole step is many times quicker than `add_scalar`
            for name, value in values.items():
                if value is not None:
                    summary.value.add(tag=_encodable(name), simple_value=value)
            writer.file_writer.add_summary(summary, row.step)
            for kind in dict.fromkeys(event.kind for event in row.events):
                text = "\n\n".join(event.report for event in row.events if event.kind == kind)
                # TensorBoard reads text as Markdown, in which an indented block stays as it is.
                block = textwrap.indent(_encodable(text), "    ")
                writer.add_text(_encodable(kind), block, row.step)


def _names(history: History) -> tuple[list[str], list[str]]:
    norms = [metric_name("grad_norm", module) for module in history.modules]
    return norms, [metric_name(*name) for name in history.figures]


def _rows(history: History, progress: Progress) -> Iterator[Row]:
    if not history.steps:
        return
    timeline = Timeline(history)
    health: dict[int, list[Health]] = defaultdict(list)
    events: dict[int, list[LoggedFault]] = defaultdict(list)
    for record in history.health:
        health[timeline.entry_of(record)].append(record)
    for event in (*history.alerts, *history.faults):
        events[timeline.entry_of(event)].append(event)
    blocks = iter(history.blocks)
    block = next(blocks, None)
    for index, step in enumerate(history.steps):
        if block is not None and index >= block.first + len(block.norms):
            block = next(blocks, None)
            progress(index, len(history.steps))
        norms: Iterator[tuple[int, float]] = iter(())
        if block is not None and index >= block.first:
            norms = zip(block.modules, block.norms[index - block.first].tolist(), strict=True)
        loss = history.loss[index] if history.has_loss[index] else None
        own = loss, history.norm[index], history.clip[index], history.skipped[index]
        yield Row(step, own, norms, health.get(index, []), events.get(index, []))


def _on_one_line(report: str) -> str:
    return " | ".join(" ".join(line.split()) for line in report.splitlines())


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
