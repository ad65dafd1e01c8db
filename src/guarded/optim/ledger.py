"""The host's side of a protected optimizer: its steps, from their decision until they are read."""

import collections
import dataclasses
import logging
import math
import operator
import threading
from collections.abc import Iterator

from torch.optim import Optimizer

from guarded.blame.finding import with_rows
from guarded.fault import Fault, NonFiniteError
from guarded.optim import explaining
from guarded.optim.decisions import Decider, Decision, Outcome
from guarded.optim.evidence import Flag
from guarded.optim.ownership import Holdings, OpenStep, Taken
from guarded.optim.rule import HEAD
from guarded.optim.settings import Settings
from guarded.records import history
from guarded.records.verdict import Verdict, is_capturing
from guarded.runlog.writing import RunLog
from guarded.runtime import capture, pending

log = logging.getLogger("guarded")

# Ranks read a shared verdict this many steps after it was made, so that all act at the same step.
_LAG, _LAG_ON_CPU = 2, 0
_MOST_UNREAD = 256  # past this many steps, the oldest is waited for
_REPEATS_LOGGED = 8  # of one blame; then only each time that the count doubles
_MOST_BLAMES_COUNTED = 1024

_steps = operator.attrgetter("steps")


class Ledger:
    """Any thread may read it, as one that saves checkpoints does."""

    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        self._optimizer, self._settings = optimizer, settings
        self.holdings = Holdings(optimizer)
        self.holdings.refresh()
        self.open_step = OpenStep(self.holdings, self)
        self.decider = Decider(self.holdings)
        self.last_fault: Fault | None = None
        self._run_log = None if settings.run_log is None else RunLog(settings.run_log)
        self._lock = threading.RLock()
        self._unread: collections.deque[Decision] = collections.deque()
        self._tapes: list[tuple[capture.Tape, Decision]] = []
        self._repeats: collections.Counter[object] = collections.Counter()
        self._columns: tuple[object, tuple[str, ...], dict[int, int]] = (None, (), {})
        self.restart(0, 0, 0)
        pending.add_owner(self)

    def restart(self, steps: int, skipped: int, in_a_row: int) -> None:
        self.decider.restart(steps, skipped, in_a_row)
        self._last = Outcome(skipped, in_a_row, 0, steps, 0, 0, 0, over=1.0, norm=0.0)
        self._faults_in_a_row = in_a_row

    def add(self, decision: Decision) -> None:
        self.decider.commit(decision)
        if decision.captured:
            row = decision.ruling.row
            self._tapes.append((capture.Tape(row, row[Flag.SUSPECT] > 0), decision))
            for entry in decision.taken.entries:
                pending.disown(entry, self, settled=True)
        else:
            with self._lock:
                self._unread.append(decision)

    def newest(self) -> Outcome:
        """Of the steps whose verdicts have arrived."""
        with self._lock:
            if self._tapes and self._tapes[0][1].group is None and not is_capturing():
                self._collect(wait=False)
            arrived = (step for step in reversed(self._unread) if step.verdict.arrived())
            step = None if is_capturing() else next(arrived, None)
            return self._last if step is None else max(step.outcome(), self._last, key=_steps)

    def settle(self, wait: bool, polls: bool = False) -> None:
        """Report the steps whose verdicts are here, or due."""
        with self._lock:
            if self._tapes and (polls or wait):
                self._collect(wait)
            while self._unread and (wait or self._is_due(self._unread[0])):
                fault = self._read()
                if fault is None:
                    continue
                if self._settings.on_fault == "raise":
                    raise NonFiniteError(fault)
                limit, count = self._settings.max_skips, self._faults_in_a_row
                if limit is not None and count > limit:
                    self._faults_in_a_row = 0
                    note = f"{count} bad steps in a row; max_skips is {limit}"
                    raise NonFiniteError(with_rows(fault, ("note", note)))
                self._announce(fault)

    def remaining_faults(self) -> Iterator[Fault]:
        self._collect(wait=True)
        while self._unread:
            if (fault := self._read()) is not None:
                if self._settings.on_fault == "raise":
                    yield fault
                else:
                    self._announce(fault)

    def forget(self) -> None:
        with self._lock:
            self._collect(wait=True)
            if self._unread:
                self._last = self._unread[-1].outcome()
                self.decider.tell(self._last.faults)
            self._unread.clear()
            self._repeats.clear()
            self.open_step.clear()
            self.last_fault, self._faults_in_a_row = None, 0

    def _collect(self, wait: bool) -> None:
        """Each new row that a replay of a captured step has left becomes a step to read."""
        steps = [
            dataclasses.replace(decision, verdict=Verdict.of(row))
            for tape, decision in self._tapes
            for _, row in tape.collect(wait, in_step=decision.group is not None)
        ]
        self._unread += sorted(steps, key=lambda step: step.outcome().steps)

    def _is_due(self, oldest: Decision) -> bool:
        if oldest.group is not None and not oldest.captured:
            return len(self._unread) > (_LAG_ON_CPU if oldest.ruling.row.is_cpu else _LAG)
        return len(self._unread) > _MOST_UNREAD or oldest.verdict.arrived()

    def _read(self) -> Fault | None:
        decision = self._unread.popleft()
        values, fault = decision.verdict.values(), None
        outcome = Outcome(*values[:HEAD])
        before, self._last = self._last, max(outcome, self._last, key=_steps)
        number, clean = int(outcome.steps) - 1, math.isfinite(sum(values))
        if decision.captured:
            self._rewind(decision, outcome.steps > before.steps + 1)
        elif decision.taken.gates:
            self._give_back_zeroed(decision)
        if outcome.faults > before.faults:
            self.decider.tell(outcome.faults)
        if outcome.in_a_row:
            fault = explaining.explain(decision, number, self._names(decision), self.holdings.ids)
        else:
            self._faults_in_a_row = 0
        for entry in () if decision.captured else decision.taken.entries:
            settled = clean and entry.verdict is decision.verdict and not history.has_overflows
            if not (settled or outcome.in_a_row):
                entry.judged |= self.holdings.ids
            pending.disown(entry, self, settled or bool(outcome.in_a_row))
        if self._run_log is not None:
            self._write(self._run_log, number, decision, fault)
        if fault is not None:
            self.last_fault = fault
            self._faults_in_a_row += 1
        return fault

    def _rewind(self, decision: Decision, after_a_gap: bool) -> None:
        capture.bind(decision.parts, decision.verdict, HEAD + 1)
        for entry in decision.taken.entries:
            entry.spoilt = frozenset()
            for step in entry.steps:
                step.reported = False
        if after_a_gap:
            self._faults_in_a_row = max(0, int(decision.outcome().certain) - 1)

    def _give_back_zeroed(self, decision: Decision) -> None:
        """Only a step that may be bad pays for reading the flags."""
        entries, gates, retired = decision.taken
        gone = [e for e in gates if any(r.is_unusual() for r in e.around) and not gates[e]]
        for entry in gone:
            pending.disown(entry, self)
        decision.taken = Taken([entry for entry in entries if entry not in gone], {}, retired)

    def _names(self, decision: Decision) -> dict[int, str]:
        entries = decision.taken.entries
        return explaining.parameter_names(self._optimizer, self._settings.model, entries)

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
        parameters, outcome = self.holdings.parameters, decision.outcome()
        if self._columns[0] is not parameters:
            owners = explaining.modules_of(parameters, self._names(decision))
            places = {name: i for i, name in enumerate(dict.fromkeys(owners.values()))}
            self._columns = parameters, tuple(places), {k: places[v] for k, v in owners.items()}
        _, modules, columns = self._columns
        totals = [0.0] * len(modules)
        for parameter, norm in zip(decision.parameters, decision.norms(), strict=True):
            if (column := columns.get(id(parameter))) is not None:
                totals[column] = math.hypot(totals[column], norm)
        run_log.step(
            number,
            loss=explaining.mean_loss(decision.taken.entries),
            norm=outcome.norm,
            clip=outcome.clip,
            skipped=bool(outcome.skip),
            modules=modules,
            norms=totals,
        )
        if fault is not None:
            run_log.fault(fault)
