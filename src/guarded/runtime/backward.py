"""Gather the records of one whole backward into an entry."""

import itertools
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from guarded.blame import faults
from guarded.compiler import engine, frames
from guarded.records.allowance import charge, count, room_in
from guarded.records.entry import Entry
from guarded.records.memory import Kept
from guarded.records.record import RECORD, Record
from guarded.runtime import core, eager, fused_norms, pending, results

_DEEPSPEEDS = ("_hp_mapping", "ds_id")  # attributes of the weights that it manages


class Backward:
    """One that is under way."""

    weight: Tensor | None = None  # the first that it has reached
    accumulates = False  # that weight had a gradient already
    room: float | None = None  # the bytes that its inputs may take until the verdict is read
    size = 0  # the bytes that they do take
    kept: Kept | None = None  # one of those inputs; when it is freed, all the bytes are free again

    def __init__(self, retained: bool) -> None:
        self.retained = retained  # autograd keeps its graph for another
        self.records: list[Record] = []
        self.stamps: list[Any] = []  # for `fused_norms`

    def reach(self, weight: Tensor | None) -> None:
        if self.weight is None and weight is not None:
            self.weight, self.accumulates = weight, weight.grad is not None

    def make_room(self, record: Record) -> None:
        """A graph's backward has run. Let go of its inputs, unless the allowance has room."""
        if record.program.options.replay_bytes is not None:
            return  # all were counted when they were kept
        done = [] if self.retained else record.forward.memory  # type: ignore[union-attr]
        if self.room is None:
            self.room = room_in(None, record.call.step)
        for memory in filter(None, (done, record.memory)):  # a forward can be replayed alone
            if self.size + memory[0].size <= self.room:
                self.size, self.kept = self.size + memory[0].size, memory[0]
            else:
                memory.clear()


def join() -> Backward:
    """The backward that is under way. It is closed when the engine finishes it."""
    runtime, number = core.runtime, engine.backward_id()
    whole: Backward | None = runtime.backwards.get(number)
    if whole is None:
        whole = runtime.backwards[number] = Backward(engine.retains_graph())
        # Twice, since DDP and FSDP finish in callbacks of their own, which an error would skip.
        engine.queue_callback(partial(engine.queue_callback, partial(_end, number)))
        if runtime.thread.outer_backward not in runtime.backwards:
            runtime.thread.outer_backward = number
            if runtime.owners:
                notice_cleared_gradients(zeroed_too=True)
    return whole


def notice_cleared_gradients(zeroed_too: bool = False) -> None:
    for reference in core.runtime.owners:
        if (owner := reference()) is not None:
            owner.open_step.notice_cleared_gradients(zeroed_too)


def close_abandoned() -> None:
    """Close what a backward of this thread left open when it ended in an error."""
    backwards = core.runtime.backwards
    for number, whole in list(backwards.items()):
        is_mine = whole.records and whole.records[0].step.thread == threading.get_ident()
        if is_mine and backwards.pop(number, None) is whole:
            submit(whole)


@frames.never_traced  # a compiled training step calls backward with Dynamo switched on
def _end(number: int) -> None:
    runtime = core.runtime
    whole = runtime.backwards.pop(number, None)
    if whole is None or not whole.records:
        return
    is_nested = engine.current_node() is not None
    if is_nested and (outer := runtime.backwards.get(runtime.thread.outer_backward)):
        outer.records += whole.records
        outer.stamps += whole.stamps
        _count_kept(whole)
        if outer.weight is None:
            outer.weight, outer.accumulates = whole.weight, whole.accumulates
        return
    if runtime.census.unreviewed and not is_nested:
        runtime.census.review(after_backward=True)
    entry = submit(whole)
    # ZeRO finishes its backward after autograd's has returned, which an error would skip.
    if not (is_nested or _is_deepspeeds(entry)):
        pending.safe_point(entry.thread, just_ended=entry)


def submit(whole: Backward) -> Entry:
    runtime, records = core.runtime, whole.records
    call, options = records[0].call, records[0].program.options
    _count_kept(whole)
    if records[0].program.backward:
        runtime.norms = fused_norms.Norms(records, whole.stamps)
    if weights := runtime.census.eager_weights.get(id(call.root)):
        _probe_eager_weights(records, weights)
    entry = Entry(records, backward=True)
    entry.accumulates, entry.retained = whole.accumulates, whole.retained
    if runtime.forwards or call.records:
        _add_forwards(entry)
    if options.loss_scaling is not None:
        entry.scaled = options.loss_scaling
    elif runtime.scalers or _is_deepspeeds(entry):  # which has its own scaler
        entry.scaled = any(record.program.uses_float16 for record in entry.around)
    _follow_eager_code(entry)
    if whole.weight is not None:
        runtime.fresh_starts += not whole.accumulates
        runtime.ended.append((call.step.number, call.root, id(whole.weight), runtime.fresh_starts))
    for kept in call.invocation:
        kept.went_back = True
    if (call.invocation or call.step.loss_call) and not call.step.suspicious:
        # Last, since the inputs of the graphs are worth more.
        charge(options.replay_bytes, call.step, call.invocation, call.step.loss_call)
    pending.submit(entry)
    return entry


def _count_kept(whole: Backward) -> None:
    if whole.kept is not None:
        count(None, whole.records[0].call.step, whole.kept, whole.size)


def _add_forwards(entry: Entry) -> None:
    """The rest of the calls that the backward went through, and the loss that it started from."""
    call = entry.records[0].call
    waiting = pending.take_forwards(entry)
    forwards = [record for other in waiting for record in other.records]
    entry.beside = [leaf for other in waiting for leaf in other.beside]
    entry.opaque = any(other.opaque for other in waiting)
    if call.frame is not None:  # a whole step in one compiled function, which must not run again
        call.invocation.clear()
        forwards += call.records
        for record in call.records:
            results.note_numbers(record)
        call.records, call.has_gone_back = [], True
    entry.around[:] = dict.fromkeys([*forwards, *entry.around])
    if (core.runtime.owners or call.frame is not None) and any(r.numbers for r in forwards):
        edges = engine.edges_behind_scaling(frames.roots_of_backward(entry.thread))
        for edge, record in itertools.product(edges, forwards):
            if (index := record.numbers.get(edge)) is not None:
                record.losses, record.trained_on = (*record.losses, index), index
                return


def _is_deepspeeds(entry: Entry) -> bool:
    if "deepspeed" not in sys.modules:
        return False
    weights = (v for record in entry.around for v in record.state)
    return any(hasattr(weight, mark) for weight in weights for mark in _DEEPSPEEDS)


def _unowned(leaves: Sequence[Tensor | None]) -> list[Tensor]:
    """Those with a gradient that no protected optimizer will read."""
    found = [leaf for leaf in leaves if leaf is not None and leaf.grad is not None]
    for owner in core.runtime.live_owners():
        found = [leaf for leaf in found if id(leaf) not in owner.holdings.ids]
    return found


def _probe_eager_weights(records: list[Record], weights: list[Any]) -> None:
    """Their gradients may go bad where no graph is upstream, as those of LoRA in a checkpoint."""
    if leaves := _unowned([reference() for reference in weights]):
        records.append(eager.probe_gradients(leaves, records[0], explain=faults.of_eager_gradients))


def _follow_eager_code(entry: Entry) -> None:
    """Find the leaves that gradients reach through eager code, and probe those with no owner."""
    starts = [
        grad_fn
        for record in entry.around
        for _, _, grad_fn, _ in record.sources
        if grad_fn is not None and not hasattr(grad_fn, RECORD) and record.went_back
    ]
    if starts:
        entry.upstream = eager.leaves_behind(entry, starts)
        if leaves := _unowned(entry.upstream):
            entry.upstream_norms = eager.probe_gradients(leaves, entry.records[0])
