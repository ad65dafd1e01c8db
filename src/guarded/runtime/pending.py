"""The one queue in which records wait for their verdicts, and the safe points that act on it."""

import atexit
import dataclasses
import itertools
import operator
import sys
import threading
import weakref
from collections.abc import Container, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from guarded import terminating
from guarded.blame.marks import codes_of
from guarded.fault import Fault
from guarded.options import Options
from guarded.passes.plan import Role
from guarded.passes.readings import stored
from guarded.records import verdict
from guarded.records.entry import Entry
from guarded.records.program import Program
from guarded.records.record import Step
from guarded.records.verdict import Verdict
from guarded.runtime import capture, norms
from guarded.runtime.judging import act, judge
from guarded.runtime.repeats import Repeats

BACKLOG = 1024  # past this many entries, the oldest is waited for
_PARTS = operator.attrgetter("parts")


class Owner(Protocol):
    """A protected optimizer. It sends the readings of the entries that it adopts with its step."""

    holdings: Any  # the `ids` of its parameters
    keeper: Any  # is told of models and graphs, to find the state that a skip takes back
    is_in_use: bool
    open_step: Any  # can `adopt` an entry, and `notice_cleared_gradients`

    @property
    def raises(self) -> bool: ...
    def add_to_last_step(self, entry: Entry) -> None: ...
    def settle(self, wait: bool, polls: bool = False) -> None: ...
    def require_finite(self) -> None: ...
    def remaining_faults(self) -> Iterator[Fault]: ...
    def forget(self) -> None: ...


queue: dict[Entry, None] = {}  # oldest first
owners: tuple["weakref.ref[Owner]", ...] = ()
open_steps: set["weakref.ref[Owner]"] = set()  # the owners whose gradients hold a backward
introduced: dict[object, object] = {}  # it holds what keeps the ids in its keys from being reused
compiled_models = WeakIdKeyDictionary()  # with guarded, oldest first
repeats = Repeats()
_lock = threading.RLock()


def add_owner(owner: Owner) -> None:
    def remove(dead: "weakref.ref[Owner]") -> None:
        global owners
        owners = tuple(reference for reference in owners if reference is not dead)
        open_steps.difference_update([known for known in open_steps if known() is None])
        for entry in list(queue):
            left = [reference for reference in entry.owners if reference() is not None]
            entry.abandoned |= entry.stepped_on and left != entry.owners
            entry.owners = left

    global owners
    owners = (*owners, weakref.ref(owner, remove))
    introduced.clear()


def live_owners() -> list[Owner]:
    return [owner for reference in owners if (owner := reference()) is not None]


def notice_cleared_gradients(zeroed_too: bool = False) -> None:
    for reference in tuple(open_steps):
        if (owner := reference()) is not None:
            owner.open_step.notice_cleared_gradients(zeroed_too)


def add_compiled(module: nn.Module) -> None:
    compiled_models[module] = None
    for owner in live_owners():
        owner.keeper.consider([module])


def introduce(key: object, program: Program, arguments: Sequence[Any], root: Any) -> None:
    """A graph is about to run for a module, and some owner has not seen the two together."""
    introduced[key] = root
    with torch.no_grad():
        for owner in live_owners():
            owner.keeper.meet(program, arguments, root)


def with_default_action(options: Options) -> Options:
    """In a protected run, a fault that skips no step must not end the run."""
    if options.on_fault is not None:
        return options
    in_use = [owner for owner in live_owners() if owner.is_in_use]
    goes_on = bool(in_use) and not any(owner.raises for owner in in_use)
    return dataclasses.replace(options, on_fault=_log if goes_on else "raise")


def _log(fault: Fault) -> None:
    repeats.log("No step was skipped for this", fault)


def submit(entry: Entry, after_step_of: "weakref.ref[Owner] | None" = None) -> None:
    is_new = entry.replay is None
    if after_step_of is not None and (owner := after_step_of()) is not None:
        owner.add_to_last_step(entry)
    elif entry.trains and owners and is_new:
        for by_guess in (False, True) if entry.opaque and entry.backward else (False,):
            for reference in () if entry.owners else owners:
                if (owner := reference()) is not None:
                    owner.open_step.adopt(entry, by_guess)
    if entry.captured and not entry.owners and is_new:
        capture.add(entry)
        return
    with _lock:
        queue[entry] = None


def disown(entry: Entry, owner: Owner, settled: bool = False) -> None:
    """`settled` says that nothing in the entry is left for a safe point to report or learn."""
    with _lock:
        if (reference := weakref.ref(owner)) in entry.owners:
            entry.owners.remove(reference)
        is_captured = entry.captured and not entry.owners
        if settled or is_captured:
            queue.pop(entry, None)
    if is_captured and not settled and verdict.is_capturing():
        capture.add(entry)
    elif settled and not entry.owners:
        entry.release()


def send(entries: Sequence[Entry], wait: bool = False) -> None:
    """One verdict for all: one `cat` and one copy."""
    parts = list(dict.fromkeys(itertools.chain(*map(_PARTS, entries))))
    vectors = list(map(verdict.VECTOR, parts))
    if vectors:
        device = norms.main_device(vectors)
        if wait:
            verdict.finish_all_streams(device)  # another thread may have made them
        row = verdict.joined(vectors, device)
        capture.reserve(row)
    sent = Verdict(row, parts) if vectors else Verdict.of([])
    for entry in entries:
        entry.verdict = sent


def safe_point(thread: int | None, wait: bool = False, just_ended: Container[Step] = ()) -> None:
    """Act on what has arrived from `thread`, or from all threads if it is None."""
    with _lock:
        excess, free, unsent = len(queue) - BACKLOG, [], []
        crowded = 2 * len(queue) > BACKLOG  # then send early, so that the oldest needs no wait
        for entry in queue:
            claimed = entry.owners and (entry.in_gradients or _may_go_back(entry))
            is_mine = thread is None or thread == entry.thread
            if is_mine and entry.verdict is None and (crowded or not claimed):
                unsent.append(entry)
            if (is_mine and not claimed) or excess > 0:
                free.append(entry)
        if not (free or unsent) or verdict.is_capturing():
            return
        if unsent:
            send(unsent, wait)
        if excess > 0:
            free, excess = _shortened(free, thread, excess)
    for index, entry in enumerate(free):
        # Later ones wait for the oldest, so that the first fault wins.
        if not (wait or index < excess or entry.verdict.arrived()):  # type: ignore[union-attr]
            return
        with _lock:
            if queue.pop(entry, True):
                continue  # another thread has taken it
        entry.late = entry.records[0].call.step not in just_ended
        entry.owners = []
        if entry.replay is not None:
            capture.rewind(entry)
        found = judge(entry, with_default_action)
        entry.release()
        if found is not None:
            act(found[0], with_default_action(found[1]))


def lift_futile_claims() -> None:
    """An owner that never steps must not hide a backward with which another has spoilt weights."""
    held = frozenset[int]().union(*(owner.holdings.ids for owner in live_owners()))
    with _lock:
        claimed = [
            entry for entry in queue if entry.owners and entry.backward and not entry.captured
        ]
        send([entry for entry in claimed if entry.verdict is None], wait=True)
    for entry in claimed:
        others = (stored(leaf) for *_, leaf in entry.bad_gradients() if id(leaf) not in held)
        if any(leaf.untyped_storage().nbytes() and codes_of(leaf) is not None for leaf in others):
            entry.owners = []


def _may_go_back(entry: Entry) -> bool:
    """Of a forward. One whose backward can no longer run was an evaluation."""
    alive = (record.context and record.context() is not None for record in entry.records)
    return any(alive) or entry.had_backward()


def _shortened(entries: list[Entry], thread: int | None, excess: int) -> tuple[list[Entry], int]:
    """Of a very long step, keep only the first micro-batch that may be bad, and the newest.

    Returns the entries that no optimizer claims, and how many of them must now be waited for.
    """
    free: list[Entry] = []
    kept_for = []
    for entry in entries:
        if not entry.owners or not (entry.in_gradients or _may_go_back(entry)):
            free += [entry] if thread in (None, entry.thread) or len(free) < excess else []
            if entry.verdict is None and entry in free:
                send([entry], wait=True)
        elif excess > 0 and entry.in_gradients and entry.verdict is not None:
            fired = (r.program.probes[i].role for r in entry.records for i in r.fired())
            may_be_bad = Role.GRADIENT in fired or entry.first_sink() is not None
            if may_be_bad and (entry.owners, entry.backward) not in kept_for:
                kept_for.append((entry.owners, entry.backward))
            else:
                del queue[entry]
                entry.owners, excess = [], excess - 1
    return free, excess


@atexit.register
def _print_what_is_left() -> None:
    for owner in live_owners():
        for fault in owner.remaining_faults():
            print(f"guarded: at exit, a fault was still pending: {fault}", file=sys.stderr)
    queue.update(dict.fromkeys(capture.replays(wait=True)))
    for entry in list(queue):
        entry.late = True
        if entry.verdict is None:
            send([entry], wait=True)
        if entry.replay is not None:
            capture.rewind(entry)
        if found := judge(entry, with_default_action):
            fault, options = found[0], with_default_action(found[1])
            if options.on_fault == "raise":
                print(f"guarded: at exit, a fault was still pending: {fault}", file=sys.stderr)
                return  # the later ones are most likely its consequences
            act(fault, options)


terminating.reports.append(_print_what_is_left)
