"""When to take a snapshot, when to go back, and whether that has helped.

It sees only the rows of the steps, which all ranks share, and touches no tensor. So all ranks give
the same orders for the same steps, even if one of them reads its rows early.

Each rewind is tested: a few steps update nothing, and show how the old weights do on new batches.
If they do better, that may only mean that a stretch of hard batches has ended. So unless the
weights that were left have visibly moved, those get a few new batches too, as a cross-check.
"""

import collections
import dataclasses
import math
from typing import NamedTuple

from guarded.health.level import FEW, WINDOW, Level
from guarded.optim.rewinding.options import Rewind
from guarded.optim.rewinding.rates import Brake, has_risen
from guarded.optim.rewinding.rows import TEST_STEPS, Action, Order, Reason, Row, median_loss
from guarded.optim.rewinding.shelf import Shelf, Shelved

_STEPS_FOR_A_TEST = 250  # so that tests which the weights pass take under 2% of a run
FAR_WORSE = 4.0  # times a harmless rise, or the margin


class _Incident(NamedTuple):
    rewinds: int = 0
    went_to: float = math.inf  # the steps of the snapshot
    went_at: int = 0
    over_at: int = 0  # if it has not come back by then, the next one is another


@dataclasses.dataclass
class _Test:
    reason: Reason
    target: Shelved
    left_in: int  # the slot of the weights that were left
    undo: tuple[_Incident, Brake]
    old: list[Row] = dataclasses.field(default_factory=list)  # the steps on the old weights
    again: list[Row] | None = None  # those of the cross-check, once that has been ordered


class Policy:
    def __init__(self, options: Rewind, brake: Brake, rewinds: int) -> None:
        self._attempts, self.brake, self.rewinds = options.attempts, brake, rewinds
        self.level, self.shelf, self.incident = Level(), Shelf(options.every), _Incident()
        self.test: _Test | None = None
        self.loaded_at = 0  # the steps up to here ran on weights that have been replaced since
        self._latest: collections.deque[Row] = collections.deque(maxlen=FEW)  # none from a test
        self._is_the_data = False  # a test has shown that of the steps that are failing now
        self._harmless: list[float] = []  # for each half of a test that a rise has cost in vain
        self._rows, self._users_load_at = 0, -math.inf

    def read(self, row: Row, due: int) -> Order | None:
        """`due` is when an order that follows from this row can be carried out."""
        self._rows += 1
        if not row.is_held and self.test is None:
            self._latest.append(row)
        if row.steps <= self.loaded_at:
            if self.test is not None and self.test.again is None:
                self.test.reason = max(self.test.reason, row.alarm or Reason.LOSS)
                self._latest += [] if row.is_held else [row]
            return None
        if self.test is not None:
            return self._go_on_testing(self.test, row, due) if row.is_held else None
        if row.alarm is not None:
            self.shelf.on_trial.clear()
            return self.go_back(row.alarm, due)
        return None if row.is_held else self._follow(row, due)

    def snapshot(self, due: int) -> Order | None:
        """If it is time for one."""
        is_failing = bool(self._latest) and self._latest[-1].has_failed
        if (
            self.test is not None
            or 0 < due <= self.loaded_at
            or self.level.steps_above
            or is_failing
        ):
            return None
        slot = self.shelf.plan(due, spares_the_oldest=due <= self.incident.over_at)
        return None if slot is None else Order(due, slot)

    @property
    def has_jumped(self) -> bool:
        """The last loss was far too high. Only more steps, or the weights, can tell why."""
        last = self._latest[-1].loss if self._latest and self.test is None else None
        return bool(self.shelf.trusted) and last is not None and self.level.is_high(last, FAR_WORSE)

    def before_a_save(self, reason: Reason | None, steps: int, due: int) -> Order | None:
        """All rows of so many `steps` have been read, and this rank may have found a `reason`.

        If an order comes back, the next row must have its reason as an alarm. Then it leads the
        other ranks to the same order.
        """
        if self.loaded_at > steps:
            return None
        if self.test is not None and self.test.again is not None:
            return self._keep(self.test, due)
        if reason is None and self.level.steps_above and self.level.is_rising():
            reason = Reason.LOSS
        if reason is Reason.WEIGHT or (reason is not None and self.test is None):
            return self.go_back(reason, due)
        return None

    def go_back(self, reason: Reason, due: int) -> Order | None:
        """None if there is nothing to go back to, or nothing to gain."""
        shelf, undo, losses = self.shelf, (self.incident, self.brake), None
        if not shelf.trusted or not self._is_worth_a_test(reason):
            return None
        incident = self.incident if due <= self.incident.over_at else _Incident()
        if reason is Reason.LOSS:
            while len(self._latest) > 1 and not self.level.is_high(self._latest[0].loss or 0.0):
                self._latest.popleft()  # it is from before the rise
            losses = self._present(), self.level.reference
        shelf.on_trial, self.test, self.loaded_at = {}, None, due
        if incident.rewinds >= self._attempts:
            self.incident = _Incident()
            self.level.begin_again()
            return Order(due, None, shelf.trusted[-1].slot, Action.GIVE_UP, reason, losses)
        earlier = [mark for mark in shelf.trusted if mark.steps < incident.went_to]
        target = earlier[-1] if earlier else shelf.trusted[0]
        if incident.rewinds:
            self.brake = self.brake.harder(self.level.recent_rate, self.level.proven_rate)
        # The same cause takes about as long again to show.
        over_at = due + 2 * (due - max(target.steps, incident.went_at) + WINDOW)
        self.incident = _Incident(incident.rewinds + 1, target.steps, due, over_at)
        self.rewinds += 1
        self.test = _Test(reason, target, shelf.free_slot(incident.rewinds > 0), undo)
        return Order(due, self.test.left_in, target.slot, Action.BACK, reason, losses)

    def _follow(self, row: Row, due: int) -> Order | None:
        """An ordinary step."""
        level = self.level
        self._is_the_data &= not row.is_taken
        self._users_load_at = row.steps if row.follows_a_load else self._users_load_at
        if row.loss is not None:
            level.add(row.steps - 1, row.loss, row.rate)
        if row.steps < self._users_load_at + FEW and level.is_rising():
            self.shelf.clear()  # the user wants these weights, whatever their loss
            level.begin_again(self._present())
        is_back = row.steps < self.incident.over_at and level.is_rising()
        if (level.has_diverged or is_back) and (order := self.go_back(Reason.LOSS, due)):
            return order
        self.shelf.judge(row, level)
        return None

    def _present(self) -> float:
        """The loss of the last steps on the weights that are in question."""
        loss = median_loss(self._latest)
        return math.inf if loss is None else loss

    def _is_worth_a_test(self, reason: Reason) -> bool:
        if reason is Reason.FAILURES:
            return not self._is_the_data
        if reason is Reason.WEIGHT or not self._harmless:
            return True
        has_room = self._rows >= _STEPS_FOR_A_TEST * (len(self._harmless) + 1)
        return has_room or self._present() - self.level.reference > FAR_WORSE * max(self._harmless)

    def _go_on_testing(self, test: _Test, row: Row, due: int) -> Order | None:
        if row.alarm is not None and test.again is not None:
            return self._keep(test, due)
        if row.alarm is Reason.WEIGHT:
            return self.go_back(row.alarm, due)
        (test.old if test.again is None else test.again).append(row)
        if row.steps < self.loaded_at + TEST_STEPS:
            return None
        if test.again is not None:
            self._latest.clear()
            self._latest += test.again
        if not self._are_the_old_better(test):
            return self._go_forward(test, due)
        is_plain = test.reason is Reason.WEIGHT or any(row.blames_the_weights for row in test.old)
        is_plain |= has_risen(self.level.recent_rate, self.level.proven_rate)
        if is_plain or test.again is not None:
            return self._keep(test, due)
        test.again, self.loaded_at = [], due
        return Order(due, None, test.left_in, Action.CROSS_CHECK, test.reason)

    def _are_the_old_better(self, test: _Test) -> bool:
        if test.reason is Reason.FAILURES:
            return not _mostly_fail(test.old) and (test.again is None or _mostly_fail(test.again))
        old, present = median_loss(test.old), self._present()
        if test.reason is Reason.WEIGHT or old is None or math.isinf(present):
            return True
        half = max(present - self.level.reference, self.level.margin) / 2
        # Further back the weights had learnt less, so they need only do as well as they did.
        before = test.target.loss if self.incident.rewinds > 1 else None
        is_as_before = before is not None and old < before + half
        return self.level.is_high(present, 0.5) and (old < present - half or is_as_before)

    def _keep(self, test: _Test, due: int) -> Order | None:
        self.test, shelf = None, self.shelf
        shelf.trusted = [mark for mark in shelf.trusted if mark.steps <= test.target.steps]
        shelf.wait_from(due)
        self.level.begin_again(median_loss(test.old))
        if test.again is None:
            return None
        self.loaded_at = due
        return Order(due, None, test.target.slot, Action.CONFIRM, test.reason)

    def _go_forward(self, test: _Test, due: int) -> Order:
        self.test, losses = None, None
        self.incident, self.brake = test.undo
        self.loaded_at = self.shelf.next_at = due
        if test.reason is Reason.FAILURES:
            self._is_the_data = test.again is None
        elif (old := median_loss(test.old)) is not None:
            losses = old, self._present()
            rise = max((self.level.level or 0.0) - self.level.reference, self.level.margin)
            self._harmless += [max(rise, losses[1] - self.level.reference)] * (1 + bool(test.again))
            self.level.begin_again(losses[1])
        return Order(due, None, test.left_in, Action.FORWARD, test.reason, losses)


def _mostly_fail(rows: list[Row]) -> bool:
    return 2 * sum(row.has_failed for row in rows) >= len(rows)
