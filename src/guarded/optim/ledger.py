"""The host's side of a protected optimizer: its open batches, and its steps until they are read."""

import collections
import dataclasses
import logging
import math
import weakref
from collections.abc import Iterator

from torch.optim import Optimizer

from guarded.fault import Fault, NonFiniteError
from guarded.optim import explaining
from guarded.optim.decisions import Decision
from guarded.optim.ownership import Holdings
from guarded.optim.settings import Settings
from guarded.records.record import Batch
from guarded.runlog.writing import RunLog
from guarded.runtime import pending

log = logging.getLogger("guarded")

# Ranks read a shared verdict this many steps after it was made, so that all act at the same step.
_LAG, _LAG_ON_CPU = 2, 0
_MOST_UNREAD = 256  # past this many steps, the oldest is waited for
_REPEATS_LOGGED = 8  # of one blame; then only each time that the count doubles
_MOST_BLAMES_COUNTED = 1024

_stepped_on: "weakref.WeakSet[Batch]" = weakref.WeakSet()  # by any optimizer


class Ledger:
    def __init__(self, optimizer: Optimizer, holdings: Holdings, settings: Settings) -> None:
        self._optimizer, self._holdings, self._settings = optimizer, holdings, settings
        self._run_log = None if settings.run_log is None else RunLog(settings.run_log)
        self._open: list[Batch] = []
        self.unread: collections.deque[tuple[int, Decision]] = collections.deque()
        self.last_read: tuple[int, Decision] | None = None
        self.last_fault: Fault | None = None
        self.faults_seen = self.faults_in_a_row = 0
        self._repeats: collections.Counter[object] = collections.Counter()
        self._columns: tuple[object, tuple[str, ...], dict[int, int]] = (None, (), {})
        pending.add_owner(self)

    def adopt(self, batch: Batch) -> bool:
        had_the_last = bool(self._open) and self._open[-1] is pending.newest()
        if not self._holdings.take_part_in(batch, had_the_last):
            return False
        if batch.backward and not batch.accumulates:
            # The gradients were cleared, so what another optimizer has stepped on is gone.
            self._give_back([b for b in self._open if b in _stepped_on])
        self._open = [*(b for b in self._open if b.owners), batch]
        return True

    def take(self) -> list[Batch]:
        """The batches of this step. A forward that has had no backward was an evaluation."""
        self._give_back([batch for batch in self._open if not pending.counts(batch)])
        batches, self._open = [batch for batch in self._open if batch.owners], []
        _stepped_on.update(batches)
        return batches

    def discard(self) -> None:
        """The gradients so far were thrown away, so their faults are the backend's again."""
        self._give_back([batch for batch in self._open if pending.had_backward(batch)])

    def settle(self, wait: bool) -> None:
        """Report the steps whose verdicts are here, or due."""
        while self.unread and (wait or self._is_due()):
            fault = self._read()
            if fault is None:
                continue
            if self._settings.on_fault == "raise":
                raise NonFiniteError(fault)
            limit = self._settings.max_skips
            if limit is not None and self.faults_in_a_row > limit:
                note = "note", f"{self.faults_in_a_row} bad steps in a row; max_skips is {limit}"
                self.faults_in_a_row = 0
                raise NonFiniteError(dataclasses.replace(fault, details=(*fault.details, note)))
            self._announce(fault)

    def remaining_faults(self) -> Iterator[Fault]:
        while self.unread:
            if (fault := self._read()) is not None:
                if self._settings.on_fault == "raise":
                    yield fault
                else:
                    self._announce(fault)

    def forget(self) -> None:
        if self.unread:
            self.last_read = self.unread[-1]
            self.faults_seen = int(self.last_read[1].outcome().faults)
            self.last_read[1].batches = []
        self.unread.clear()
        self._repeats.clear()
        self._open, self.last_fault, self.faults_in_a_row = [], None, 0

    def _give_back(self, batches: list[Batch]) -> None:
        for batch in batches:
            pending.disown(batch, self)
        self._open = [batch for batch in self._open if batch not in batches]

    def _is_due(self) -> bool:
        _, decision = self.unread[0]
        if decision.group is not None:
            return len(self.unread) > (_LAG_ON_CPU if decision.skip.is_cpu else _LAG)
        return len(self.unread) > _MOST_UNREAD or decision.verdict.arrived()

    def _read(self) -> Fault | None:
        number, decision = self.last_read = self.unread.popleft()
        outcome, batches, fault = decision.outcome(), decision.batches, None
        self.faults_seen = int(outcome.faults)
        if outcome.bad:
            fault = explaining.explain(decision, number, self._names(batches))
            for batch in batches:
                pending.withdraw(batch, self)
        else:
            self.faults_in_a_row = 0
            judged = self._holdings.ids
            for batch in batches:
                for run in batch.runs if batch.backward else ():
                    run.excused = run.excused | judged if run.excused else judged
                pending.disown(batch, self)
        if self._run_log is not None:
            self._write(self._run_log, number, decision, fault)
        decision.batches = []
        if fault is not None:
            self.last_fault = fault
            self.faults_in_a_row += 1
        return fault

    def _names(self, batches: list[Batch]) -> dict[int, str]:
        return explaining.parameter_names(self._optimizer, self._settings.model, batches)

    def _announce(self, fault: Fault) -> None:
        if len(self._repeats) >= _MOST_BLAMES_COUNTED:
            self._repeats.clear()
        blame = fault.phase, fault.op, fault.file, fault.line, fault.tensor
        self._repeats[blame] += 1
        count = self._repeats[blame]
        if count == 1:
            log.warning("Skipped step %d: %s", fault.step, fault)
        elif count <= _REPEATS_LOGGED or count.bit_count() == 1:
            where = f" at {fault.file}:{fault.line}" if fault.file else ""
            headline = str(fault).partition("\n")[0]
            log.warning("Skipped step %d: %s%s (%d times)", fault.step, headline, where, count)

    def _write(self, run_log: RunLog, number: int, decision: Decision, fault: Fault | None) -> None:
        parameters, outcome = self._holdings.parameters, decision.outcome()
        if self._columns[0] is not parameters:
            owners = explaining.modules_of(parameters, self._names(decision.batches))
            places = {name: i for i, name in enumerate(dict.fromkeys(owners.values()))}
            self._columns = parameters, tuple(places), {k: places[v] for k, v in owners.items()}
        _, modules, columns = self._columns
        totals = [0.0] * len(modules)
        for parameter, norm in zip(decision.parameters, decision.norms(), strict=True):
            if (column := columns.get(id(parameter))) is not None:
                totals[column] = math.hypot(totals[column], norm)
        run_log.step(
            number,
            loss=explaining.mean_loss(decision.batches),
            norm=outcome.norm,
            clip=outcome.clip,
            skipped=bool(outcome.skip),
            modules=modules,
            norms=totals,
        )
        if fault is not None:
            run_log.fault(fault)
