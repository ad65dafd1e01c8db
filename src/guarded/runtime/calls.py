"""Gather the records of one outermost compiled call, and tell which of its results are final."""

import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any
from weakref import ref

from torch import Tensor

from guarded.blame.eager import rerun
from guarded.blame.replay import NotReplayable
from guarded.compiler import engine, frames
from guarded.passes.values import can_be_non_finite
from guarded.records import verdict
from guarded.records.entry import Entry
from guarded.records.outputs import holds_a_nan, tensors_in, tensors_of_result
from guarded.records.record import Call, Record, record_of
from guarded.runtime import backward, coverage, crashes, eager, pending, steps, unguarded

# Among the variables of an outermost forward: its first call. A frame has no weak references, and
# to hold it would hold its tensors, so this is how its later blocks find that they are not first.
FIRST = "__guarded_call__"
_FIRST_RESULT = {0: (0,)}


class _Thread(threading.local):
    call: Call | None = None


thread = _Thread()


def join_eagerly() -> tuple[Call, bool]:
    """For probes outside a graph: a call of their own, and whether a compiled one is under way."""
    if rerun.is_running():
        raise NotReplayable("the call holds probes of its own, which would record it again")
    _, frame, variables, root, _ = frames.locate(sys._getframe(1), hook=_END_OF_ANY_CALL)
    call = join(frame, variables, root)
    return Call(call.step, call.root, call.captured), frame is not None


def join(frame: FrameType | None, variables: dict[str, Any] | None, root: Any) -> Call:
    """The call that `frames.locate` has found. The start of an outermost one is a safe point."""
    call = thread.call
    if call is not None:
        if call.frame is frame:
            return call
        thread.call = call.frame = None  # an interrupt kept it from ending
        _submit(call, trains=True)
    first = variables.get(FIRST) if variables else None
    recomputes = engine.backward_id() != -1
    if recomputes:
        backward.join()
        asking = record_of(engine.current_node())
        step = steps.latest if asking is None else asking.call.step
        step.take_hold()  # a checkpoint lets go of its inputs once it has recomputed
    elif first is None:
        if backward.unfinished:
            backward.close_abandoned()
        if pending.queue:
            if pending.open_steps:
                pending.notice_cleared_gradients()
            pending.safe_point(threading.get_ident())
        step = steps.thread.step  # type: ignore[assignment]
        # A forward that was dropped without a backward has ended its step too.
        if step is None or step.finished or (step.first_node and step.first_node() is None):
            step = steps.begin()
            if coverage.unreviewed:
                coverage.review()
    else:
        step = steps.thread.step or steps.begin()
    if first is not None:
        call = Call(step, first.root, first.captured, [], {})
        call.given, call.invocation = first.given, first.invocation
    else:
        call = Call(step, root, verdict.is_capturing(), [], {})
        if variables:
            variables[FIRST] = call
    if recomputes:  # the model's own call is no longer on the stack
        call.recomputes, call.invocation = True, step.invocation
        call.root = step.root or call.root
    elif first is None:
        step.root = root
    if frame is not None:
        call.frame, call.handling, thread.call = frame, sys.exc_info()[1], call
    return call


def given(call: Call, variables: dict[str, Any] | None) -> dict[int, Sequence[int]]:
    """Only links ask for them, so they are looked for then."""
    tensors = tensors_in([*variables["args"], *variables["kwargs"].values()]) if variables else []
    call.given = {}
    for value in tensors:
        call.given[id(value)] = () if value.is_nested else value.shape
    if variables:
        variables.get(FIRST, call).given = call.given
    return call.given


def _end_call() -> None:
    call, frame = thread.call, sys._getframe(1)
    if call is None and frames.has_hook(frame.f_locals, END_OF_CALL):
        unguarded.after_call_with_no_graph(frame)
    if call is None or call.frame is not frame:
        return
    error = sys.exc_info()[1]
    failed = error is not call.handling
    thread.call = call.frame = call.handling = None
    records = call.records
    if not records:
        return
    if failed or call.recomputes:
        if error is not None and not call.recomputes:
            crashes.explain_step(error, call.step)
        _submit(call, trains=True)
        return
    result = frame.f_locals.get(frames.RESULT, frames.UNKNOWN)
    record = records[0]
    if len(records) == 1 and not record.program.updates_state:
        # The commonest ends of a call with one graph and one result leave nothing to judge.
        outputs = call.outputs.get(0) or (None,)
        if result is frames.UNKNOWN and len(outputs) == 1 and outputs[0]:
            result = outputs[0]()
        if type(result) is Tensor:
            if result.requires_grad and result.numel() != 1:
                call.records = []  # a block in the middle of a model: its backward will tell
                return
            is_clean = record.readings is not None and record.readings.clean
            if is_clean and outputs[0] is ref(result) and not (pending.queue or pending.owners):
                if result.requires_grad:
                    call.losses = _FIRST_RESULT
                if result.requires_grad or not (
                    record.program.trains or engine.in_function_forward()
                ):
                    call.records, call.step.finished = [], True
                    return
    if engine.in_function_forward():
        _submit(call, trains=True)
        return
    results = _surviving(call) if result is frames.UNKNOWN else tensors_of_result(result)
    trains = False
    own = results and (result.get("loss") if isinstance(result, dict) else results[0])
    if isinstance(own, Tensor) and own is not results[0]:
        results = [own, *(value for value in results if value is not own)]  # the first is logged
    for value in results:
        if value.requires_grad:
            trains = True
            if value.numel() == 1 and not value.is_meta:
                _declare_loss(call, value)
    if trains:
        _submit(call, trains=True)
        return
    if call.went_back:
        # A whole step returns its loss first. The figures beside that are only logged.
        _declare_finals(call, results[:1])
        first = result[0] if isinstance(result, list | tuple) and result else result
        if type(first) is float and holds_a_nan(first):
            call.finals = {r.number: r.program.loss_results for r in records}
    else:
        is_shown = result is not frames.UNKNOWN
        _declare_finals(call, _without_figures(call, results, own) if is_shown else results)
        if type(result) is not Tensor and holds_a_nan(result):
            call.finals = {
                r.number: [*r.program.probed_results - r.program.ratios] for r in records
            }
        elif not results and result is not None:  # as a token or an image on the host
            call.finals = {r.number: r.program.hiding for r in records if r.program.hiding}
    awaits_backward = False
    for record in records:
        awaits_backward |= record.program.trains and record.number not in call.went_back
    _submit(call, trains=awaits_backward or bool(call.went_back))
    if not awaits_backward:
        call.step.finished = True
        # The late verdicts of all the blocks of a model go together, at the next safe point.
        is_block = record.module is not call.root
        if pending.queue and not (is_block and record.readings and record.readings.values is None):
            pending.safe_point(call.step.thread, just_ended=[call.step])


END_OF_CALL = frames.at_end_of_calls(_end_call)
_END_OF_ANY_CALL = frames.at_end_of_calls(_end_call)  # whose backend may be another


def end_bare_graph(record: Record, outputs: Sequence[Any]) -> None:
    """Without Dynamo, a call ends with its graph."""
    call, program = record.call, record.program
    results = sorted(program.probed_results)
    if program.trains:
        losses = [i for i in results if outputs[program.result_positions[i]].numel() == 1]
        call.losses = {0: losses} if losses else {}
    else:
        call.finals = {0: [index for index in results if index not in program.ratios]}
    call.step.finished |= bool(call.losses) or not program.trains
    _submit(call, trains=program.trains)
    if not program.trains and not call.recomputes:
        pending.safe_point(call.step.thread)


def _declare_loss(call: Call, value: Tensor) -> None:
    reference = ref(value)
    call.step.finished = True
    for record in reversed(call.records):
        outputs = call.outputs.get(record.number)
        for index in record.program.probed_results if outputs else ():
            if outputs[index] is reference:  # type: ignore[index]
                known = call.losses.get(record.number, ())
                call.losses = {**call.losses, record.number: (*known, index)}
                return
    call.losses = {**call.losses, _probe_eager_result(call, value): (0,)}


def _without_figures(call: Call, values: list[Tensor], own: Any) -> list[Tensor]:
    """In an evaluation too, the numbers and vectors beside a loss are only logged.

    `own` stands where a model returns its loss, which may be written by hand.
    """
    losses = set()
    for record in call.records:
        outputs = call.outputs.get(record.number)
        for index in record.program.loss_results if outputs else ():
            if (output := outputs[index]) is not None:  # type: ignore[index]
                losses.add(id(output()))
    if losses.isdisjoint(map(id, values)):
        return values
    return [value for value in values if value.dim() > 1 or id(value) in losses or value is own]


def _declare_finals(call: Call, values: list[Tensor]) -> None:
    left = dict(zip(map(id, values), values, strict=True))
    found = call.finals = {}
    for record in reversed(call.records):
        outputs, finals = call.outputs.get(record.number), []
        for index in record.program.probed_results if outputs else ():
            if (output := outputs[index]) and left.pop(id(output()), None) is not None:  # type: ignore[index]
                finals += [] if index in record.program.ratios else [index]
        if finals:
            found[record.number] = finals
    for value in left.values():
        if can_be_non_finite(value) and not value.is_meta:
            found[_probe_eager_result(call, value)] = [0]


def _probe_eager_result(call: Call, value: Tensor) -> int:
    last, number = call.records[-1], len(call.records)
    options = last.program.options
    call.records.append(eager.probe_value(value, call, options, "result", number, last.module))
    return number


def before_step(owner: pending.Owner) -> None:
    """An optimizer steps inside the compiled call, so it must hear now of the updated buffers."""
    call = thread.call
    assert call is not None
    updates = [record for record in call.records[call.stepped :] if record.program.updates_state]
    if updates:
        pending.submit(Entry(updates))
    call.stepped, call.stepper = len(call.records), ref(owner)


def _submit(call: Call, trains: bool) -> None:
    records, call.records = call.records, []
    if len(records) > 1:
        # No autograd node keeps these alive, and blame may have to pass through them.
        companions = [record for record in records if not record.program.trains]
        for record in records:
            if record.program.trains:
                record.companions.extend(companions)  # type: ignore[attr-defined]
    matters, clean = bool(call.losses or call.finals), True
    for record in records:
        matters |= record.program.updates_state and record.number >= call.stepped
        clean &= record.readings is None or record.readings.clean
    if matters and not (clean and not (trains and pending.owners)):
        pending.submit(Entry(records, trains=trains), after_step_of=call.stepper)


def _surviving(call: Call) -> list[Tensor]:
    """Where torch does not show a call's result: the outputs that the user's code still holds."""
    records = call.records
    ours = [id(value) for record in records for kept in record.memory for value in kept.held]
    references = [r for record in records[:-1] for r in record.outputs if r]
    references = [r for r in references if frames.is_held(r, ours.count(id(r())))]
    references += filter(None, records[-1].outputs)
    values = [value for reference in references if (value := reference()) is not None]
    # `self.total += x` hands the buffer back, to be stored again.
    state = {id(v) for record in records if record.program.signature.updates for v in record.state}
    return [value for value in values if id(value) not in state]
