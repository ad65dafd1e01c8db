"""Another error ends a step before its NaN is judged, as those of `multinomial` and `Normal` do.

That error keeps its place, and the report goes with it.
"""

import atexit
import contextlib
import dataclasses
import logging
import math
import sys

import torch

from guarded.blame import faults
from guarded.blame.exact import exact_origin
from guarded.blame.finding import describe
from guarded.blame.links import Site
from guarded.blame.marks import Mark
from guarded.blame.origin import if_possible
from guarded.blame.replay import Assumptions, Replay, plain_eager, require_safe
from guarded.fault import Fault, NonFiniteError
from guarded.records.entry import Entry
from guarded.records.record import Record, Step
from guarded.runtime import core, steps

log = logging.getLogger("guarded")

_HELD_A_NAN = "the forward before this error held a NaN: "
_SOUGHT = "a NaN behind an error"
_TOLD = "_guarded_told"


def attach(error: BaseException, fault: Fault | None, lead: str = "") -> None:
    if fault is None:
        return
    setattr(error, _TOLD, True)
    if hasattr(error, "add_note"):
        error.add_note(f"guarded: {lead}{fault}")
    else:
        log.warning("guarded: %s%s", lead, fault)


def explain_step(error: BaseException, step: Step) -> None:
    """For an error from eager code, after a NaN that a probe or a protected optimizer saw."""
    if _may_come_from_a_nan(error):
        attach(error, _latest_nan(step) or _in_an_eager_model(), _HELD_A_NAN)


def explain_graph(error: BaseException, run: Record) -> None:
    """For an error from inside a graph, which has left no readings."""
    if not _may_come_from_a_nan(error):
        return
    run = dataclasses.replace(run, program=dataclasses.replace(run.program, probes=()))
    attempt, entry = Replay(run, Assumptions(), None), Entry([run])
    with if_possible(_SOUGHT), plain_eager():
        require_safe(run)
        with contextlib.suppress(RuntimeError, IndexError):
            attempt.play()
            return
        marks = attempt.marks.items()
        if nans := [node for node, mark in marks if isinstance(mark, Mark) and mark.kind == "nan"]:
            origin = exact_origin(entry, Site(run, nans[-1]), attempt)
            found = faults.finding_of(origin, entry, run, None)
            if found.phase != "input" or not run.call.records:  # else an earlier graph knows more
                attach(error, steps.numbered(describe(found, run.step.number), run), _HELD_A_NAN)


@atexit.register
def _explain_the_last_error() -> None:
    error, step = getattr(sys, "last_value", None), steps.current()
    if error is None or hasattr(error, _TOLD) or isinstance(error, NonFiniteError):
        return
    if fault := (None if step.finished else _latest_nan(step)) or _in_an_eager_model():
        print(f"guarded: {_HELD_A_NAN}{fault}", file=sys.stderr)


def _may_come_from_a_nan(error: BaseException) -> bool:
    is_known = isinstance(error, NonFiniteError | torch.OutOfMemoryError) or hasattr(error, _TOLD)
    kinds = RuntimeError | ValueError | AssertionError | IndexError | ArithmeticError
    return isinstance(error, kinds) and not is_known


def _in_an_eager_model() -> Fault | None:
    with if_possible(_SOUGHT):
        for owner in core.runtime.live_owners():
            if (fault := owner.nan_behind_an_error()) is not None:
                return fault
    return None


def _latest_nan(step: Step) -> Fault | None:
    runs = [] if step.reported else step.runs()
    with if_possible(_SOUGHT):
        for run in reversed(runs):
            fired = [run.program.probes[i] for i in run.fired() if i not in run.harmless]
            nans = [probe for probe, value in run.probed() if probe in fired and math.isnan(value)]
            if nans and run.explain is None:
                last = max(nans, key=lambda probe: run.program.order[probe.node])
                origin = faults.find_origin(entry := Entry([run]), run, last)
                found = faults.finding_of(origin, entry, run, None)
                return steps.numbered(describe(found, step.number), run)
    return None
