"""The host's side of a protected optimizer: its steps, from their decision until they are read."""

import collections
import dataclasses
import logging
import math
import operator
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from guarded.blame.faults import blame
from guarded.blame.finding import Finding, describe
from guarded.compiler import dispatch
from guarded.compiler.private import version_of
from guarded.fault import Fault, NonFiniteError
from guarded.files.runlog.lines import Pace
from guarded.files.runlog.writing import RunLog
from guarded.optim import arguments, explaining, growth, hazards
from guarded.optim.decisions import Decider, Decision, Outcome
from guarded.optim.inbox import LAG, Inbox, lag_on
from guarded.optim.keeping import Keeper
from guarded.optim.limits import Limits
from guarded.optim.monitor import Monitor
from guarded.optim.ownership import Holdings, OpenStep, disown
from guarded.optim.rewinding.rewinder import Rewinder
from guarded.optim.rewinding.rows import Reason
from guarded.optim.rule import HEAD
from guarded.optim.settings import Settings
from guarded.optim.updates import Updater
from guarded.records.record import Record
from guarded.records.verdict import is_capturing
from guarded.runtime import capture, core, pending, steps
from guarded.runtime.repeats import Repeats

log = logging.getLogger("guarded")

_LOOKS_FOR_A_CLIP = 8  # once in so many steps
_CLIPPED_BEFORE = (
    "guarded.protect: the gradients seem to be clipped before optimizer.step(), which hides every "
    "spike; take out your own clip_grad_norm_, and pass max_norm= instead"
)

_steps = operator.attrgetter("steps")


class Ledger:
    """The runtime's `Owner`. It queues each step, and reports it once its row has arrived.

    Any thread may read it, as one that saves checkpoints does.
    """

    def __init__(self, optimizer: Optimizer, updaters: list[Updater], settings: Settings) -> None:
        members = [updater.optimizer for updater in updaters]
        self._optimizer, self._members, self._settings = optimizer, members, settings
        self.holdings = Holdings(optimizer)
        self.holdings.refresh()
        self.open_step = OpenStep(self.holdings, self)
        self.decider = Decider(self.holdings, members, settings.spikes)
        self.eager_calls = self.decider.eager_calls
        self.keeper, self.search = Keeper(self.holdings, settings), hazards.Search()
        self.last_fault: Fault | None = None
        self.is_in_use = True  # False from `reset` until its next step
        self._run_log: RunLog | None = None
        self.lock = threading.RLock()
        self._unread = Inbox()
        self._good: collections.deque[growth.Sizes] = collections.deque(maxlen=growth.USUAL_STEPS)
        self._repeats = Repeats()
        self._may_warn = settings.norm_type == 2  # a maximum can be steady with no clip
        inner = [] if self.holdings.partitions is None else [self.holdings.partitions.inner]
        self.monitor = Monitor(self.holdings, [*inner, *members][0], settings, self._names)
        self.rewinder: Rewinder | None = None
        if settings.rewind is not None:
            parts = updaters, self.holdings, self.decider, self.keeper, self.monitor
            self.rewinder = Rewinder([*inner, *members], *parts)
        self.count = steps.Count(is_protected=True)
        self._healthy: list[arguments.Seen] = []  # the eager calls of the last good step
        self.loaded = 0.0, 0.0  # the steps and skips that `load` has added to the counts
        self.restart(0, 0, 0)
        pending.add_owner(self)
        self._ask_for_finite_steps()

    def __del__(self) -> None:
        """Its last steps were never read, so the safe points take them over."""
        if hasattr(self, "count"):
            self.open_step.discard()
            for entry in (entry for decision in self._unread for entry in decision.entries):
                entry.abandoned = True
                disown(entry, self.open_step.owner)
            if self._unread and not (is_capturing() or dispatch.is_tracing()):
                self._read_without_entries()

    def _read_without_entries(self) -> None:
        """Ranks always have steps left when their script's `main` returns. This waits for those,
        and logs what no probe will tell. It replays nothing, since any code may be running."""
        self.monitor.names = weakref.WeakMethod(self._names)  # the collector may have cleared it
        while self._unread:
            decision = self._unread[0]
            self.monitor.read(decision, decision.verdict.values())
            if any(entry.first_sink() for entry in decision.entries):
                self._unread.popleft()
                continue
            decision.claims, decision.overwritten = [], None
            if (fault := self._read()) is not None:
                self._announce(fault)
        self.monitor.collect(wait=True)

    def _ask_for_finite_steps(self) -> None:
        if self._settings.spikes is not None:
            wanting = core.runtime.history.want_finite_steps
            wanting.add(weakref.ref(self, wanting.discard))

    def configure(self, settings: Settings) -> None:
        if (
            settings.model is not self._settings.model
            or settings.others is not self._settings.others
        ):
            self.keeper.configure(settings)
        self._settings = self.monitor.settings = settings

    @property
    def raises(self) -> bool:
        return self._settings.on_fault == "raise"

    def restart(self, count: int, skipped: int, in_a_row: int) -> None:
        self._last = Outcome(skipped, in_a_row, 0, count, 0, 0, 0, over=1.0, norm=0.0)
        self.decider.restart(self._last)
        self.monitor.restart()
        self._limits = Limits(self._last)

    def load(self, count: int, skipped: int, in_a_row: int) -> None:
        before = self._last
        self.loaded = (
            self.loaded[0] + count - before.steps,
            self.loaded[1] + skipped - before.skipped,
        )
        self.restart(count, skipped, in_a_row)
        self.count.total = count

    def add(self, decision: Decision) -> None:
        decision.pace = self.pace()
        self.decider.commit(decision)
        self.count.add()
        self.monitor.after_update(decision)
        if not self.is_in_use:
            self.is_in_use = True
            self._ask_for_finite_steps()
        self.search.versions = list(map(version_of, self.holdings.parameters))
        if decision.captured:
            self._unread.add_captured(decision)
            for entry in decision.entries:
                disown(entry, self.open_step.owner, settled=True)
        else:
            self._unread.append(decision)

    def pace(self) -> Pace:
        factor = 1.0 if self.rewinder is None else self.rewinder.factor
        return Pace(time.time(), self.monitor.rate(), factor)

    def open_log(self) -> None:
        """Not before it is needed: a copy of an optimizer would take the file from the original."""
        if self._run_log is None and self._settings.run_log is not None:
            self._run_log = self.monitor.run_log = RunLog(self._settings.run_log)

    def search_after_update(self, decision: Decision) -> Finding | None:
        self.search.versions = list(map(version_of, self.holdings.parameters))
        found = self.search.first(
            self._members, self.holdings.parameters, lambda: self._names(decision)
        )
        return found if found is not None and found.phase == "optimizer" else None

    def refuse(self, decision: Decision, found: Finding) -> None:
        """For a step that seemed good, and whose update has been rolled back."""
        self.settle(wait=True)
        outcome = decision.outcome()
        self.restart(int(outcome.steps), int(outcome.skipped) + 1, int(self._last.in_a_row) + 1)
        self.keeper.state.put_back()
        for entry in decision.entries:
            disown(entry, self.open_step.owner, settled=True)
        self._raise(describe(found, int(outcome.steps) - 1))

    def require_finite(self) -> None:
        """The promise of `check`."""
        with self.lock, torch.no_grad():
            if not self.is_in_use:
                return
            found = self.search.first(self._members, self.holdings.refresh(), self._names)
            if self._goes_back_now(is_not_finite=found is not None):
                found = self.search.first(self._members, self.holdings.parameters, self._names)
            found = found or self.keeper.first_bad(is_interrupted=sys.exc_info()[1] is not None)
            if found is not None:
                note = "check() found it, so it may be from an earlier step"
                number = max(0, int(self._last.steps) - 1)
                self._raise(describe(dataclasses.replace(found, note=note), number))
            if (fault := self._limits.reason_not_to_save(self._settings.max_skips)) is not None:
                raise NonFiniteError(fault)

    def _goes_back_now(self, is_not_finite: bool) -> bool:
        """Carry out a rewind that is due, or that would soon be, before the weights are saved."""
        if self.rewinder is None:
            return False
        layout, reason = self.decider.layout, None
        if layout is not None and not layout.has_copies_only:
            # A rank with a part of the model acts only on what all know, or the parts would not
            # match. None can tell whether the weights of another have made the last step fail.
            reason = Reason.FAILURES if self._last.suspect else None
        elif is_not_finite:
            reason = Reason.WEIGHT
        elif self._limits.may_be_past_saving:
            reason = Reason.FAILURES
        steps = self.steps_taken()
        due = steps + 1 + (0 if layout is None else lag_on(self.decider.head.device))
        if has_gone_back := self.rewinder.go_back_now(reason, steps, due):
            self._limits.forgive()
        return has_gone_back

    def will_judge(self, record: Record) -> bool:
        """Whether it is part of a step that has not been read."""
        with self.lock:
            claims = [*self.open_step.claims, *(c for step in self._unread for c in step.claims)]
        return any(record in claim.entry.around for claim in claims)

    def lift_futile_claims(self) -> None:
        with self.lock:
            self.open_step.lift_futile_claims()

    def nan_behind_an_error(self) -> Fault | None:
        found = arguments.bad_input([self.eager_calls.latest], self._healthy)
        finding = found[1] if found else self.search.first(self._members, [], self._names)
        return None if finding is None else describe(finding, self.count.total)

    def _raise(self, fault: Fault) -> None:
        if self._run_log is not None:
            self._run_log.fault(fault)
        self.last_fault = fault
        raise NonFiniteError(fault)

    def newest(self) -> Outcome:
        """Of the steps whose verdicts have arrived."""
        with self.lock:
            if self._unread.tapes and not self._unread.tapes[0][1].members and not is_capturing():
                self._unread.collect(wait=False, pace=self.pace())
            step = None if is_capturing() else self._unread.newest_arrived()
            return self._last if step is None else max(step.outcome(), self._last, key=_steps)

    def health(self) -> Monitor:
        """With every step that has arrived, even if no safe point has come to it yet."""
        with self.lock:
            if not is_capturing():
                for step in self._unread.arrived():
                    self.monitor.read(step, step.verdict.values())
                self.monitor.collect(wait=False)
            return self.monitor

    def settle(self, wait: bool, polls: bool = False) -> None:
        """Report the steps whose verdicts are here, or due."""
        with self.lock:
            if self._unread.tapes and (polls or wait):
                self._unread.collect(wait, self.pace())
            # Replays run none of our code, so between them a poll stands for the end of a step.
            ends_a_step = not (wait or polls) or (polls and bool(self._unread.tapes))
            try:
                while self._unread and (wait or self._unread.is_the_oldest_due()):
                    self._settle_oldest(ends_a_step)
                if self.monitor.samples:
                    self.monitor.collect(wait)
            finally:
                if self.rewinder is not None and ends_a_step:
                    self.rewinder.carry_out(self.steps_taken())

    def _settle_oldest(self, ends_a_step: bool) -> None:
        decision, max_skips = self._unread[0], self._settings.max_skips
        fault = self._read()
        is_raised = fault is not None and self.raises and fault.kind != "spike"
        if self.rewinder is not None and decision.members and max_skips is not None:
            max_skips = max(max_skips, LAG + 1)  # until all ranks know whom a fault is blamed on
        ending = None if is_raised else self._limits.ending(self._last, fault, max_skips)
        if self.rewinder is not None:
            is_stuck = ending is not None or self._limits.has_failed_for_long
            if self.rewinder.read(decision, is_stuck, self._due_after(decision, ends_a_step)):
                self._limits.forgive()
                ending = None
        if (error := fault if is_raised else ending) is not None:
            raise NonFiniteError(error)
        if fault is not None:
            self._announce(fault)

    def steps_taken(self) -> int:
        return int(self._last.steps) + len(self._unread)

    def _due_after(self, decision: Decision, ends_a_step: bool) -> int:
        """After how many steps an order can be carried out that follows from this step's row."""
        if decision.captured:
            return int(decision.outcome().steps)
        if decision.members:
            return int(decision.outcome().steps) + lag_on(decision.ruling.row.device)
        return self.steps_taken() + (not ends_a_step)

    def remaining_faults(self) -> Iterator[Fault]:
        self._unread.collect(wait=True, pace=self.pace())
        self.open_step.discard()
        while self._unread:
            if (fault := self._read()) is not None:
                if self.raises and fault.kind != "spike":
                    yield fault
                else:
                    self._announce(fault)
        self.monitor.collect(wait=True)

    def forget(self) -> None:
        with self.lock:
            self._unread.collect(wait=True, pace=self.pace())
            if self._unread:
                self._last = self._unread[-1].outcome()
                self.decider.tell(self._last.faults)
            self._unread.clear()
            self._repeats.forget()
            self.open_step.claims.clear()
            self.count.recent.clear()
            if (rewinder := self.rewinder) is not None:
                rewinder.restart(rewinder.policy.rewinds, rewinder.policy.brake)
            self.is_in_use = False
            self.last_fault, self._limits = None, Limits(self._last._replace(in_a_row=0))

    def _read(self) -> Fault | None:
        decision = self._unread.popleft()
        values, fault = decision.verdict.values(), None
        outcome = Outcome(*values[:HEAD])
        before, self._last = self._last, max(outcome, self._last, key=_steps)
        number, clean = int(outcome.steps) - 1, math.isfinite(sum(values))
        if decision.captured:
            self._bind_replay(decision, outcome.steps > before.steps + 1)
        elif any(claim.gate is not None for claim in decision.claims):
            self._give_back_zeroed(decision)
        self.monitor.read(decision, values)
        if (alert := self._limits.count(self._last)) is not None:
            self.monitor.alert(alert)
        if outcome.faults > before.faults:
            self.decider.tell(outcome.faults)
        if outcome.in_a_row:
            fault = self._fault_in(decision, number)
        elif decision.joins:
            self._report_unshared(decision, number)
        else:
            self._healthy = decision.eager_calls
            fault = self._spike_in(decision, number, values) if decision.patience else None
        for entry in () if decision.captured else decision.entries:
            settled = decision.joins or (
                clean
                and entry.verdict is decision.verdict
                and not core.runtime.history.has_overflows
            )
            if not (settled or outcome.in_a_row):
                entry.judged |= self.holdings.ids
            disown(entry, self.open_step.owner, settled or bool(outcome.in_a_row))
        if fault is not None:
            if self._run_log is not None:
                self._run_log.fault(fault)
            self.last_fault = fault
        return fault

    def _fault_in(self, decision: Decision, number: int) -> Fault | None:
        for entry in decision.entries:
            entry.raises, entry.protected = self.raises, entry.protected | self.holdings.ids
        fault = explaining.explain(decision, number, self._names(decision), self._healthy)
        if fault is not None:
            self.keeper.note_fault(decision, fault)
            fault = self.keeper.blamed_on_the_batch(fault)
            self._limits.add(fault, is_theirs := explaining.may_be_the_weights(decision, fault))
            if self.rewinder is not None and number >= self.rewinder.policy.loaded_at:
                is_first = self._limits.faults_in_a_row == 1
                found = is_first and self.search.first(self._members, [], self._names)
                self.rewinder.note_fault(fault, is_theirs, is_not_finite=bool(found))
        return fault

    def _spike_in(self, decision: Decision, number: int, row: list[float]) -> Fault | None:
        if (options := self._settings.spikes) is not None and decision.is_spike():
            known, p = self._names(decision), self._settings.norm_type
            return growth.explain(decision, number, known, self._good, options, p)
        self._good.append(growth.Sizes(decision.parameters, row, decision.norms_at, decision.ranks))
        if number % _LOOKS_FOR_A_CLIP == 0 and self._may_warn and growth.are_clipped(self._good):
            self._may_warn = False
            warnings.warn(_CLIPPED_BEFORE, RuntimeWarning, stacklevel=2)
        return None

    def _bind_replay(self, decision: Decision, after_a_gap: bool) -> None:
        capture.bind(decision.parts, decision.verdict, HEAD + 1)
        for entry in decision.entries:
            entry.spoilt = frozenset()
            for step in entry.steps:
                step.reported = False
        if after_a_gap:
            self._limits.faults_in_a_row = max(0, int(decision.outcome().certain) - 1)

    def _give_back_zeroed(self, decision: Decision) -> None:
        """Only a step that may be bad pays for reading the flags."""
        for claim in [claim for claim in decision.claims if claim.gate is not None]:
            if any(run.is_unusual() for run in claim.entry.around) and not claim.gate:
                decision.claims.remove(claim)
                disown(claim.entry, self.open_step.owner)

    def _report_unshared(self, decision: Decision, number: int) -> None:
        """A bad loss with finite gradients: to skip it on this rank alone would part the copies."""
        for entry in decision.entries:
            entry.judged |= self.holdings.ids
            if (sink := entry.first_sink()) is not None:
                fault = dataclasses.replace(blame(entry, sink), step=number)
                log.warning(
                    "Under Join only gradients can skip a step, and they were finite: %s", fault
                )
                return

    def _names(self, decision: Decision | None = None) -> dict[int, str]:
        entries = decision.entries if decision else ()
        roots = [self.open_step.root, *(run.call.root for e in entries for run in e.records)]
        return explaining.parameter_names(self._optimizer, self._settings.model, roots)

    def _announce(self, fault: Fault) -> None:
        self._repeats.log(f"Skipped step {fault.step}", fault)
