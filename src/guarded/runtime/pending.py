"""The batches whose verdicts have not been acted on, and the safe points that act on them."""

import atexit
import sys
import threading
import warnings
import weakref
from typing import Any

from guarded.blame.faults import blame
from guarded.fault import Fault, NonFiniteError
from guarded.options import Options
from guarded.recording.runs import Batch
from guarded.runtime import loss_scaling

_BACKLOG = 1024  # past this many batches, the oldest is waited for and judged

_lock = threading.RLock()
_batches: list[Batch] = []
_owners: list["weakref.ref[Any]"] = []


def add_owner(owner: Any) -> None:
    """From now on, leave to `owner` the batches that `owner.owns(batch)`."""
    with _lock:
        _owners[:] = [*(known for known in _owners if known() is not None), weakref.ref(owner)]


def owners() -> list[Any]:
    return [owner for reference in _owners if (owner := reference()) is not None]


def submit(batch: Batch) -> None:
    if batch.trains and _owners:
        batch.owners = [weakref.ref(owner) for owner in owners() if owner.adopt(batch)]
    with _lock:
        _batches.append(batch)


def age() -> None:
    """Control goes back to the user, who may now change the weights."""
    for batch in _batches:
        batch.late = batch.late or batch.backward or any(r.had_backward for r in batch.runs)


def safe_point(thread: int | None, wait: bool = False) -> None:
    """Act on what has arrived from `thread`, or from all threads if it is None."""
    while _batches and (batch := _take(thread, wait)) is not None:
        found = judge(batch)
        if found is not None:
            act(*found)


def judge(batch: Batch) -> tuple[Fault, Options] | None:
    sink = batch.first_sink()
    steps = batch.steps()
    if any(step.reported for step in steps) and (sink is None or sink[0].step.reported):
        return None
    if sink is None:
        if batch.backward or not batch.trains:
            learn_healthy(batch)
        return None
    options = sink[0].program.options
    fault = None
    if loss_scaling.is_assumed(batch):
        # A scaler cures an overflow in the backward, never a non-finite value from the forward.
        if any(run.is_unusual() for run in batch.with_forwards() if not run.program.backward):
            fault = blame(batch, *sink)
        born_in_backward = fault is None or fault.phase in ("backward", "outside")
        if born_in_backward and loss_scaling.may_be_cured(batch):
            return None
    fault = fault or blame(batch, *sink)
    if options.ignores(fault.module) or (
        fault.phase == "parameter" and options.ignores(fault.tensor)
    ):
        return None
    for step in steps:
        step.reported = step.finished = True
    return fault, options


def learn_healthy(batch: Batch) -> None:
    for run in batch.with_forwards():
        run.program.overflows = (0, 0)
        for other in (run, *run.companions):
            if other.arrived() and other.fired():
                other.program.usual |= set(other.fired())
    release(batch)


def release(batch: Batch) -> None:
    """A loss that the user keeps holds these records, but should not hold their tensors."""
    for run in batch.with_forwards() if batch.backward else ():
        if not run.retained:
            run.kept, run.companions = None, ()


def act(fault: Fault, options: Options) -> None:
    if options.on_fault == "raise":
        raise NonFiniteError(fault)
    if callable(options.on_fault):
        options.on_fault(fault)
    else:
        warnings.warn(str(fault), RuntimeWarning, stacklevel=2)


def forget() -> None:
    with _lock:
        _batches.clear()


def _take(thread: int | None, wait: bool) -> Batch | None:
    """The oldest batch that is ready. Later ones wait for it, so that the first fault wins."""
    with _lock:
        overdue = len(_batches) > _BACKLOG
        for index, batch in enumerate(_batches):
            if not overdue:
                if thread not in (None, batch.runs[0].step.thread) or _is_claimed(batch):
                    continue
                if not (wait or batch.arrived()):
                    return None
            return _batches.pop(index)
    return None


def _is_claimed(batch: Batch) -> bool:
    if not any(owner() is not None for owner in batch.owners):
        return False
    # A forward whose backward can no longer run was an evaluation.
    return batch.backward or any(
        run.had_backward or (run.context is not None and run.context() is not None)
        for run in batch.runs
    )


@atexit.register
def _print_what_is_left() -> None:
    for owner in owners():
        for fault in owner.remaining_faults():
            print(f"guarded: at exit, a fault was still pending: {fault}", file=sys.stderr)
    while _batches:
        if found := judge(_batches.pop(0)):
            fault, options = found
            if options.on_fault == "raise":
                print(f"guarded: at exit, a fault was still pending: {fault}", file=sys.stderr)
                return  # the later ones are most likely its consequences
            act(fault, options)
