"""Write a run log from a background thread."""

import atexit
import codecs
import contextlib
import errno
import logging
import os
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from guarded import terminating
from guarded.fault import Fault
from guarded.ranks import current_rank
from guarded.runlog import lines

log = logging.getLogger("guarded")

_INTERVAL = 1.0  # seconds between writes, and so the most that a killed process loses
_PATIENCE = 2.0  # a disk that takes longer over one write is taken to hang
_LAST_PATIENCE = 30.0  # the same, for a flush
_CAPACITY = 200_000  # numbers waiting to be written: about 7 MB
_COST_OF_A_STEP = 12  # in numbers, beside its norms
# The start of a run, or a step, for a log whose first lines were cut away.
_OUR_LINE = re.compile(
    rb'^\{"type": ?"(start", ?"format": ?"guarded\.runlog"|step", ?"step":.*"clip":.*"norms":)',
    re.M,
)


class _Step(NamedTuple):
    number: int
    loss: float | None
    norm: float
    clip: float
    skipped: bool
    modules: tuple[str, ...]
    norms: tuple[float, ...]


class _Health(NamedTuple):
    number: int
    figures: Mapping[tuple[str, str], float]


_Entry = _Step | _Health | str


class RunLog:
    """Appends to `path`, or on rank N > 0 to the same name with `.rankN` before the extension.

    Only the constructor raises. What cannot be written later is counted, and the count is logged.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ValueError(f"run_log must be the path of a file, not {path!r}")
        self._rank = current_rank()
        self.path = lines.path_of_rank(os.path.abspath(os.path.expanduser(path)), self._rank)
        if os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(path):
            raise ValueError(f"run_log must be a file, but {os.fspath(path)!r} is a folder")
        self._changed = threading.Condition()
        self._waiting: list[_Entry] = []
        self._load = 0
        self._lost = 0
        self._writer: threading.Thread | None = None  # runs only while there is something to write
        self._hurry = self._hangs = self._closed = self._failing = self._displaced = False
        self._started = False
        self._modules: tuple[str, ...] | None = None
        for other in list(_logs):
            if other.path == self.path:
                other.flush()
                other._displaced = True
        _prepare(self.path)
        self._write([])
        _logs.add(self)
        opened.append(self.path)
        terminating.listen()

    def step(
        self,
        step: int,
        *,
        loss: float | None,
        norm: float,
        clip: float,
        skipped: bool,
        modules: tuple[str, ...],
        norms: Sequence[float],
    ) -> None:
        terminating.listen()  # the script may have set a handler since
        entry = _Step(step, loss, norm, clip, skipped, modules, tuple(norms))
        self._add(entry, _COST_OF_A_STEP + len(norms))

    def fault(self, fault: Fault) -> None:
        line = lines.fault(fault)
        self._add(line, len(line) // 32, hurry=True)

    def health(self, step: int, figures: Mapping[tuple[str, str], float]) -> None:
        self._add(_Health(step, figures), _COST_OF_A_STEP + 4 * len(figures))

    def alert(self, fields: Mapping[str, Any], report: str) -> None:
        line = lines.alert(fields, report, self._rank)
        self._add(line, len(line) // 32, hurry=True)

    def flush(self) -> None:
        """Wait until everything so far is in the file."""
        with self._changed:
            self._wait_for_writer(_LAST_PATIENCE)

    def close(self) -> None:
        """Flush. Anything that comes later, as from another exit handler, is written at once."""
        self.flush()
        self._closed = True

    def _add(self, entry: _Entry, cost: int, hurry: bool = False) -> None:
        with self._changed:
            if self._load >= _CAPACITY and not self._hangs:
                self._wait_for_writer(_PATIENCE)
            # When the disk hangs, faults get the room that steps are refused.
            if self._load >= (2 * _CAPACITY if isinstance(entry, str) else _CAPACITY):
                self._lost += 1
                return
            self._waiting.append(entry)
            self._load += cost
            if not self._hurry and (hurry or self._load > _CAPACITY // 2):
                self._hurry = True
                self._changed.notify_all()
            if self._writer is not None or self._start_writer():
                return
        self._write(self._take())

    def _start_writer(self) -> bool:
        if self._closed:
            return False
        writer = threading.Thread(target=self._keep_writing, name="guarded run log", daemon=True)
        try:
            writer.start()
        except RuntimeError:  # the interpreter is shutting down
            return False
        self._writer = writer
        return True

    def _wait_for_writer(self, seconds: float) -> None:
        if self._writer is not None:
            self._hurry = True
            self._changed.notify_all()
            self._hangs = not self._changed.wait_for(lambda: self._writer is None, seconds)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._hurry, _INTERVAL)
            self._write(self._take())
            with self._changed:
                self._hangs = False
                if not self._waiting:
                    self._writer, self._hurry = None, False
                    self._changed.notify_all()
                    return

    def _take(self) -> list[_Entry]:
        with self._changed:
            entries, self._waiting, self._load = self._waiting, [], 0
        return entries

    def _write(self, entries: list[_Entry]) -> None:
        if self._displaced:
            self._move_aside()
        with self._changed:
            lost, self._lost = self._lost, 0
        try:
            self._append(entries, lost)
        except Exception as error:
            self._modules = None
            with self._changed:
                self._lost += lost + len(entries)
            if not self._failing:
                log.warning("cannot write the run log %s (%s); training goes on", self.path, error)
            self._failing = True
        else:
            self._started, self._failing = True, False

    def _append(self, entries: list[_Entry], lost: int) -> None:
        # Opened for each write, so that a log that was moved or deleted starts again.
        with open(self.path, "a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            text = []
            if not _is_a_log(file):  # another file has been put in its place
                raise ValueError("it is not a run log")
            if size:
                file.seek(size - 1)
                text += [] if file.read(1) == b"\n" else ["\n"]
            if not (size and self._started):
                text.append(lines.start(self._rank))
                self._modules = None
            text += [lines.lost(lost)] if lost else []
            text += map(self._lines_of, entries)
            rest = memoryview("".join(text).encode())
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(size)  # leave no half line
                raise

    def _lines_of(self, entry: _Entry) -> str:
        if isinstance(entry, str):
            return entry
        if isinstance(entry, _Health):
            return lines.health(*entry)
        number, loss, norm, clip, skipped, modules, norms = entry
        known, self._modules = modules is self._modules or modules == self._modules, modules
        line = lines.step(number, loss, norm, clip, skipped, norms)
        return line if known else lines.modules(modules) + line

    def _move_aside(self) -> None:
        """A newer optimizer has taken the path, and this one still steps. Keep the two apart."""
        stem, extension = os.path.splitext(shared := self.path)
        taken, number = {other.path for other in list(_logs)}, 1
        while self.path in taken or not may_append_to(self.path):
            self.path, number = f"{stem}.{number}{extension}", number + 1
        self._displaced = self._started = False
        opened.append(self.path)
        log.warning("two optimizers share the run log %s; the older uses %s", shared, self.path)


_logs: "weakref.WeakSet[RunLog]" = weakref.WeakSet()
opened: list[str] = []  # the path of each log that this process has written to


def _prepare(path: str) -> None:
    """Fail now for a path that can never work, and for a file that is not ours to append to."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "a+b") as file:
            is_a_log = _is_a_log(file)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return
        raise ValueError(f"cannot write the run log {path!r}: {error}") from error
    if not is_a_log:
        raise ValueError(f"{path!r} is not a run log in UTF-8; move it, or choose another run_log")


def may_append_to(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return _is_a_log(file)
    except OSError:
        return not os.path.lexists(path)


def _is_a_log(file: BinaryIO) -> bool:
    """An empty file counts, and so does one that was cut off inside its first line."""
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    head = file.read(min(size, 4096)).removeprefix(codecs.BOM_UTF8).strip()
    if head.startswith(b"{") and _OUR_LINE.search(head):
        return True
    return lines.start(0).encode().startswith(head)


def flush_all() -> None:
    for run_log in list(_logs):
        run_log.flush()


terminating.flushes.append(flush_all)


@atexit.register
def _close_all() -> None:
    for run_log in list(_logs):
        run_log.close()


def _leave_to_the_parent() -> None:
    """A forked child has no writer, and must not write again what its parent will."""
    for run_log in list(_logs):
        run_log._changed = threading.Condition()
        run_log._waiting, run_log._load, run_log._writer = [], 0, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
