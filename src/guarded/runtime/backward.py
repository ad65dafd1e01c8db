"""Gather the records of one whole backward into an entry."""

import dataclasses
import itertools
import sys
import threading
from functools import partial
from typing import Any

from guarded.blame import faults
from guarded.compiler import engine, frames
from guarded.passes.plan import Role
from guarded.records import history
from guarded.records.entry import STATE, Entry
from guarded.records.memory import charge
from guarded.records.record import RECORD, Record
from guarded.runtime import coverage, eager, fused_norms, pending, steps

_DEEPSPEEDS = ("_hp_mapping", "ds_id")  # attributes of the weights that it manages


@dataclasses.dataclass
class Backward:
    retained: bool
    records: list[Record]
    gradients: list[Any]  # for `fused_norms`
    accumulates = False
    turn: Any = None  # for `steps.note_backward`


class _Thread(threading.local):
    outer: int | None = None  # the backward that a reentrant checkpoint will nest another in


_thread = _Thread()
unfinished: dict[int, Backward] = {}  # by the engine's number for a backward


def join() -> Backward:
    """The backward that is under way. It is closed when the engine finishes it."""
    number = engine.backward_id()
    whole = unfinished.get(number)
    if whole is None:
        whole = unfinished[number] = Backward(engine.retains_graph(), [], [])
        engine.queue_callback(partial(_graph_is_done, number))
    if _thread.outer not in unfinished:
        _thread.outer = number
        if pending.open_steps:
            pending.notice_cleared_gradients(zeroed_too=True)
    return whole


def close_abandoned() -> None:
    """Close what a backward of this thread left open when it ended in an error."""
    for number, whole in list(unfinished.items()):
        is_mine = whole.records and whole.records[0].step.thread == threading.get_ident()
        if is_mine and unfinished.pop(number, None) is whole:
            pending.submit(Entry(whole.records, backward=True, retained=whole.retained))


@frames.never_traced  # a compiled training step calls backward with Dynamo switched on
def _graph_is_done(number: int) -> None:
    whole = unfinished.get(number)
    if engine.current_node() is None:
        if whole and whole.turn:
            steps.note_backward(*whole.turn)
        if coverage.unreviewed:
            engine.queue_callback(partial(coverage.review, after_backward=True))
    has_more = coverage.unreviewed or any(coverage.eager_weights.values())
    if whole and not (has_more or pending.queue or pending.owners or history.has_overflows):
        for record in whole.records:
            readings, forward = record.readings, record.forward
            if (readings and not readings.clean) or forward is None or forward.companions:
                break
            if forward.readings and not forward.readings.clean:
                break
        else:
            if engine.current_node() is None:  # all was read at once and is clean
                del unfinished[number]
                for record in () if whole.retained else whole.records:
                    record.call.invocation.clear()
                fused_norms.remember(whole.records, whole.gradients)
                return
    # DDP and FSDP finish a backward in callbacks of their own, which an error would skip.
    engine.queue_callback(partial(_end, number))


@frames.never_traced
def _end(number: int) -> None:
    whole = unfinished.pop(number, None)
    if whole is None or not whole.records:
        return
    nested = engine.current_node() is not None
    if nested and (outer := unfinished.get(_thread.outer)):  # type: ignore[arg-type]
        outer.records += whole.records
        outer.gradients += whole.gradients
        outer.accumulates |= whole.accumulates
        outer.turn = whole.turn or outer.turn
        return
    fused_norms.remember(whole.records, whole.gradients)
    if weights := coverage.eager_weights.get(id(whole.records[0].call.root)):
        _probe_eager_weights(whole.records, weights)
    entry = Entry(whole.records, True, accumulates=whole.accumulates, retained=whole.retained)
    _follow_eager_code(entry)
    first = entry.records[0]
    if first.call.step.suspicious:
        pass
    elif first.call.invocation and first.readings and first.readings.values is not None:
        charge(first.program.options.replay_bytes, first.call.step.bytes, first.call.invocation)
    if first.call.step.loss_call:  # last, since the inputs of the graphs are worth more
        charge(first.program.options.replay_bytes, first.call.step.bytes, first.call.step.loss_call)
    pending.submit(entry)
    is_unfinished = nested
    if "deepspeed" in sys.modules:
        # ZeRO finishes its backward after autograd's has returned, which an error would skip.
        weights = list(itertools.chain(*map(STATE, entry.around)))
        for mark in _DEEPSPEEDS:
            is_unfinished |= any(map(hasattr, weights, itertools.repeat(mark)))
    if not is_unfinished:
        pending.safe_point(entry.thread, just_ended=entry.steps)


def _probe_eager_weights(records: list[Record], weights: list[Any]) -> None:
    """Their gradients may go bad where no graph is upstream, as those of LoRA in a checkpoint."""
    owned = [owner.holdings.ids for owner in pending.live_owners()]  # each judges its own
    leaves = [
        weight
        for reference in weights
        if (weight := reference()) is not None and weight.grad is not None
    ]
    for ids in owned:
        leaves = [leaf for leaf in leaves if id(leaf) not in ids]
    if leaves:
        records.append(eager.probe_gradients(leaves, records[0], explain=faults.of_eager_gradients))


def _follow_eager_code(entry: Entry) -> None:
    """Find the leaves that gradients reach through eager code, and probe those with no owner."""
    starts, may_be_bad = [], False
    for record in entry.records:
        readings = record.readings
        for index, link in record.forward.links.items() if record.forward else ():
            if link.grad_fn is not None and getattr(link.grad_fn, RECORD, None) is None:
                starts.append(link.grad_fn)
                if readings is not None and not readings.clean and not may_be_bad:
                    may_be_bad = readings.values is None or _gradient_fired(record, index)
    if not starts or not (may_be_bad or pending.owners):
        return
    eager.find_upstream(entry, starts)
    if may_be_bad:
        unowned = set(map(id, entry.upstream))
        for reference in pending.owners:
            if (owner := reference()) is not None:
                unowned -= owner.holdings.ids
        if unowned and (
            leaves := [t for t in entry.upstream if id(t) in unowned and t.grad is not None]
        ):
            entry.upstream_norms = record = eager.probe_gradients(leaves, entry.records[0])
            entry.parts.append(record.readings)  # type: ignore[arg-type]


def _gradient_fired(record: Record, argument: int) -> bool:
    fired = (record.program.probes[index] for index in record.fired())
    return any(probe.role is Role.GRADIENT and probe.subject == argument for probe in fired)
