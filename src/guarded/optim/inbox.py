"""The steps of a protected optimizer that are decided but not read, and when to read each."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import torch

from guarded.devices import LAZY_DEVICES
from guarded.files.runlog.lines import Pace
from guarded.optim.decisions import Decision
from guarded.optim.evidence import Flag
from guarded.records.verdict import Verdict, reads_at_once
from guarded.runtime import capture

# Ranks read a shared verdict this many steps after it was made, so that all act at the same step.
LAG = 2
_MOST_UNREAD = 256  # past this many steps, the oldest is waited for


def lag_on(device: torch.device) -> int:
    return 0 if reads_at_once(device) else LAG


class Inbox(collections.deque[Decision]):
    """Oldest first."""

    def __init__(self) -> None:
        super().__init__()
        self.tapes: list[tuple[capture.Tape, Decision]] = []  # of captured steps

    def add_captured(self, decision: Decision) -> None:
        """Its replays run none of our code, so they write their rows to a tape."""
        row = decision.ruling.row
        is_reported = row[Flag.SUSPECT] > 0
        if decision.patience:
            is_reported |= (row[-1] > 0) & (row[-1] <= decision.patience)
        self.tapes.append((capture.Tape(row, is_reported), decision))

    def collect(self, wait: bool, pace: Pace) -> None:
        """Each new row that a replay of a captured step has left becomes a step to read."""
        replays = [
            dataclasses.replace(decision, verdict=Verdict.of(row), pace=pace)
            for tape, decision in self.tapes
            for _, row in tape.collect(wait, in_step=bool(decision.members))
        ]
        self.extend(sorted(replays, key=lambda step: step.outcome().steps))

    def is_the_oldest_due(self) -> bool:
        oldest = self[0]
        if oldest.ruling.row.device.type in LAZY_DEVICES:  # it was computed when its step ended
            return len(self) > 1
        if (oldest.members or oldest.joins) and not oldest.captured:
            return len(self) > lag_on(oldest.ruling.row.device)
        return len(self) > _MOST_UNREAD or oldest.verdict.arrived()

    def arrived(self) -> Iterator[Decision]:
        """From the oldest on, up to the first that is still on its way or was replayed."""
        return itertools.takewhile(lambda s: s.verdict.arrived() and not s.captured, self)

    def newest_arrived(self) -> Decision | None:
        return next((step for step in reversed(self) if step.verdict.arrived()), None)
