"""When to take a snapshot, when to go back, and whether that has helped.

It sees only the rows of the steps, which all ranks share, and touches no tensor. So all ranks give
the same orders for the same steps, even if one of them reads its rows early.
"""

import dataclasses
import enum
import math
import statistics
from typing import NamedTuple

from guarded.health.level import FEW, WINDOW, Level
from guarded.optim.rewinding.options import Rewind
from guarded.optim.rewinding.rates import Brake

SLOTS = 3  # two trusted snapshots, and one that is on trial or holds the present during a test
TEST_STEPS = 4

_FEWEST_TO_TRUST = 5  # steps; by then every rank has told whether its part of a snapshot is finite
_OF_THE_MARGIN = 0.75  # the losses after a trusted snapshot lay within this share of it
_STEPS_FOR_A_TEST = 250  # so that tests which the weights pass take under 2% of a run
_FAR_WORSE = 4.0  # a rise of so many times the last harmless one is tested at once


class Reason(enum.IntEnum):
    """From the least certain to the most."""

    LOSS = 1
    FAILURES = 2
    WEIGHT = 3


class Action(enum.Enum):
    BACK = "back"
    FORWARD = "forward"
    GIVE_UP = "give_up"


class Row(NamedTuple):
    """What is known of one step."""

    steps: int  # so far, with this one
    loss: float | None  # if it is known and finite
    rate: float  # the learning rate in effect
    is_taken: bool
    has_failed: bool  # and not by the overflow of a loss scale alone
    is_held: bool  # it was not allowed to update
    alarm: Reason | None  # that some rank has raised


class Order(NamedTuple):
    """To be carried out once `due` steps have been taken: first the save, then the load."""

    due: int
    save: int | None  # the slots
    load: int | None = None
    action: Action | None = None
    reason: Reason = Reason.LOSS
    losses: tuple[float, float] | None = None  # the one that has led to it, and what that should be


class _Mark(NamedTuple):
    slot: int
    steps: int
    loss: float = -math.inf  # of the steps after it


class _Incident(NamedTuple):
    rewinds: int = 0
    went_to: float = math.inf  # the steps of the snapshot
    went_at: int = 0
    over_at: int = 0  # if it has not come back by then, the next one is another


@dataclasses.dataclass
class _Test:
    """The first steps after a rewind, which try the old weights on new batches."""

    order: Order
    reason: Reason
    expected: float  # the loss that the old weights had
    present: list[float]  # the last losses of the weights that were left
    undo: tuple[_Incident, Brake]
    rows: list[Row] = dataclasses.field(default_factory=list)


class Policy:
    def __init__(self, options: Rewind, brake: Brake, rewinds: int) -> None:
        self._options, self.brake, self.rewinds = options, brake, rewinds
        self.level = Level()
        self.incident = _Incident()
        self.test: _Test | None = None
        self.loaded_at = 0  # the steps up to here ran on weights that have been replaced since
        self._trusted: list[_Mark] = []  # oldest first
        self._on_trial: dict[_Mark, list[Row]] = {}  # each with the steps that were taken since
        self._is_failing = False
        self._next_snapshot = 0
        self._latest: list[float] = []  # losses
        self._is_the_data = False  # a test has shown that of the steps that are failing now
        self._harmless: list[float] = []  # the rises of the loss that were the data's
        self._rows = 0
        # A trial is over, though its verdicts are late, before the next snapshot needs a slot.
        self._trial_steps = max(_FEWEST_TO_TRUST, min(options.every, WINDOW) - FEW)

    def read(self, row: Row, due: int) -> Order | None:
        """`due` is when an order that follows from this row can be carried out."""
        self._rows += 1
        if row.loss is not None and not row.is_held:
            self._latest[:] = [*self._latest[1 - FEW :], row.loss]
        if row.steps <= self.loaded_at:
            if self.test is not None:
                self.test.reason = max(self.test.reason, row.alarm or Reason.LOSS)
                self.test.present = self._latest[:]
            return None
        if self.test is not None and not (row.is_held and row.alarm is Reason.WEIGHT):
            return self._go_on_testing(self.test, row, due)
        if row.alarm is not None:
            self._on_trial.clear()
            return self.go_back(row.alarm, due)
        if row.is_held:
            return None
        self._is_the_data &= not row.is_taken
        if row.loss is not None:
            self.level.add(row.steps - 1, row.loss, row.rate)
        is_back = row.steps < self.incident.over_at and self.level.is_rising
        if (self.level.has_diverged or is_back) and (order := self.go_back(Reason.LOSS, due)):
            return order
        self._judge_snapshots(row)
        self._is_failing = row.has_failed
        return None

    def snapshot(self, due: int) -> Order | None:
        """If it is time for one."""
        if due < self._next_snapshot or due <= self.loaded_at or self.test is not None:
            return None
        has_room = len(self._trusted) + len(self._on_trial) < SLOTS or not self._on_trial
        if self.level.steps_above or self._is_failing or not has_room:
            return None
        mark = _Mark(self._free_slot(due), due)
        self._on_trial[mark], self._next_snapshot = [], self._after(due)
        return Order(due, mark.slot)

    def go_back(self, reason: Reason, due: int) -> Order | None:
        """None if there is nothing to go back to, or nothing to gain."""
        if not self._trusted or not self._is_worth_a_test(reason):
            return None
        undo = self.incident, self.brake
        if due > self.incident.over_at:
            self.incident = _Incident()
        losses = None
        if reason is Reason.LOSS:
            losses = statistics.median(self._latest), self.level.reference
        self._on_trial, self.test, self.loaded_at = {}, None, due
        if self.incident.rewinds >= self._options.attempts:
            self.incident = _Incident()
            self.level.begin_again()
            return Order(due, None, self._trusted[-1].slot, Action.GIVE_UP, reason, losses)
        earlier = [mark for mark in self._trusted if mark.steps < self.incident.went_to]
        target = earlier[-1] if earlier else self._trusted[0]
        if self.incident.rewinds:
            self.brake = self.brake.harder(self.level.recent_rate, self.level.proven_rate)
        order = Order(due, self._free_slot(due), target.slot, Action.BACK, reason, losses)
        # The same cause takes about as long again to show.
        over_at = due + 2 * (due - max(target.steps, self.incident.went_at) + WINDOW)
        self.incident = _Incident(self.incident.rewinds + 1, target.steps, due, over_at)
        self.rewinds += 1
        self.test = _Test(order, reason, target.loss, self._latest[:], undo)
        return order

    def _is_worth_a_test(self, reason: Reason) -> bool:
        if reason is Reason.FAILURES:
            return not self._is_the_data
        if reason is Reason.WEIGHT or not self._harmless:
            return True
        rise = statistics.median(self._latest) - self.level.reference
        has_room = self._rows >= _STEPS_FOR_A_TEST * (len(self._harmless) + 1)
        return has_room or rise > _FAR_WORSE * max(self._harmless)

    def _go_on_testing(self, test: _Test, row: Row, due: int) -> Order | None:
        test.rows += [row] if row.is_held else []
        if row.steps < test.order.due + TEST_STEPS or not test.rows:
            return None
        self.test, losses = None, [row.loss for row in test.rows if row.loss is not None]
        old = statistics.median(losses) if losses else None
        if test.reason is Reason.FAILURES and all(row.has_failed for row in test.rows):
            self._is_the_data = True
            return self._go_forward(test, due, None)
        if test.reason is Reason.LOSS and old is not None:
            present = statistics.median(test.present)
            rise = max(present - self.level.reference, self.level.margin)
            # Further back the weights had learnt less, so they need only do as well as they did.
            is_as_before = self.incident.rewinds > 1 and old < test.expected + rise / 2
            if old > present - rise / 2 and not (is_as_before and self.level.is_high(present)):
                self.level.tolerance = max(self._harmless, default=0.0)
                self._harmless.append(rise)
                self.level.begin_again(present)
                return self._go_forward(test, due, (old, present))
        self._trusted = [mark for mark in self._trusted if mark.steps <= self.incident.went_to]
        self.level.begin_again(old)
        self._next_snapshot = self._after(row.steps)
        return None

    def _go_forward(self, test: _Test, due: int, losses: tuple[float, float] | None) -> Order:
        self.incident, self.brake = test.undo
        self.loaded_at = self._next_snapshot = due
        return Order(due, None, test.order.save, Action.FORWARD, test.reason, losses)

    def _judge_snapshots(self, row: Row) -> None:
        for mark, since in list(self._on_trial.items()):
            if row.steps == mark.steps and not row.is_taken:
                del self._on_trial[mark]  # the optimizer may have had no state yet
            elif row.steps > mark.steps and row.is_taken:
                since.append(row)
            if len(since) >= self._trial_steps:
                losses = [row.loss for row in self._on_trial.pop(mark) if row.loss is not None]
                loss = statistics.median(losses) if losses else -math.inf
                if not self.level.is_high(loss, _OF_THE_MARGIN):
                    self._trusted.append(mark._replace(loss=loss))

    def _after(self, steps: int) -> int:
        """The next snapshot. A young run cannot spare as many steps, so it takes them sooner."""
        return steps + min(self._options.every, max(WINDOW, steps // 10))

    def _free_slot(self, due: int) -> int:
        """While an incident may come back, the oldest snapshot is the most precious."""
        if len(self._trusted) == SLOTS:
            return self._trusted.pop(-1 if due <= self.incident.over_at else 0).slot
        return min(set(range(SLOTS)) - {mark.slot for mark in (*self._trusted, *self._on_trial)})
