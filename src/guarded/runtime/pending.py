"""The batches whose verdicts have not been acted on, and the safe points that act on them."""

import atexit
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Protocol

from guarded.blame.faults import blame
from guarded.fault import Fault, NonFiniteError
from guarded.faultfiles.saving import save_fault
from guarded.options import Options
from guarded.records.record import Batch, Sink
from guarded.runtime import loss_scaling

_BACKLOG = 1024  # past this many batches, the oldest is waited for and judged


class Owner(Protocol):
    """A protected optimizer. It withdraws or disowns each batch that it adopts."""

    def adopt(self, batch: Batch) -> bool: ...
    def settle(self, wait: bool) -> None: ...
    def remaining_faults(self) -> Iterator[Fault]: ...
    def forget(self) -> None: ...


_lock = threading.RLock()
_batches: list[Batch] = []
_owners: list["weakref.ref[Owner]"] = []


def add_owner(owner: Owner) -> None:
    _owners.append(weakref.ref(owner, _owners.remove))


def owners() -> list[Owner]:
    return [owner for reference in tuple(_owners) if (owner := reference()) is not None]


def is_idle() -> bool:
    """Whether no batch is pending and no optimizer is protected."""
    return not _batches and not _owners


def newest() -> Batch | None:
    return _batches[-1] if _batches else None


def submit(batch: Batch) -> None:
    if batch.trains and _owners:
        batch.owners = [weakref.ref(owner) for owner in owners() if owner.adopt(batch)]
    with _lock:
        _batches.append(batch)


def disown(batch: Batch, owner: Owner) -> None:
    batch.owners = [known for known in batch.owners if known() not in (owner, None)]


def withdraw(batch: Batch, owner: Owner) -> None:
    """The owner has dealt with what is wrong in this batch."""
    disown(batch, owner)
    with _lock:
        if batch in _batches:
            _batches.remove(batch)
    if not batch.owners:
        batch.release()


def had_backward(batch: Batch) -> bool:
    return batch.backward or any(run.had_backward for run in batch.runs)


def counts(batch: Batch) -> bool:
    """Whether it has had its say in the gradients, as far as graphs can show that."""
    return had_backward(batch) or not any(run.program.trains for run in batch.runs)


def age() -> None:
    """Control goes back to the user, who may now change the weights."""
    for batch in _batches:
        batch.late = batch.late or had_backward(batch)


def safe_point(thread: int | None, wait: bool = False) -> None:
    """Act on what has arrived from `thread`, or from all threads if it is None."""
    while _batches and (batch := _take(thread, wait)) is not None:
        found = judge(batch)
        batch.release()
        if found is not None:
            act(*found)


def judge(batch: Batch) -> tuple[Fault, Options] | None:
    sink = batch.first_sink()
    if sink is None:
        if (batch.backward or not batch.trains) and not any(s.reported for s in batch.steps()):
            _learn_healthy(batch)
        return None
    if sink[0].step.reported:
        return None
    options = sink[0].program.options
    fault = None
    if loss_scaling.is_assumed(batch):
        fault = forward_fault(batch, sink)
        if fault is None and loss_scaling.may_be_cured(batch):
            return None
    fault = fault or blame(batch, *sink)
    if options.ignores(fault.module) or (
        fault.phase == "parameter" and options.ignores(fault.tensor)
    ):
        return None
    return recorded(batch, sink, fault), options


def forward_fault(batch: Batch, sink: Sink) -> Fault | None:
    """A scaler cures an overflow in the backward, never a non-finite value from the forward."""
    if not any(run.is_unusual() for run in batch.with_forwards() if not run.program.backward):
        return None
    fault = blame(batch, *sink)
    return None if batch.backward and fault.phase in ("backward", "outside") else fault


def recorded(batch: Batch, sink: Sink, fault: Fault) -> Fault:
    """Make it the one fault of its step, and save it if that was asked for."""
    folder = None if sink[0].step.reported else sink[0].program.options.fault_dir
    for step in batch.steps():
        step.reported = step.finished = True
    return fault if folder is None else save_fault(folder, batch, sink, fault)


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


def _learn_healthy(batch: Batch) -> None:
    for run in batch.with_forwards():
        run.program.overflows = (0, 0)
        for other in (run, *run.companions):
            if other.arrived() and other.is_unusual():
                other.program.usual |= set(other.fired())


def _take(thread: int | None, wait: bool) -> Batch | None:
    """The oldest batch that is ready. Later ones wait for it, so that the first fault wins."""
    with _lock:
        overdue = len(_batches) > _BACKLOG
        for index, batch in enumerate(_batches):
            if not overdue:
                if thread not in (None, batch.runs[0].step.thread) or _is_claimed(batch, wait):
                    continue
                if not (wait or batch.arrived()):
                    return None
            batch.owners = []
            return _batches.pop(index)
    return None


def _is_claimed(batch: Batch, settling: bool) -> bool:
    if not any(owner() is not None for owner in batch.owners):
        return False
    if counts(batch):
        return True
    # The record of an eager loss holds its autograd graph, for blame, even if the user does not.
    last = batch.runs[-1]
    if last.losses and last.context is None and last.links:
        if last.arrived() and not last.fired():
            last.links = {}
        elif settling and all(link.tensor() is None for link in last.links.values()):
            return False
    # A forward whose backward can no longer run was an evaluation.
    return any(run.context and run.context() is not None for run in batch.runs)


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
