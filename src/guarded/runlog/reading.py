"""Read a run log, also one that was cut off, or saved again by an editor."""

import array
import codecs
import dataclasses
import functools
import gzip
import io
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guarded.runlog import lines

Progress = Callable[[int, int], None]

_UNFINISHED = object()  # in place of a record that stops halfway
_decode = json.JSONDecoder().raw_decode

_ROWS_PER_BLOCK = 4096
_LONGEST_LINE = 2**26
_MOST_LINES_PER_RECORD = 100_000
_MOST_FAILURES_PER_LINE = 100
_MOST_FOREIGN = 100_000  # values before the first record
_MOST_FIGURES = 100_000
_PADDING = " \t\r\n\0\x1a\ufeff\u00a0,"  # a crash leaves zeros; a joined file, byte order marks
_NO_PADDING = re.compile(f"[^{_PADDING}]")
# A step exactly as guarded writes it. A stretch of these is parsed at once, which is much faster.
_STEP = re.compile(
    r'\{"type":"step","step":(\d{1,15}),"loss":"?([^,"]+)"?,"norm":"?([^,"]+)"?,'
    r'"clip":"?([^,"]+)"?,"skipped":(true|false),"norms":\[(.*)\]\}$'
)
# Health comes every few steps, and must not cut those stretches short.
_HEALTH = re.compile(r'\{"type":"health","step":\d+,"figures":\{.*\}\}$')


class RunLogError(ValueError):
    """Says why a file cannot be read as a run log."""


@dataclasses.dataclass(frozen=True)
class Source:
    file: str
    line: int
    first: int
    text: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class LoggedFault:
    """Or an alert, which is shown in the same way."""

    step: int
    rank: int
    headline: str
    module: str | None
    module_type: str | None
    exact: bool
    details: tuple[tuple[str, str], ...]
    sources: tuple[Source, ...]
    near: int | None  # the index of a step of the same attempt; None for another rank's log
    kind: str  # "nan", "inf", "spike" or "alert"
    report: str
    samples: tuple[int, ...] = ()
    measure: str = "grad_norm"  # the figure that shows it


@dataclasses.dataclass
class Health:
    """The figures of one `health` record."""

    step: int
    near: int  # as in a fault
    columns: list[int]  # into History.figures
    values: "array.array[float]"


@dataclasses.dataclass(frozen=True)
class Block:
    """The module norms of consecutive steps."""

    first: int
    modules: list[int]  # into History.modules
    norms: NDArray[np.float32]


@dataclasses.dataclass
class History:
    """One entry for each step, in the order of the file. A resumed run may repeat step numbers."""

    steps: "array.array[int]" = dataclasses.field(default_factory=lambda: array.array("q"))
    loss: "array.array[float]" = dataclasses.field(default_factory=lambda: array.array("d"))
    norm: "array.array[float]" = dataclasses.field(default_factory=lambda: array.array("d"))
    clip: "array.array[float]" = dataclasses.field(default_factory=lambda: array.array("d"))
    has_loss: bytearray = dataclasses.field(default_factory=bytearray)
    skipped: bytearray = dataclasses.field(default_factory=bytearray)
    modules: dict[str, int] = dataclasses.field(default_factory=dict)
    blocks: list[Block] = dataclasses.field(default_factory=list)
    faults: list[LoggedFault] = dataclasses.field(default_factory=list)
    alerts: list[LoggedFault] = dataclasses.field(default_factory=list)
    figures: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)  # measure, module
    health: list[Health] = dataclasses.field(default_factory=list)
    starts: list[int] = dataclasses.field(default_factory=list)  # the index of each first step
    time: str | None = None
    lost: int = 0
    unreadable: list[int] = dataclasses.field(default_factory=list)  # line numbers
    cut_off: bool = False


def read_log(path: str, progress: Progress, faults_only: bool = False) -> History:
    reader = _Reader(path)
    with open(path, "rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.peek(512)[:512]
        if head.startswith(b"PK\x03\x04"):
            ours = b"guarded-fault" in head
            what = "a fault file, which `guarded replay` opens" if ours else "a ZIP archive"
            raise RunLogError(f"{path} is not a run log: it is {what}")
        stream: Any = gzip.GzipFile(fileobj=file) if head.startswith(b"\x1f\x8b") else file
        text = io.TextIOWrapper(stream, _encoding_of(head), errors="replace")
        try:
            for number, record in _records(_lines(text, path), faults_only):
                if isinstance(record, tuple):
                    reader.take_stretch(number, record)
                else:
                    reader.take(number, record)
                if size and file.seekable():
                    progress(file.tell(), size)
        except (EOFError, zlib.error):
            reader.history.cut_off = True
    return reader.finish()


def _encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {b"{\0": "utf-16-le", b"\0{": "utf-16-be"}.get(head[:2], "utf-8-sig")


def _lines(text: io.TextIOWrapper, path: str) -> Iterator[str]:
    for line in iter(functools.partial(text.readline, _LONGEST_LINE), ""):
        if len(line) == _LONGEST_LINE:
            raise RunLogError(
                f"{path} is not a run log, or is damaged: it has a line of over "
                f"{_LONGEST_LINE:,} characters"
            )
        yield line


def _records(text: Iterable[str], faults_only: bool) -> Iterator[tuple[int, Any]]:
    """After its line number, each record (None if it is not JSON) or tuple of matches."""
    number = 1
    matched = (_STEP.match(line) or _HEALTH.match(line) or line for line in text)
    for kind, stretch in itertools.groupby(matched, type):
        if kind is str:
            number = yield from _parsed(stretch, number)
            continue
        while steps := tuple(itertools.islice(stretch, _ROWS_PER_BLOCK)):
            if not faults_only:
                yield number, steps
            number += len(steps)


def _parsed(text: Iterable[Any], first: int) -> Generator[tuple[int, Any], None, int]:
    """Returns the number of the next line."""
    spread: list[str] = []  # a record that an editor has formatted over many lines
    closing, opened, number = "", 0, first
    for number, line in enumerate(text, start=first):
        rest = line.strip(_PADDING)
        if spread and (rest.startswith('{"type"') or len(spread) > _MOST_LINES_PER_RECORD):
            yield opened, None
            spread = []
        if spread:
            spread.append(line)
            if line.rstrip(_PADDING) == closing:
                yield from ((opened, record) for record in _values("".join(spread)))
                spread = []
        elif rest == "{":
            spread, opened = [line], number
            closing = line.rstrip().lstrip("\ufeff").replace("{", "}")
        elif rest not in ("[", "]"):
            yield from ((number, record) for record in _values(rest))
    if spread:
        yield opened, _UNFINISHED
    return number + 1


def _values(text: str) -> Iterator[Any]:
    at = failures = 0
    while failures < _MOST_FAILURES_PER_LINE and (start := _NO_PADDING.search(text, at)):
        try:
            value, at = _decode(text, start.start())
        except (ValueError, RecursionError):
            # Another record may follow a cut one on its line.
            at, failures = max(0, text.find('{"type"', start.end())) or len(text), failures + 1
            cut = text[start.start() : at]
            value = _UNFINISHED if cut.count("{") > cut.count("}") else None
        yield from value if isinstance(value, list) else (value,)


class _Reader:
    def __init__(self, path: str) -> None:
        self.path, self.history = path, History()
        self.columns: list[int] = []
        self.norms = array.array("f")
        self.rows = 0
        self.understood = 0
        self.ends_badly = False
        self.steps_before: int | None = None  # the record in hand, if later ones are in already

    def take(self, number: int, record: Any) -> None:
        try:
            kind = record["type"]
            if kind == "step":
                self._step(record)
            elif kind == "modules":
                self._modules([str(name) for name in record["names"]])
            elif kind == "fault":
                self._fault(record)
            elif kind == "health":
                self._health(record)
            elif kind == "alert":
                self._alert(record)
            elif kind == "start":
                self._start(record)
            elif kind == "lost":
                self.history.lost += int(record["count"])
            else:
                raise ValueError(kind)
        except RunLogError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError):
            self.history.unreadable.append(number)
            self.ends_badly = record is _UNFINISHED
            if not self.understood and len(self.history.unreadable) >= _MOST_FOREIGN:
                self.finish()  # which refuses it
        else:
            self.understood += 1
            self.ends_badly = False

    def take_stretch(self, first: int, matches: Sequence[re.Match[str]]) -> None:
        steps, before = [match for match in matches if match.re is _STEP], len(self.history.steps)
        at_once = bool(steps) and self._take_steps(steps)
        for number, match in enumerate(matches, start=first):
            if at_once and match.re is _STEP:
                before += 1
                continue
            self.steps_before = before if at_once else None
            for record in _values(match.string):
                self.take(number, record)
        self.steps_before = None

    def _take_steps(self, matches: Sequence[re.Match[str]]) -> bool:
        steps, loss, norm, clip, skipped, rows = zip(*(m.groups() for m in matches), strict=True)
        try:
            losses = [math.nan if text == "null" else float(text) for text in loss]
            totals, clips = list(map(float, norm)), list(map(float, clip))
            if not all(rows):
                raise ValueError("no modules")
            norms = np.loadtxt(rows, np.float32, None, ",", quotechar='"', ndmin=2)
        except ValueError:
            return False
        self._close_block()
        history = self.history
        history.blocks.append(Block(len(history.steps), self._columns(norms.shape[1]), norms))
        history.steps.extend(map(int, steps))
        history.loss.extend(losses)
        history.has_loss.extend(text != "null" for text in loss)
        history.norm.extend(totals)
        history.clip.extend(clips)
        history.skipped.extend(text == "true" for text in skipped)
        self.understood, self.ends_badly = self.understood + len(matches), False
        return True

    def finish(self) -> History:
        self._close_block()
        history = self.history
        if not self.understood:
            found = "none of its lines is a record of one" if history.unreadable else "it is empty"
            raise RunLogError(
                f"{self.path} is not a run log: {found}; "
                "guarded.protect(optimizer, run_log=...) writes one"
            )
        if self.ends_badly:
            history.cut_off = True
            history.unreadable.pop()
        return history

    def _start(self, record: dict[str, Any]) -> None:
        if record["format"] != lines.FORMAT:
            raise ValueError(record["format"])
        if int(record["version"]) > lines.VERSION:
            raise RunLogError(
                f"{self.path} has format version {record['version']}, which is newer than this "
                f"guarded reads ({lines.VERSION}); upgrade with `pip install -U torch-guarded`"
            )
        self.history.starts.append(len(self.history.steps))
        self.history.time = self.history.time or str(record.get("time", ""))

    def _modules(self, names: list[str]) -> None:
        self._close_block()
        known = self.history.modules
        self.columns = [known.setdefault(name, len(known)) for name in names]

    def _columns(self, count: int) -> list[int]:
        if count != len(self.columns):  # the line with their names is gone
            self._modules([f"(unnamed module {index})" for index in range(count)])
        return self.columns

    def _step(self, record: dict[str, Any]) -> None:
        step, loss, skipped = int(record["step"]), record["loss"], record["skipped"]
        value = math.nan if loss is None else float(loss)
        norm, clip = float(record["norm"]), float(record["clip"])
        if skipped not in (True, False) or abs(step) > 2**50:
            raise ValueError(record)
        try:
            norms = array.array("f", record["norms"])
        except TypeError:
            norms = array.array("f", [float(norm or 0) for norm in record["norms"]])
        self._columns(len(norms))
        history = self.history
        history.steps.append(step)
        history.loss.append(value)
        history.has_loss.append(loss is not None)
        history.norm.append(norm)
        history.clip.append(clip)
        history.skipped.append(bool(skipped))
        self.norms += norms
        self.rows += 1
        if self.rows == _ROWS_PER_BLOCK:
            self._close_block()

    def _close_block(self) -> None:
        if self.rows and self.columns:
            norms = np.array(self.norms, np.float32).reshape(self.rows, -1)
            first = len(self.history.steps) - self.rows
            self.history.blocks.append(Block(first, self.columns, norms))
        self.norms, self.rows = array.array("f"), 0

    def _fault(self, record: dict[str, Any]) -> None:
        fault = record["fault"]
        sources = [
            Source(str(s["file"]), int(s["line"]), int(s["first"]), tuple(map(str, s["text"])))
            for s in record["sources"]
        ]
        self.history.faults.append(
            LoggedFault(
                step=int(fault["step"]),
                rank=int(fault["rank"]),
                headline=record["report"].partition("\n  ")[0],
                module=None if fault["module"] is None else str(fault["module"]),
                module_type=fault.get("module_type") and str(fault["module_type"]),
                exact=bool(fault["exact"]),
                details=tuple((str(label), str(text)) for label, text in fault["details"]),
                sources=tuple(sources),
                near=self._near(),
                kind=str(fault["kind"]),
                report=str(record["report"]),
                samples=tuple(map(int, fault.get("samples", ()))),
            )
        )

    def _alert(self, record: dict[str, Any]) -> None:
        alert = record["alert"]
        self.history.alerts.append(
            LoggedFault(
                step=int(alert["step"]),
                rank=int(record["rank"]),
                headline=record["report"].partition("\n  ")[0],
                module=str(alert["module"]),
                module_type=None,
                exact=True,
                details=tuple((str(label), str(text)) for label, text in alert["details"]),
                sources=(),
                near=self._near(),
                kind="alert",
                report=str(record["report"]),
                measure=str(alert["measure"]),
            )
        )

    def _health(self, record: dict[str, Any]) -> None:
        step, known = int(record["step"]), self.history.figures
        names, values = list[tuple[str, str]](), array.array("d")
        for measure, by_module in record["figures"].items():
            values.extend(map(float, by_module.values()))
            names += zip(itertools.repeat(measure), by_module)
        if abs(step) > 2**50:
            raise ValueError(record)
        columns = [known.setdefault(name, len(known)) for name in names]
        if len(known) > _MOST_FIGURES:
            raise RunLogError(f"{self.path} names over {_MOST_FIGURES:,} different health figures")
        self.history.health.append(Health(step, self._near(), columns, values))

    def _near(self) -> int:
        count = len(self.history.steps) if self.steps_before is None else self.steps_before
        return count if self.history.starts[-1:] == [count] else count - 1
