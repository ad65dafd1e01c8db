"""Find the call that a graph runs in, and tell at its end which of its results matter."""

import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from guarded.blame.eager import rerun
from guarded.blame.replay import NotReplayable
from guarded.compiler import engine, frames, targets
from guarded.records import verdict
from guarded.records.entry import Entry
from guarded.records.outputs import tensors_in
from guarded.records.program import Program
from guarded.records.record import NOTHING_KEPT, Call, Record, record_of
from guarded.runtime import (
    backward,
    bindings,
    core,
    crashes,
    invocations,
    pending,
    results,
    steps,
    unguarded,
)

_OPEN = "__guarded_call__"


class _OpenCall:
    """Lies among the variables of an outermost call, and so is freed when that returns.

    A frame has no weak references, and to hold it would hold its tensors.
    """

    def __init__(self, call: Call) -> None:
        self.call = call


def new_record(program: Program, arguments: list[Any]) -> Record:
    """For a forward graph that is about to run.

    One that is all of its compiled call is known by its weights. Then the stack is looked at only
    once in each outermost call, to see that this is the call that it was before.
    """
    thread = core.runtime.thread
    thread.has_run = True
    is_plain = thread.compiled is None and engine.backward_id() == -1
    is_plain = is_plain and (program.trains or not engine.in_function_forward())
    binding = bindings.known(program, arguments) if is_plain else None
    call = None if binding is None else _open_call(binding.root)
    if call is None and binding is not None:
        variables = frames.outermost_at(binding.depth, binding.root)
        if variables is not None:
            call = _join(None, variables, binding.root)
            if call.invocation is NOTHING_KEPT and binding.root is not binding.module:
                invocations.keep(call, variables, program)
    if call is None or binding is None:
        frame, variables, root, module, depth = frames.locate(END_OF_CALL)
        call = _join(frame, variables, root)
        binding = bindings.find(program, call, module, arguments, depth)
        if call.invocation is NOTHING_KEPT and (program.is_part or root is not module):
            invocations.keep(call, variables, program)
    return Record(program, call, None, [], None, arguments, binding.module, binding)


def _open_call(root: Any) -> Call | None:
    """The call of this model that is under way, if a graph has run in it."""
    found = core.runtime.thread.open()
    # An error that is kept holds the frames of a call that has ended.
    is_open = found is not None and found.call.root is root and not found.call.step.finished
    return found.call if is_open else None


def _join(compiled: Any, variables: dict[str, Any] | None, root: Any) -> Call:
    """The call that has been found on the stack."""
    thread = core.runtime.thread
    if (call := thread.compiled) is not None:
        if call.frame is compiled:
            return call
        _submit(_close(call), trains=True)  # an interrupt kept it from ending
    if variables and _OPEN in variables:
        call = variables[_OPEN].call
    else:
        call = _begin(root) if engine.backward_id() == -1 else _begin_recomputation(root)
        if variables:
            variables[_OPEN] = _OpenCall(call)
            thread.open = weakref.ref(variables[_OPEN])
            given = tensors_in([*variables["args"], *variables["kwargs"].values()])
            call.given = {id(value): () if value.is_nested else value.shape for value in given}
    if compiled is not None:
        call.frame, call.handling, thread.compiled = compiled, sys.exc_info()[1], call
    return call


def join_eagerly() -> tuple[Call, bool]:
    """For probes outside a graph: a call of their own, and whether a compiled one is under way."""
    if rerun.is_running():
        raise NotReplayable("the call holds probes of its own, which would record it again")
    compiled, variables, root, *_ = frames.locate(_END_OF_ANY_CALL)
    call = _join(compiled, variables, root)
    return Call(call.step, call.root, call.captured), compiled is not None


def _begin(root: Any) -> Call:
    """The start of an outermost call is a safe point."""
    runtime = core.runtime
    if runtime.backwards:
        backward.close_abandoned()
    pending.safe_point(threading.get_ident())
    step = runtime.thread.step
    # A forward that was dropped without a backward has ended its step too.
    if step is None or step.finished or (step.first_node and step.first_node() is None):
        step = steps.begin()
        if runtime.census.unreviewed:
            runtime.census.review()
    step.root = root
    return Call(step, root, verdict.is_capturing())


def _begin_recomputation(root: Any) -> Call:
    backward.join()
    asking = record_of(engine.current_node())
    step = core.runtime.latest if asking is None else asking.step
    step.take_hold()  # a checkpoint lets go of its inputs once it has recomputed
    # The model's own call is no longer on the stack.
    call = Call(step, step.root or root, verdict.is_capturing())
    call.recomputes, call.invocation = True, step.invocation
    return call


def _close(call: Call) -> list[Record]:
    records, call.records = call.records, []
    core.runtime.thread.compiled = call.frame = call.handling = None
    return records


def _end_compiled_call() -> None:
    thread = core.runtime.thread
    call, has_run, thread.has_run = thread.compiled, thread.has_run, False
    if call is None and has_run:
        if (ended := thread.evaluated) is not None:
            thread.evaluated = None
            _end_evaluation(ended)
        return
    frame = frames.calling_frame()
    if call is None and frames.has_hook(frame, END_OF_CALL):
        _after_call_with_no_graph(frame)
    if call is None or call.frame is not frame:
        return
    error = sys.exc_info()[1]
    failed = error is not call.handling
    records = _close(call)
    if records and call.recomputes and not failed:
        results.declare_recomputed(records, frames.result_of(frame))
    if not records or call.recomputes:
        return
    if failed and error is not None:
        crashes.explain_step(error, call.step)
    if failed or call.has_gone_back or engine.in_function_forward():
        _submit(records, trains=True)
        return
    result, last = frames.result_of(frame), records[-1]
    trains = results.declare(records, result)
    if last.binding is not None:
        is_alone = len(records) == 1 and last.binding.is_from_the_top
        is_alone = is_alone and trains == last.program.trains
        last.binding.is_whole = is_alone and results.are_its_own(last, result)
        last.binding.finals = last.finals
    _submit(records, trains)
    if not trains:
        _end_evaluation(last)


def _end_evaluation(last: Record) -> None:
    call = last.call
    call.step.finished = True
    # The late verdicts of all the blocks of a model go together, at the next safe point.
    if last.module is call.root or verdict.reads_at_once(last.program.devices[-1]):
        pending.safe_point(call.step.thread, just_ended=call.step)


def _after_call_with_no_graph(frame: Any) -> None:
    """Only its arguments can tell anything about a later fault."""
    unguarded.expectations().after_call_with_no_graph(frame)
    if engine.in_backward() or rerun.is_running():
        return
    target, args, kwargs = frames.call_in(frame)
    invocations.keep_without_graph(target, args, kwargs)
    if (module := targets.module_behind(target)) is not None:
        for owner in core.runtime.live_owners():
            owner.eager_calls.note(module, args, kwargs)


END_OF_CALL = frames.at_end_of_calls(_end_compiled_call)
_END_OF_ANY_CALL = frames.at_end_of_calls(_end_compiled_call)  # whose backend may be another


def end_whole_graph(record: Record, values: Sequence[Any]) -> None:
    """A graph that is all of its compiled call has the results of that call."""
    if not record.program.trains:
        record.finals, core.runtime.thread.evaluated = record.binding.finals, record
        _submit([record], trains=False)
    elif record.program.probed_results or record.program.updates_state:
        results.declare([record], values)
        _submit([record], trains=True)


def end_bare_graph(record: Record, outputs: Sequence[Any]) -> None:
    """Without Dynamo, a call ends with its graph."""
    call, program = record.call, record.program
    if call.frame is not None:
        return  # the compiled call around it will end
    if program.trains:
        sizes = {i: outputs[program.result_positions[i]].numel() for i in program.probed_results}
        record.losses = tuple(index for index, size in sizes.items() if size == 1)
    else:
        record.finals = [*program.probed_results - program.ratios]
    call.step.finished |= bool(record.losses) or not program.trains
    if not call.recomputes:
        _submit([record], program.trains)
        if not program.trains:
            pending.safe_point(call.step.thread)


def _submit(records: list[Record], trains: bool) -> None:
    """A lone graph with nothing to judge needs no entry: its autograd node keeps its record."""
    for record in records:
        if record.losses or record.finals or record.program.updates_state:
            break
    else:
        if not trains or len(records) <= 1:
            return
    pending.submit(Entry(records, trains=trains))
