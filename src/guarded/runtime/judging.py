"""Decide whether an entry whose verdict has arrived holds a fault, and act on it."""

import dataclasses
import warnings
from collections.abc import Callable

from guarded.blame import advice
from guarded.blame.faults import blame, overflowed_result
from guarded.fault import Fault, NonFiniteError
from guarded.files.faults.saving import save_fault
from guarded.options import Options
from guarded.records.entry import Entry
from guarded.records.record import Sink
from guarded.runtime import capture, core, lookout, steps
from guarded.runtime.repeats import Repeats

Action = str | Callable[[Fault], object]  # as the option `on_fault`


def judge(entry: Entry) -> tuple[Fault, Action] | None:
    if entry.launch is not None:
        capture.show(entry)
    sink = entry.first_sink() or (None if entry.backward else overflowed_result(entry))
    if sink is None:
        if (entry.backward or not entry.trains) and not any(s.reported for s in entry.steps):
            _learn_from(entry)
        return None
    # One backward through a forward may have been thrown away, while another is part of a step.
    if sink[0].step.reported or any(o.will_judge(sink[0]) for o in core.runtime.live_owners()):
        return None
    options, fault = sink[0].program.options, None
    action = _action_for(entry, options)
    entry.raises, entry.is_optimized = action == "raise", steps.is_optimized(entry)
    if entry.scaled:
        fault = forward_fault(entry, sink)
        models = [record.model for record in entry.records]
        if fault is None and core.runtime.history.may_be_cured(models, entry.accumulates):
            return None
    fault = fault or blame(entry, sink)
    if options.ignores(fault.module) or (
        fault.phase == "parameter" and options.ignores(fault.tensor)
    ):
        return None
    if entry.launch is None:
        fault = steps.numbered(fault, sink[0], entry)
    return recorded(entry, sink, fault), action


def forward_fault(entry: Entry, sink: Sink) -> Fault | None:
    """A scaler cures an overflow in the backward, never a non-finite value from the forward."""
    if not any(record.is_unusual() for record in entry.around if not record.program.backward):
        return None
    fault = blame(entry, sink)
    is_overflow = sink[0].program.backward and fault.phase in ("backward", "outside")
    return None if is_overflow else fault


def recorded(entry: Entry, sink: Sink, fault: Fault) -> Fault:
    """Make it the one fault of its step, and save it if that was asked for."""
    folder = None if sink[0].step.reported else sink[0].program.options.fault_dir
    for step in (sink[0].step, *entry.steps):
        step.reported = step.finished = True
    if entry.late and fault.phase != "input" and steps.has_moved_on(sink[0].step.number):
        fault = dataclasses.replace(fault, details=tuple(advice.as_replayed(fault.details)))
    if entry.has_lost_eager_code:
        fault = lookout.start(entry, fault)
    return fault if folder is None else save_fault(folder, entry, sink, fault)


def act(fault: Fault, action: Action) -> None:
    if action == "raise":
        raise NonFiniteError(fault)
    if callable(action):
        action(fault)
    else:
        warnings.warn(str(fault), RuntimeWarning, stacklevel=2)


def _action_for(entry: Entry, options: Options) -> Action:
    """In a protected run, a fault that skips no step must not end the run."""
    if entry.abandoned and options.on_fault in (None, "raise"):
        return "warn"  # an error would hit whatever runs now
    if options.on_fault is not None:
        return options.on_fault
    in_use = [owner for owner in core.runtime.live_owners() if owner.is_in_use]
    return _log if in_use and not any(owner.raises for owner in in_use) else "raise"


def _log(fault: Fault) -> None:
    core.runtime.part(Repeats).log("No step was skipped for this", fault)


def _learn_from(healthy: Entry) -> None:
    history = core.runtime.history
    if healthy.backward and history.has_overflows:
        history.cured([record.model for record in healthy.records])
    for record in healthy.around:
        if fired := record.fired():
            history.learn_harmless(record.model, record.program, fired)
