"""When a protected run cannot go on. All ranks count the same rows, so they end together."""

import collections

from guarded.blame.finding import Finding, describe, with_rows
from guarded.fault import Fault, kind_of
from guarded.health.alerts import SKIP_RATE, Alert
from guarded.optim.decisions import Outcome

_WINDOW = 100  # steps, over which the share of skipped ones is taken
_MOST, _RECOVERED = 0.5, 0.4  # of them
_FAILURES_AT_A_CHECK, _LONG = 3, 10


class Limits:
    def __init__(self, start: Outcome) -> None:
        self.faults_in_a_row = int(start.in_a_row)
        self._failures: list[Fault] = []  # of those, the last that the weights may have caused
        self._counts = collections.deque([(start.steps, start.skipped)])  # over the window
        self._rate = 0.0
        self._high_since: float | None = None  # the step of the alert

    def count(self, outcome: Outcome) -> Alert | None:
        """Take a step's row. A captured step's rows may have gaps, so the totals are compared."""
        if not outcome.in_a_row:
            self.forgive()
        counts = self._counts
        counts.append((outcome.steps, outcome.skipped))
        while counts[1][0] <= outcome.steps - _WINDOW:
            counts.popleft()
        self._rate = (outcome.skipped - counts[0][1]) / max(_WINDOW, outcome.steps - counts[0][0])
        if self._rate <= _RECOVERED:
            self._high_since = None
        elif self._rate > _MOST and self._high_since is None:
            self._high_since = outcome.steps
            rows = (("next", "if it stays so, the run ends as it does at max_skips"),)
            return Alert("", SKIP_RATE, int(outcome.steps) - 1, self._rate, rows)
        return None

    def add(self, fault: Fault, may_be_the_weights: bool) -> None:
        self.faults_in_a_row += 1
        if may_be_the_weights:
            self._failures = [*self._failures, fault][-_FAILURES_AT_A_CHECK:]

    @property
    def has_failed_for_long(self) -> bool:
        """Where `max_skips` is high, a rewind need not wait for it."""
        return self.faults_in_a_row > _LONG

    @property
    def may_be_past_saving(self) -> bool:
        return len(self._failures) >= _FAILURES_AT_A_CHECK

    def forgive(self) -> None:
        """A step was good, or a rewind replaces the weights on which steps have failed."""
        self.faults_in_a_row, self._failures = 0, []

    def ending(self, outcome: Outcome, fault: Fault | None, max_skips: int | None) -> Fault | None:
        """What to raise after this step, if anything. An overflow of a loss scale has no fault."""
        if max_skips is None or not outcome.in_a_row:
            return None
        if fault is not None and self.faults_in_a_row > max_skips:
            note = f"{self.faults_in_a_row} bad steps in a row; max_skips is {max_skips}"
            self.faults_in_a_row = 0
            return with_rows(fault, ("note", note))
        # A burst that max_skips allows must not end the run.
        if self._high_since is None or self._rate <= _MOST:
            return None
        if (lasted := int(outcome.steps - self._high_since)) < max(_WINDOW, 2 * max_skips):
            return None
        self._high_since = None
        why = "the gradients overflow, and no loss scale has cured that"
        number = int(outcome.steps) - 1
        fault = fault or describe(Finding("backward", kind_of(outcome.norm), why=why), number)
        note = f"most steps have been skipped for {lasted} steps, {self._rate:.0%} of the latest"
        return with_rows(fault, ("note", f"{note}; max_skips=None would go on"))

    def reason_not_to_save(self, max_skips: int | None) -> Fault | None:
        if max_skips is None or not self.may_be_past_saving:
            return None
        note = (
            f"the last {_FAILURES_AT_A_CHECK} steps or more have failed, and nothing shows that "
            "the data is to blame. These weights may be past saving: keep the earlier checkpoint"
        )
        return with_rows(self._failures[-1], ("note", note))
