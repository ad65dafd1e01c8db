"""Where entries wait for their verdicts, and the safe points that act on them."""

import atexit
import collections
import itertools
import math
import sys
import weakref
from collections.abc import Sequence

from guarded import terminating
from guarded.fault import Fault
from guarded.records import streams, verdict
from guarded.records.entry import Entry
from guarded.records.record import Record, Step
from guarded.records.verdict import Verdict
from guarded.runtime import capture, core, judging

BACKLOG = 1024  # past this many entries, the oldest is waited for


def add_owner(owner: core.Owner) -> None:
    def remove(_: object) -> None:
        core.runtime.owners = [reference for reference in core.runtime.owners if reference()]

    core.runtime.owners = [*core.runtime.owners, weakref.ref(owner, remove)]


def submit(entry: Entry) -> None:
    """A forward waits for its backward, and a backward goes to the optimizers that it reached."""
    runtime = core.runtime
    if entry.backward:
        for reference in runtime.owners:
            if (owner := reference()) is not None:
                owner.open_step.adopt(entry)
        if not entry.owners:
            enqueue(entry)
    elif not entry.trains:
        enqueue(entry)
    else:
        with runtime.lock:
            runtime.forwards.append(entry)
        if entry.captured and not runtime.owners:  # no later safe point could add to the capture
            _evaluate(entry)


def enqueue(entry: Entry) -> None:
    """For a safe point to judge."""
    if entry.captured and entry.launch is None:
        if verdict.is_capturing():
            capture.add(entry)
    else:
        core.runtime.queues[entry.thread].append(entry)


def take_forwards(backward: Entry) -> list[Entry]:
    """The waiting calls that it has gone through. They wait on if autograd keeps their graph."""
    passed, step = set(backward.around), backward.records[0].step
    with core.runtime.lock:
        waiting = core.runtime.forwards
        taken = [e for e in waiting if not passed.isdisjoint(e.records) or _has_no_node(e, step)]
        if not backward.retained:
            waiting[:] = [entry for entry in waiting if entry not in taken]
    for entry in taken:
        entry.is_taken = True
    return taken


def send(entries: Sequence[Entry]) -> None:
    """One verdict for all: one `cat` and one copy."""
    parts = []
    for entry in entries:
        parts += entry.parts
    if streams.are_current(parts):
        _send(entries, parts)
        return
    # Each goes on the stream on which it ended. To make the current one wait for that would take
    # away the overlap that the user wants.
    for entry in entries:
        parts = entry.parts
        with streams.switched_to(parts[-1].stream if parts else None):
            streams.take_over(parts)
            _send([entry], parts)


def _send(entries: Sequence[Entry], parts: list[Record]) -> None:
    if parts:
        row = verdict.joined([part.vector for part in parts])
        capture.reserve(row)
    sent = Verdict(row, parts) if parts else Verdict.of([])
    for entry in entries:
        entry.verdict = sent


def safe_point(
    thread: int | None, wait: bool = False, just_ended: Entry | Step | None = None
) -> None:
    """Act on what has arrived from `thread`, or from all threads if it is None."""
    runtime = core.runtime
    if runtime.forwards and not verdict.is_capturing():
        _review_forwards(thread, wait)
    for queue in list(runtime.queues.values()) if thread is None else [runtime.queues[thread]]:
        if not queue or verdict.is_capturing():
            continue
        while queue and (entry := _next_due(queue, wait)) is not None:
            found = None
            if not math.isfinite(sum(entry.verdict.values())) or runtime.history.has_overflows:  # type: ignore[union-attr]
                entry.late = just_ended is not entry and just_ended is not entry.records[0].step
                found = judging.judge(entry)
            entry.release()
            if found is not None:
                judging.act(*found)


def _next_due(queue: collections.deque[Entry], wait: bool) -> Entry | None:
    """Later ones wait for the oldest, so that the first fault wins."""
    with core.runtime.lock:
        if not queue:
            return None
        if queue[-1].verdict is None or queue[0].verdict is None:
            send([entry for entry in list(queue) if entry.verdict is None])
        is_due = wait or queue[0].verdict.arrived() or len(queue) > BACKLOG  # type: ignore[union-attr]
        return queue.popleft() if is_due else None


def _review_forwards(thread: int | None, wait: bool) -> None:
    """A call whose backward can no longer run was an evaluation.

    Its loss need not wait for that, unless a step is to be skipped for it, or only the backward
    can show which of its numbers is the loss.
    """
    runtime = core.runtime
    with runtime.lock:
        for entry in [entry for entry in runtime.forwards if thread in (None, entry.thread)]:
            is_open = any(record.finals for record in entry.records) and not wait
            if not _may_go_back(entry, wait) or len(runtime.forwards) > BACKLOG:
                runtime.forwards.remove(entry)
                _evaluate(entry)
            elif not (is_open or runtime.owners):
                _evaluate(entry)


def _evaluate(entry: Entry) -> None:
    matters = any(r.losses or r.finals or r.program.updates_state for r in entry.records)
    if matters and not entry.is_taken:
        entry.is_taken = True
        enqueue(entry)


def _may_go_back(entry: Entry, wait: bool) -> bool:
    step = entry.records[0].step
    if _has_no_node(entry, step):
        return step is core.runtime.latest and not wait
    for record in reversed(entry.records):
        if record.context is not None and record.context() is not None:
            return True
        record.let_go_of_nodes()  # or it would keep those of the earlier graphs alive
    return False


def _has_no_node(entry: Entry, step: Step) -> bool:
    """With no autograd node, as the first pass of a reentrant checkpoint, it goes with its step."""
    return entry.records[0].step is step and not any(r.context for r in entry.records)


@atexit.register
def _print_what_is_left() -> None:
    runtime = core.runtime
    for owner in runtime.live_owners():
        for fault in owner.remaining_faults():
            _print(fault)
    for entry in runtime.forwards:
        _evaluate(entry)
    left = [*itertools.chain(*runtime.queues.values()), *capture.replays(wait=True)]
    runtime.queues.clear()
    send([entry for entry in left if entry.verdict is None])
    for entry in left:
        entry.late = True
        if (found := judging.judge(entry)) is None:
            continue
        if found[1] == "raise":
            _print(found[0])
            return  # the later ones are most likely its consequences
        judging.act(*found)


def _print(fault: Fault) -> None:
    print(f"guarded: at exit, a fault was still pending: {fault}", file=sys.stderr)


terminating.reports.append(_print_what_is_left)
