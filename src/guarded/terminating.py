"""Finish our work when SIGTERM ends the process, for which Python runs no exit handlers.

The script's own handler still runs, and a process that has none still dies of the signal.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_PATIENCE = 10.0  # seconds; a device or a disk that hangs must not keep the process alive

# What runs before the process dies, in this order. Only the last may run if the script goes on.
reports: list[Callable[[], None]] = []  # of the verdicts that are still on their way
summaries: list[Callable[[], None]] = []
flushes: list[Callable[[], None]] = []

# Not those of `signal`, which may report a handler that equals the default as the default.
_set_handler, _get_handler = _signal.signal, _signal.getsignal


class _Handler:
    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs if callable(theirs) else signal.SIG_DFL

    def __eq__(self, other: object) -> bool:
        """For a script that asks whether its handler, or none, is set."""
        return self is other or self.theirs == other

    def __call__(self, number: int, frame: Any) -> None:
        if callable(self.theirs):
            _run(flushes)
            self.theirs(number, frame)
        elif _get_handler(signal.SIGTERM) is self:  # else a later handler is passing it on
            _die()


def listen() -> None:
    """Go in front of the present handler. Only the main thread can."""
    theirs = _get_handler(signal.SIGTERM)
    is_needed = not isinstance(theirs, _Handler) and theirs not in (signal.SIG_IGN, None)
    if is_needed and threading.current_thread() is threading.main_thread():
        _set_handler(signal.SIGTERM, _Handler(theirs))


def set_handler(original: Any, signalnum: int, handler: Any) -> Any:
    """In place of `signal.signal`, to stay in front of every handler and unseen."""
    previous = original(signalnum, handler)
    if signalnum == signal.SIGTERM and os.getpid() == _process:
        listen()
    return _theirs(previous)


def get_handler(original: Any, signalnum: int) -> Any:
    """In place of `signal.getsignal`."""
    return _theirs(original(signalnum))


def _theirs(handler: Any) -> Any:
    return handler.theirs if isinstance(handler, _Handler) else handler


def _die() -> None:
    _set_handler(signal.SIGTERM, _signal.SIG_DFL)
    threading.Timer(_PATIENCE, signal.raise_signal, [signal.SIGTERM]).start()
    try:
        _run([*reports, *summaries, *flushes])
    finally:
        signal.raise_signal(signal.SIGTERM)


def _run(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        with contextlib.suppress(Exception):  # the signal may have come in the middle of its work
            callback()


def _leave_to_the_parent() -> None:
    """A pool ends its forked workers with SIGTERM."""
    summaries.clear()
    if isinstance(handler := _get_handler(signal.SIGTERM), _Handler):
        _set_handler(signal.SIGTERM, handler.theirs or _signal.SIG_DFL)


_process = os.getpid()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
