"""Set code that runs under a tracer apart from the compiler and from what goes on around it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from guarded.compiler import dispatch

_Found = TypeVar("_Found")

_lock = threading.Lock()
_process_wide = contextlib.ExitStack()
_sessions = 0


def apart(find: Callable[[], _Found]) -> _Found:
    """Run on a new thread, which is inside no backward, mode, autocast or transform."""
    outcome: list[Any] = []

    def work() -> None:
        try:
            # The device's own autograd thread may be the one that waits for this one.
            with torch.autograd.set_multithreading_enabled(False):
                outcome.append(find())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=work, name="guarded-replay")
    thread.start()
    thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]  # type: ignore[no-any-return]


@contextlib.contextmanager
def compilation_off() -> Iterator[None]:
    """Dynamo would skip each frame that it meets under a dispatch mode, for good.

    The switch is one for all threads, so the first to enter sets it and the last resets it.
    """
    global _sessions
    with _lock:
        if not _sessions:
            _process_wide.enter_context(torch.compiler.set_stance("force_eager"))
            _process_wide.enter_context(dispatch.without_global_hook_warning())
        _sessions += 1
    try:
        yield
    finally:
        with _lock:
            _sessions -= 1
            if not _sessions:
                _process_wide.close()
