"""Progress on standard error, for work that turns out to be long."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

_QUIET_FOR = 1.0  # seconds
_BETWEEN_LINES = 10.0  # where a line cannot be overwritten


@contextlib.contextmanager
def progress(what: str, quiet: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yields `report(done, total)`. Until that is called, only the time is shown."""
    share, finished, began = "", threading.Event(), time.monotonic()
    terminal = sys.stderr.isatty()

    def report(done: int, total: int) -> None:
        nonlocal share
        share = f"{100 * done // total}%, "

    def keep_showing() -> None:
        pause, line = _QUIET_FOR, ""
        while not finished.wait(pause):
            line = f"guarded: {what}: {share}{time.monotonic() - began:.0f} s"
            print(line, end="\r" if terminal else "\n", file=sys.stderr, flush=True)
            pause = 0.2 if terminal else _BETWEEN_LINES
        if terminal and line:
            print(" " * len(line), end="\r", file=sys.stderr, flush=True)

    shower = threading.Thread(target=(lambda: None) if quiet else keep_showing, daemon=True)
    shower.start()
    try:
        yield report
    finally:
        finished.set()
        shower.join()
