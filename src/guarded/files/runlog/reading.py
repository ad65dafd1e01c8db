"""Read a run log: one JSON object on each line. Any other line is left out and counted."""

import dataclasses
import functools
import gzip
import io
import json
import os
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from guarded.files import disk
from guarded.files.runlog import lines

Progress = Callable[[int, int], None]

GRAD_NORM = "grad_norm"  # the measure of a step's norms

_LONGEST_LINE = 2**26
_MOST_FOREIGN_LINES = 1000  # before the first record
_LINES_PER_PROGRESS = 1000
_MOST_FIGURES = 100_000
_LARGEST_STEP = 2**50  # the page's script counts in floating point
# What a line that is not JSON raises, or a record of the wrong shape.
_DAMAGE = (LookupError, TypeError, ValueError, OverflowError, AttributeError, RecursionError)


class RunLogError(ValueError):
    """Says why a file cannot be read as a run log."""


class ByModule(NamedTuple):
    """The values of one measure at one step."""

    measure: str
    modules: list[int]  # as numbered in `LoggedRun.modules`
    values: "array[float]"


class LoggedStep(NamedTuple):
    step: int
    loss: float | None
    norm: float
    clip: float
    skipped: bool
    norms: ByModule
    pace: lines.Pace | None  # logs before version 3 have none


class LoggedHealth(NamedTuple):
    step: int
    near: int  # the index of a step of the same attempt, since a resumed run repeats step numbers
    figures: list[ByModule]


class Listing(NamedTuple):
    """A blamed line, within a `text` that begins at line `first`."""

    file: str
    line: int
    first: int
    text: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class LoggedEvent:
    """A fault, a spike, an alert or a rewind."""

    kind: str  # "nan", "inf", "spike", "alert" or "rewind"
    step: int
    near: int | None  # as in `LoggedHealth`; None for another rank's log
    rank: int
    headline: str
    report: str
    module: str | None
    module_type: str | None
    measure: str  # the figure that shows it, or a rewind's reason
    exact: bool
    details: tuple[tuple[str, str], ...]
    samples: tuple[int, ...]
    sources: tuple[Listing, ...]
    action: str  # of a rewind: "back", "forward" or "give_up"
    to: int | None  # the step before which the state that a rewind restored was taken


class LoggedRun:
    """The records of a log, in the order of the file."""

    def __init__(self) -> None:
        self.steps: list[LoggedStep] = []
        self.health: list[LoggedHealth] = []
        self.events: list[LoggedEvent] = []
        self.modules: dict[str, dict[str, int]] = defaultdict(dict)  # numbered for each measure
        self.starts: list[int] = []  # the index of the first step of each start or resume
        self.time = ""  # of the first start
        self.end: tuple[str, str] | None = None  # how the latest start ended, and its error
        self.lost = 0
        self.unreadable: list[int] = []  # line numbers
        self.cut_off = False
        self._figures = 0
        self._of_norms: list[int] = []  # the modules that the latest `modules` record named

    def add(self, record: Any) -> None:
        match record["type"]:
            case "step":
                self._add_step(record)
            case "modules":
                self._of_norms = self._numbered(GRAD_NORM, map(str, record["names"]))
            case "health":
                self._add_health(record)
            case "fault":
                self._add_event(record, record["fault"])
            case "alert":
                fields = {**record["alert"], "kind": "alert", "rank": record["rank"]}
                self._add_event(record, fields)
            case "rewind":
                self._add_rewind(record, record["rewind"])
            case "end":
                self.end = str(record["how"]), str(record.get("error", ""))
            case "start" if record["format"] == lines.FORMAT:
                if int(record["version"]) > lines.VERSION:
                    raise RunLogError(disk.too_new(record["version"], lines.VERSION))
                self.starts.append(len(self.steps))
                self.end = ("open", "") if int(record["version"]) >= 3 else None
                self.time = self.time or str(record.get("time", ""))
            case "lost":
                self.lost += int(record["count"])
            case unknown:
                raise ValueError(unknown)

    def _add_step(self, record: Any) -> None:
        loss = None if record["loss"] is None else float(record["loss"])
        norm, clip, skipped = float(record["norm"]), float(record["clip"]), bool(record["skipped"])
        step, values = _step_of(record), array("f", map(float, record["norms"]))
        if len(values) != len(self._of_norms):  # the line with their names is gone
            names = (f"(unnamed module {index})" for index in range(len(values)))
            self._of_norms = self._numbered(GRAD_NORM, names)
        norms = ByModule(GRAD_NORM, self._of_norms, values)
        pace = None
        if "time" in record:
            lr = None if record.get("lr") is None else float(record["lr"])
            factor, is_test = float(record.get("rate_factor", 1)), bool(record.get("test"))
            pace = lines.Pace(float(record["time"]), lr, factor, is_test)
        self.steps.append(LoggedStep(step, loss, norm, clip, skipped, norms, pace))

    def _add_rewind(self, record: Any, fields: Any) -> None:
        found = re.findall(r"^  (.{0,8}\S*) ?(.*)", record["report"], re.M)  # labels are padded
        rows = [(label.strip(), text) for label, text in found]
        more = {"kind": "rewind", "rank": record["rank"], "measure": fields["reason"]}
        module = next(iter(fields["modules"]), None)
        self._add_event(record, {**fields, **more, "module": module, "details": rows})

    def _add_health(self, record: Any) -> None:
        step, figures = _step_of(record), []
        for measure, by_module in record["figures"].items():
            values = array("d", map(float, by_module.values()))
            figures.append(ByModule(measure, self._numbered(measure, by_module), values))
        self.health.append(LoggedHealth(step, self._near(), figures))

    def _add_event(self, record: Any, fields: Any) -> None:
        sources = [
            Listing(str(s["file"]), int(s["line"]), int(s["first"]), tuple(map(str, s["text"])))
            for s in record.get("sources", ())
        ]
        event = LoggedEvent(
            kind=str(fields["kind"]),
            step=_step_of(fields),
            near=self._near(),
            rank=int(fields["rank"]),
            headline=record["report"].partition("\n  ")[0],
            report=record["report"],
            module=None if fields["module"] is None else str(fields["module"]),
            module_type=str(fields["module_type"]) if fields.get("module_type") else None,
            measure=str(fields.get("measure", GRAD_NORM)),
            exact=bool(fields.get("exact", True)),
            details=tuple((str(label), str(text)) for label, text in fields["details"]),
            samples=tuple(map(int, fields.get("samples", ()))),
            sources=tuple(sources),
            action=str(fields.get("action", "")),
            to=None if fields.get("to") is None else int(fields["to"]),
        )
        self.events.append(event)

    def _numbered(self, measure: str, names: Iterable[str]) -> list[int]:
        known = self.modules[measure]
        before = len(known)
        numbers = [known.setdefault(name, len(known)) for name in names]
        self._figures += len(known) - before
        if self._figures > _MOST_FIGURES:
            raise RunLogError(f"names over {_MOST_FIGURES:,} different figures")
        return numbers

    def _near(self) -> int:
        """The latest step, or the next one if the run has only just been resumed."""
        count = len(self.steps)
        return count if self.starts[-1:] == [count] else count - 1


def read_log(path: str, progress: Progress, skip_steps: bool = False) -> LoggedRun:
    """`skip_steps` saves the time and memory that the steps take, where only events are wanted."""
    with open(path, "rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.peek()[: disk.HEAD_BYTES]
        stream: Any = gzip.GzipFile(fileobj=file) if path.endswith(".gz") else file
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
        found = iter(functools.partial(text.readline, _LONGEST_LINE), "")
        if skip_steps:
            found = (line for line in found if not line.startswith('{"type":"step"'))
        try:
            run = _read_lines(found, lambda: progress(file.tell(), size) if size else None)
        except RunLogError as error:
            raise RunLogError(f"{path} {error}") from None
    if run is None:
        reason = "none of its lines is a record of one, which is a JSON object in UTF-8"
        if lines.FORMAT.encode() not in head:  # else it is a log that was reformatted or cut
            reason = disk.what_it_is(head) or reason
        raise RunLogError(f"{path} is not a run log: {reason}")
    return run


def _read_lines(text: Iterable[str], show_progress: Callable[[], None]) -> LoggedRun | None:
    """None if no line is a record."""
    run, has_records = LoggedRun(), False
    try:
        for number, line in enumerate(text, start=1):
            if len(line) == _LONGEST_LINE:
                raise RunLogError(f"has a line of over {_LONGEST_LINE:,} characters")
            try:
                run.add(json.loads(line))
                has_records = True
            except RunLogError:
                raise
            except _DAMAGE:
                if line.isspace():
                    continue
                if line.endswith("\n"):
                    run.unreadable.append(number)
                else:
                    run.cut_off = True
            if not has_records and len(run.unreadable) >= _MOST_FOREIGN_LINES:
                break
            if number % _LINES_PER_PROGRESS == 0:
                show_progress()
    except (EOFError, zlib.error):  # a compressed file that ends early
        run.cut_off = True
    return run if has_records else None


def _step_of(fields: Any) -> int:
    if abs(step := int(fields["step"])) > _LARGEST_STEP:
        raise ValueError(step)
    return step
