"""Which snapshot lies in which slot, which of them are trusted, and when the next is due."""

from typing import NamedTuple

from guarded.health.level import FEW, WINDOW, Level
from guarded.optim.rewinding.rows import Row, median_loss

SLOTS = 3  # two trusted snapshots, and one that is on trial or holds the present during a test

_FEWEST_TO_TRUST = 5  # steps; by then every rank has told whether its part of a snapshot is finite
_OF_THE_MARGIN = 0.75  # the losses after a trusted snapshot lay within this share of it


class Shelved(NamedTuple):
    slot: int
    steps: int
    is_given: bool  # it holds what the user has started from, so one good step is enough
    loss: float | None = None  # of the steps after it


class Shelf:
    def __init__(self, every: int) -> None:
        self._every = every
        # A trial is over, though its verdicts are late, before the next snapshot needs a slot.
        self._trial_steps = max(_FEWEST_TO_TRUST, min(every, WINDOW) - FEW)
        self.clear()

    def clear(self) -> None:
        self.trusted: list[Shelved] = []  # oldest first
        self.on_trial: dict[Shelved, list[Row]] = {}  # each with the steps that were taken since
        self.next_at, self._is_given = 0, True

    def plan(self, steps: int, spares_the_oldest: bool) -> int | None:
        """The slot for a snapshot after so many steps, if one is due."""
        if steps < self.next_at or (
            self.on_trial and len(self.trusted) + len(self.on_trial) == SLOTS
        ):
            return None
        mark = Shelved(self.free_slot(spares_the_oldest), steps, self._is_given)
        self.on_trial[mark], self._is_given = [], False
        self.wait_from(steps)
        return mark.slot

    def wait_from(self, steps: int) -> None:
        """A young run cannot spare as many steps, so it takes its snapshots sooner."""
        self.next_at = steps + min(self._every, max(WINDOW, steps // 10))

    def free_slot(self, spares_the_oldest: bool) -> int:
        if len(self.trusted) == SLOTS:
            return self.trusted.pop(-1 if spares_the_oldest else 0).slot
        return min(set(range(SLOTS)) - {mark.slot for mark in (*self.trusted, *self.on_trial)})

    def judge(self, row: Row, level: Level) -> None:
        for mark, since in list(self.on_trial.items()):
            if row.steps <= mark.steps:
                continue
            if mark.is_given:
                del self.on_trial[mark]
                self.trusted += [] if row.has_failed else [mark._replace(loss=row.loss)]
                continue
            since += [row] if row.is_taken else []
            if len(since) < self._trial_steps:
                continue
            if (loss := median_loss(since)) is None or level.first is not None:
                del self.on_trial[mark]
                if loss is None or not level.is_high(loss, _OF_THE_MARGIN):
                    self.trusted.append(mark._replace(loss=loss))

    def forget_the_given(self) -> None:
        self.trusted = [mark for mark in self.trusted if not mark.is_given]
        self.on_trial = {mark: rows for mark, rows in self.on_trial.items() if not mark.is_given}
