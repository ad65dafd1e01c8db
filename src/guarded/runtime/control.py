"""The user's hold on the runtime."""

import atexit
import math
import sys
import threading

import torch

from guarded.blame import faults
from guarded.blame.finding import describe
from guarded.compiler import engine
from guarded.records import history, verdict
from guarded.records.entry import Entry
from guarded.runtime import backward, calls, capture, fused_norms, pending


@torch.compiler.disable  # type: ignore[untyped-decorator]
def check() -> None:
    """Wait for the device, and raise the first fault that is pending.

    Call it before saving a checkpoint and at the end of training. Any thread may call it. Once
    it has returned, the weights and the state of every protected optimizer are finite.

    >>> guarded.check()
    """
    if verdict.is_capturing():
        raise RuntimeError("guarded.check() waits for the device: call it outside the capture")
    _act(wait=True)
    for owner in () if engine.in_backward() else pending.live_owners():
        owner.require_finite()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def poll() -> None:
    """Act on the verdicts that have arrived, and never wait.

    For loops in which no guarded code runs on the host, as those that replay a CUDA graph.

    >>> guarded.poll()
    """
    if not verdict.is_capturing():
        _act(wait=False)


def _act(wait: bool) -> None:
    if engine.in_backward():
        return  # not a safe point; the end of this backward is
    backward.close_abandoned()
    pending.notice_cleared_gradients()
    for owner in pending.live_owners():
        owner.settle(wait, polls=True)
    for entry in capture.replays(wait):
        entry.thread = threading.get_ident()
        pending.submit(entry)
    if wait:
        pending.lift_futile_claims()
    pending.safe_point(None if wait else threading.get_ident(), wait)


@atexit.register
def _explain_a_crash() -> None:
    """Another error has ended the program before any backward could tell that a NaN mattered."""
    step = calls.current_step()
    if getattr(sys, "last_value", None) is None or step.finished or step.reported:
        return
    for run in filter(None, [reference() for reference in reversed(step.records)]):
        fired = [run.program.probes[i] for i in run.fired() if i not in run.harmless]
        nans = [probe for probe, value in run.probed() if probe in fired and math.isnan(value)]
        if nans and run.explain is None:
            entry, last = Entry([run]), max(nans, key=lambda probe: run.program.order[probe.node])
            found = faults.finding_of(faults.find_origin(entry, run, last), entry, run, None)
            fault = describe(found, step.number)
            print(f"guarded: the forward before this error held a NaN: {fault}", file=sys.stderr)
            return


def reset() -> None:
    """Forget pending verdicts and all history, and count steps from 0 again.

    >>> guarded.reset()
    """
    for owner in pending.live_owners():
        owner.forget()
    capture.replays(wait=True)
    backward.unfinished.clear()
    pending.queue.clear()
    fused_norms.forget()
    history.forget()
    calls.restart()
