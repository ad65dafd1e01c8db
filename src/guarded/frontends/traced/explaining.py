"""How the records of instrumented graphs find the blame for their faults."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor

from guarded.blame import advice, faults, names
from guarded.blame.finding import Finding
from guarded.blame.links import Site
from guarded.blame.replay import STAYS_FINITE, why_not
from guarded.blame.suspects import likely_origin
from guarded.blame.tracing.apart import apart
from guarded.fault import kind_of
from guarded.frontends.traced import replay
from guarded.frontends.traced.replay import Circumstances, Passage
from guarded.passes.plan import Probe, Role
from guarded.records.entry import Entry
from guarded.records.record import Record, Sink


def explain_forward(how: Circumstances, entry: Entry, sink: Sink) -> Finding:
    run, probe, _ = sink
    if probe.role is Role.UPDATE:
        reached = f"the buffer {how.source.name(probe.subject)}"
    elif probe.role is Role.GRADIENT:
        reached = f"the gradient in output {probe.subject}"
    else:
        reached = "the loss" if probe.subject in run.losses else "the result"
    found = _exactly(entry, lambda: replay.of(run, how).fault_at(probe, reached))
    return found if isinstance(found, Finding) else _likely(entry, run, how, probe, reached, found)


def explain_gradients(passed: Sequence[Passage], entry: Entry, sink: Sink) -> Finding:
    sinks = entry.sinks(sink[0])
    first = _name(sink[0], sink[0].state[sink[1].subject], passed)
    reached = advice.gradients_reached(first, len(sinks))
    kind = kind_of(sum(value for _, _, value in sinks))
    found = _exactly(entry, lambda: replay.backward_fault(passed, reached, kind))
    if isinstance(found, Finding):
        return found
    for run, how, _ in reversed(passed):
        if unusual := [i for i in run.fired() if i not in run.harmless]:
            return _likely(entry, run, how, run.program.probes[unusual[0]], reached, found)
    return Finding("backward", kind, reached=reached, caveat=found)


def _exactly(entry: Entry, find: Callable[[], Finding]) -> Finding | str:
    """What a replay finds, or the reason why there is none."""
    try:
        faults.require_replayable(entry)
        return apart(find)
    except Exception as error:
        return why_not(error)


def _likely(
    entry: Entry, run: Record, how: Circumstances, probe: Probe, reached: str, caveat: str
) -> Finding:
    alone, site = Entry([run]), Site(run, run.program.nodes[probe.node])
    origin = likely_origin(alone, site, caveat, not faults.weights_are_overwritten(entry))
    found = faults.finding_of(origin, alone, run, reached)
    if caveat == STAYS_FINITE:  # the advice for that is about the backend's compiler
        found = dataclasses.replace(found, why=None)
    is_derivative = origin.sites[0].node in how.source.derivatives and found.phase == "forward"
    return dataclasses.replace(found, phase="backward") if is_derivative else found


def _name(gradients: Record, leaf: Tensor, passed: Sequence[Passage]) -> str:
    inputs = (
        how.source.name(index)
        for run, how, _ in passed
        for index, value in enumerate(run.state)
        if value is leaf
    )
    return names.parameter_name(gradients, leaf) or next(inputs, names.unnamed(leaf))
