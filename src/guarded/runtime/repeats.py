"""Log faults without flooding the log with one that keeps coming back."""

import collections
import logging

from guarded.fault import Fault

log = logging.getLogger("guarded")

_REPEATS_LOGGED = 8  # of one blame; then only each time that the count doubles
_MOST_BLAMES_COUNTED = 1024


class Repeats:
    def __init__(self) -> None:
        self._counts: collections.Counter[object] = collections.Counter()

    def forget(self) -> None:
        self._counts.clear()

    def log(self, opening: str, fault: Fault) -> None:
        if len(self._counts) >= _MOST_BLAMES_COUNTED:
            self.forget()
        blame = fault.phase, fault.op, fault.file, fault.line, fault.tensor
        self._counts[blame] += 1
        count = self._counts[blame]
        if count == 1 or fault.kind == "spike":  # each spike has its own samples and modules
            log.warning("%s: %s", opening, fault)
        elif count <= _REPEATS_LOGGED or count.bit_count() == 1:
            where = f" at {fault.file}:{fault.line}" if fault.file else ""
            headline = str(fault).partition("\n")[0]
            log.warning("%s: %s%s (%d times)", opening, headline, where, count)
