"""Write run logs. The training loop puts records in a queue, and one thread takes them to disk."""

import atexit
import codecs
import contextlib
import errno
import logging
import os
import queue
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from guarded import terminating
from guarded.fault import Fault
from guarded.files import disk
from guarded.files.runlog import lines
from guarded.ranks import current_rank

log = logging.getLogger("guarded")

_INTERVAL = 1.0  # seconds between writes, and so the most that a killed process loses
_PATIENCE = 2.0  # a disk that takes longer over one write is taken to hang
_LAST_PATIENCE = 30.0  # the same, for a flush
_CAPACITY = 4096  # records waiting to be written
# The start of a run, or a step, for a log whose first lines were cut away.
_OUR_LINE = re.compile(
    rb'^\{"type": ?"(start", ?"format": ?"guarded\.runlog"|step", ?"step":.*"clip":.*"norms":)',
    re.M,
)


class _Queued(NamedTuple):
    run_log: "RunLog"
    line: Callable[[], str]  # formatting is left to the writer's thread
    modules: tuple[str, ...] | None = None  # the names for a step's norms


class RunLog:
    """Appends to `path`, or on rank N > 0 to the same name with `.rankN` before the extension.

    Only the constructor raises. What cannot be written later is counted, and the count is logged.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._rank = current_rank()
        self.path = lines.path_of_rank(disk.file_path("run_log", path), self._rank)
        self.dropped = 0  # records that found the queue full; only the training loop adds to it
        self._dropped_told = 0  # how many of those a `lost` record has counted
        self._unwritten = 0  # records whose write has failed since the last good one
        self._started = self._failing = self._displaced = self._ended = False
        self._modules: tuple[str, ...] | None = None  # as the file last named them
        flush_all()
        for other in list(_logs):
            other._displaced |= other.path == self.path
        _prepare(self.path)
        self.write([])
        _logs.append(self)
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
        pace: lines.Pace | None = None,
    ) -> None:
        terminating.listen()  # the script may have set a handler since
        line = partial(lines.step, step, loss, norm, clip, skipped, tuple(norms), pace)
        _writer.put(_Queued(self, line, modules))

    def health(self, step: int, figures: Mapping[tuple[str, str], float]) -> None:
        _writer.put(_Queued(self, partial(lines.health, step, figures)))

    def fault(self, fault: Fault) -> None:
        _writer.put(_Queued(self, partial(lines.fault, fault)), urgent=True)

    def alert(self, fields: Mapping[str, Any], report: str) -> None:
        _writer.put(_Queued(self, partial(lines.alert, fields, report, self._rank)), urgent=True)

    def rewind(self, fields: Mapping[str, Any], report: str) -> None:
        _writer.put(_Queued(self, partial(lines.rewind, fields, report, self._rank)), urgent=True)

    def end(self, how: str, error: BaseException | None) -> None:
        """Only the first call counts. A log that was deleted or handed on is left alone."""
        if not (self._ended or self._displaced) and os.path.exists(self.path):
            self._ended = True
            _writer.put(_Queued(self, partial(lines.end, how, error)), urgent=True)

    def flush(self) -> None:
        """Wait until everything so far is in the file."""
        flush_all()

    def write(self, records: Sequence[_Queued]) -> None:
        dropped = self.dropped
        try:
            if self._displaced:
                self._move_aside()
            self._append(records, lost=self._unwritten + dropped - self._dropped_told)
        except Exception as error:
            if not self._failing:
                log.warning("cannot write the run log %s (%s); training goes on", self.path, error)
            self._failing, self._modules = True, None
            self._unwritten += len(records)
        else:
            self._started, self._failing = True, False
            self._unwritten, self._dropped_told = 0, dropped

    def _append(self, records: Sequence[_Queued], lost: int) -> None:
        # Opened for each write, so that a log that was moved or deleted starts again.
        with open(self.path, "a+b", buffering=0) as file:
            if not _is_a_log(file):  # another file has been put in its place
                raise ValueError("it is not a run log")
            size, text = os.fstat(file.fileno()).st_size, []
            if size:
                file.seek(size - 1)
                text += [] if file.read(1) == b"\n" else ["\n"]
            if not (size and self._started):
                text.append(lines.start(self._rank))
                self._modules = None
            text += [lines.lost(lost)] if lost else []
            for _, line, modules in records:
                if modules is not None and modules != self._modules:
                    text.append(lines.modules(modules))
                    self._modules = modules
                text.append(line())
            rest = memoryview("".join(text).encode())
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(size)  # leave no half line
                raise

    def _move_aside(self) -> None:
        """A newer optimizer has taken the path, and this one still steps. Keep the two apart."""
        stem, extension = os.path.splitext(shared := self.path)
        taken, number = {other.path for other in list(_logs)}, 1
        while self.path in taken or not may_append_to(self.path):
            self.path, number = f"{stem}.{number}{extension}", number + 1
        self._displaced = self._started = False
        opened.append(self.path)
        log.warning("two optimizers share the run log %s; the older uses %s", shared, self.path)


class _Writer:
    """The thread that writes all run logs of a process.

    It uses `SimpleQueue`, which stays safe when the handler of SIGTERM interrupts a `put`.
    """

    def __init__(self) -> None:
        self._records: queue.SimpleQueue[_Queued] = queue.SimpleQueue()
        # Each asks for a write at once, and is set when that is done.
        self._requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._hangs = self._exiting = False

    def put(self, record: _Queued, urgent: bool = False) -> None:
        if self._records.qsize() >= _CAPACITY and not self._hangs:
            self.flush(_PATIENCE)
        # When the disk hangs, faults and alerts get room that steps are refused.
        if self._records.qsize() >= (2 * _CAPACITY if urgent else _CAPACITY):
            record.run_log.dropped += 1
            return
        self._records.put(record)
        if self._thread is None:
            self._start()
        if self._exiting and not self._hangs:
            self.flush(_LAST_PATIENCE)
        elif urgent or self._records.qsize() == _CAPACITY // 2:
            self._requests.put(threading.Event())

    def flush(self, seconds: float) -> None:
        if self._thread is None:
            self._write_records()
        else:
            self._requests.put(done := threading.Event())
            self._hangs = not done.wait(seconds)

    def close(self) -> None:
        """Flush now, and after each record that a later exit handler adds."""
        self._exiting = True
        self.flush(_LAST_PATIENCE)

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="guarded run log", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # the interpreter is shutting down, so `flush` writes by itself
            self._thread = None

    def _run(self) -> None:
        while True:
            try:
                request = self._requests.get(timeout=_INTERVAL)
            except queue.Empty:
                request = threading.Event()
            self._write_records()
            self._hangs = False
            request.set()

    def _write_records(self) -> None:
        by_log = defaultdict(list)
        for _ in range(self._records.qsize()):
            record = self._records.get()
            by_log[record.run_log].append(record)
        for run_log, records in by_log.items():
            run_log.write(records)


_writer = _Writer()
_logs: list[RunLog] = []  # they outlive their optimizers, to tell how the process ended
opened: list[str] = []  # the path of each log that this process has written to


def flush_all() -> None:
    _writer.flush(_LAST_PATIENCE)


def end_all(how: str, error: BaseException | None = None) -> None:
    for run_log in list(_logs):
        run_log.end(how, error)


def _end_at_exit() -> None:
    # At a prompt or in a notebook, the last error did not end the process.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    end_all("exit" if error is None else "error", error)
    _writer.close()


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


def _leave_to_the_parent() -> None:
    """A forked child has no writer's thread, and must not write again what its parent will."""
    global _writer
    _writer = _Writer()
    _logs.clear()


terminating.flushes.append(flush_all)
terminating.reports.append(partial(end_all, "sigterm"))
atexit.register(_end_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
