"""Decide whether an entry whose verdict has arrived holds a fault, and act on it."""

import dataclasses
import math
import warnings
from collections.abc import Callable

from guarded.blame import advice
from guarded.blame.faults import blame, overflowed_result
from guarded.fault import Fault, NonFiniteError
from guarded.faultfiles.saving import save_fault
from guarded.options import Options
from guarded.records import history
from guarded.records.entry import Entry
from guarded.records.record import Sink
from guarded.runtime import lookout, steps


def judge(entry: Entry, resolve: Callable[[Options], Options]) -> tuple[Fault, Options] | None:
    assert entry.verdict is not None
    clean = math.isfinite(sum(entry.verdict.values()))
    if clean and not history.has_overflows:
        return None
    sink = None if clean else entry.first_sink() or overflowed_result(entry)
    if sink is None:
        if (entry.backward or not entry.trains) and not any(s.reported for s in entry.steps):
            _learn_from(entry)
        return None
    if sink[0].step.reported:
        return None
    options, fault = sink[0].program.options, None
    if entry.abandoned and options.on_fault in (None, "raise"):  # it would hit whatever runs now
        options = dataclasses.replace(options, on_fault="warn")
    entry.raises = resolve(options).on_fault == "raise"
    if entry.scaled:
        fault = forward_fault(entry, sink)
        models = [record.model for record in entry.records]
        if fault is None and history.may_be_cured(models, entry.accumulates):
            return None
    fault = fault or blame(entry, sink)
    if options.ignores(fault.module) or (
        fault.phase == "parameter" and options.ignores(fault.tensor)
    ):
        return None
    if entry.replay is None:
        fault = steps.numbered(fault, sink[0])
    return recorded(entry, sink, fault), options


def forward_fault(entry: Entry, sink: Sink) -> Fault | None:
    """A scaler cures an overflow in the backward, never a non-finite value from the forward."""
    if not any(record.is_unusual() for record in entry.around if not record.program.backward):
        return None
    fault = blame(entry, sink)
    return None if entry.backward and fault.phase in ("backward", "outside") else fault


def recorded(entry: Entry, sink: Sink, fault: Fault) -> Fault:
    """Make it the one fault of its step, and save it if that was asked for."""
    folder = None if sink[0].step.reported else sink[0].program.options.fault_dir
    for step in entry.steps:
        step.reported = step.finished = True
    if entry.late and fault.phase != "input" and steps.has_moved_on(sink[0].step.number):
        fault = dataclasses.replace(fault, details=tuple(advice.as_replayed(fault.details)))
    if entry.has_lost_eager_code:
        fault = lookout.start(entry, fault)
    return fault if folder is None else save_fault(folder, entry, sink, fault)


def act(fault: Fault, options: Options) -> None:
    if options.on_fault == "raise":
        raise NonFiniteError(fault)
    if callable(options.on_fault):
        options.on_fault(fault)
    else:
        warnings.warn(str(fault), RuntimeWarning, stacklevel=2)


def _learn_from(healthy: Entry) -> None:
    if healthy.backward and history.has_overflows:
        history.cured([record.model for record in healthy.records])
    for record in healthy.around:
        if fired := record.fired():
            history.learn_harmless(record.model, record.program, fired)
