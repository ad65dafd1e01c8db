"""Finish our work when SIGTERM ends the process, for which Python runs no exit handlers.

The script's own handler still runs, and a process that has none still dies of the signal.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

_PATIENCE = 10.0  # seconds; a device or a disk that hangs must not keep the process alive
_MAIN_THREADS_TURN = 1.0  # seconds

# What runs before the process dies, in this order. If the script has a handler, only `flushes` run.
reports: list[Callable[[], None]] = []  # of the verdicts that are still on their way
summaries: list[Callable[[], None]] = []
flushes: list[Callable[[], None]] = []

# The functions of `signal` would turn our `_Default` into `SIG_DFL`.
_set_handler, _get_handler = _signal.signal, _signal.getsignal


class _InFront:
    """Flushes our files and then calls the script's own handler, to which it compares equal."""

    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    def __eq__(self, other: object) -> bool:
        return bool(self is other or self.theirs == other)

    def __call__(self, number: int, frame: Any) -> None:
        _run(flushes)
        self.theirs(number, frame)


class _Default(int):
    """As the number 0, it is `SIG_DFL` to a script that asks `signal` what is set."""

    theirs = signal.SIG_DFL

    def __call__(self, number: int, frame: Any) -> None:
        _die()


_default, _dying = _Default(signal.SIG_DFL), threading.Lock()
_wakeup: list[socket.socket] = []


def listen() -> None:
    """Go in front of the present handler. Only the main thread can."""
    theirs = _get_handler(signal.SIGTERM)
    if isinstance(theirs, _InFront | _Default) or theirs in (signal.SIG_IGN, None):
        return
    if not callable(theirs) and os.getpid() == 1:
        return  # a container's first process ignores a signal that it has no handler for
    if threading.current_thread() is threading.main_thread():
        _set_handler(signal.SIGTERM, _InFront(theirs) if callable(theirs) else _default)
        if not (callable(theirs) or _wakeup):
            _start_watching()


def _start_watching() -> None:
    """Python runs no handler while the main thread is stuck in a collective, but it does write to
    the wake-up socket. So a thread stands in, unless an event loop has that socket already."""
    _wakeup.extend(socket.socketpair())
    reader, writer = _wakeup
    writer.setblocking(False)
    if (previous := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(previous)
        return

    def watch() -> None:
        while received := reader.recv(1):
            if received[0] == signal.SIGTERM and _get_handler(signal.SIGTERM) is _default:
                time.sleep(_MAIN_THREADS_TURN)
                if _get_handler(signal.SIGTERM) is _default:
                    _die()

    threading.Thread(target=watch, name="guarded SIGTERM", daemon=True).start()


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
    return handler.theirs if isinstance(handler, _InFront | _Default) else handler


def _die() -> None:
    with _dying:  # the other thread waits here for the end
        # `signal.signal` works only in the main thread.
        ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_DFL)))
        threading.Timer(_PATIENCE, signal.raise_signal, [signal.SIGTERM]).start()
        try:
            _run([*flushes, *reports, *summaries, *flushes])
        finally:
            signal.raise_signal(signal.SIGTERM)


def _run(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        with contextlib.suppress(Exception):  # the signal may have come in the middle of its work
            callback()


def _leave_to_the_parent() -> None:
    """A pool ends its forked workers with SIGTERM."""
    summaries.clear()
    if isinstance(handler := _get_handler(signal.SIGTERM), _InFront | _Default):
        _set_handler(signal.SIGTERM, handler.theirs or _signal.SIG_DFL)
    if _wakeup and (previous := signal.set_wakeup_fd(-1)) != _wakeup[1].fileno():
        signal.set_wakeup_fd(previous)
    _wakeup.clear()


_process = os.getpid()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
