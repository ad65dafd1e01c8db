"""Gather the records of one outermost compiled call, and tell which of its results are final."""

import itertools
import sys
import threading
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import Any
from weakref import ref

from torch import Tensor

from guarded.compiler import engine, frames
from guarded.passes.values import can_be_non_finite
from guarded.records import verdict
from guarded.records.entry import Entry
from guarded.records.record import Call, Record, Step, record_of
from guarded.runtime import backward, eager, pending
from guarded.runtime.outputs import tensors_in, tensors_of_result

# Among the variables of an outermost forward: its first call. A frame has no weak references, and
# to hold it would hold its tensors, so this is how its later blocks find that they are not first.
_FIRST = "__guarded_call__"
_FIRST_RESULT = {0: (0,)}


class _Thread(threading.local):
    call: Call | None = None
    step: Step | None = None


_thread = _Thread()
_numbers = itertools.count()
_latest = Step(0, threading.get_ident(), [])  # a recomputation may run on one of autograd's threads


def restart() -> None:
    global _numbers, _latest
    _numbers, _latest = itertools.count(), Step(0, threading.get_ident(), [])
    _thread.step = None


def current_step() -> Step:
    return _thread.step or begin_step()


def begin_step() -> Step:
    global _latest
    _latest = _thread.step = Step(next(_numbers), threading.get_ident(), [])
    return _latest


def join_eagerly() -> tuple[Call, bool]:
    """For probes outside a graph: a call of their own, and whether a compiled one is under way."""
    _, frame, variables, root, _ = frames.locate(sys._getframe(1), hook=_END_OF_ANY_CALL)
    call = join(frame, variables, root)
    return Call(call.step, call.root, call.captured), frame is not None


def join(frame: FrameType | None, variables: dict[str, Any] | None, root: Any) -> Call:
    """The call that `frames.locate` has found. The start of an outermost one is a safe point."""
    call = _thread.call
    if call is not None:
        if call.frame is frame:
            return call
        _thread.call = call.frame = None  # an interrupt kept it from ending
        _submit(call, trains=True)
    first = variables.get(_FIRST) if variables else None
    recomputes = engine.backward_id() != -1
    if recomputes:
        backward.join()
        asking = record_of(engine.current_node())
        step = _latest if asking is None else asking.call.step
        step.take_hold()  # a checkpoint lets go of its inputs once it has recomputed
    elif first is None:
        if backward.unfinished:
            backward.close_abandoned()
        if pending.queue:
            if pending.open_steps:
                pending.notice_cleared_gradients()
            pending.safe_point(threading.get_ident())
        step = _thread.step  # type: ignore[assignment]
        # A forward that was dropped without a backward has ended its step too.
        if step is None or step.finished or (step.first_node and step.first_node() is None):
            step = begin_step()
    else:
        step = _thread.step or begin_step()
    if first is not None:
        call = Call(step, first.root, first.captured, [], {})
        call.given = first.given
    else:
        call = Call(step, root, verdict.is_capturing(), [], {})
        if variables:
            variables[_FIRST] = call
    if recomputes:
        call.recomputes = True
    if frame is not None:
        call.frame, call.handling, _thread.call = frame, sys.exc_info()[1], call
    return call


def given(call: Call, variables: dict[str, Any] | None) -> set[int]:
    """Only links ask for them, so they are looked for then."""
    call.given = set(
        map(
            id, tensors_in([*variables["args"], *variables["kwargs"].values()]) if variables else ()
        )
    )
    if variables:
        variables.get(_FIRST, call).given = call.given
    return call.given


def _end_call() -> None:
    call, frame = _thread.call, sys._getframe(1)
    if call is None:
        _warn_if_unguarded(frame)
    if call is None or call.frame is not frame:
        return
    failed = sys.exc_info()[1] is not call.handling
    _thread.call = call.frame = call.handling = None
    records = call.records
    if not records:
        return
    if failed or call.recomputes:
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
    for value in results:
        if value.requires_grad:
            trains = True
            if value.numel() == 1 and not value.is_meta:
                _declare_loss(call, value)
    if trains:
        _submit(call, trains=True)
        return
    _declare_finals(call, results)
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


def _warn_if_unguarded(frame: FrameType) -> None:
    """A compiled function that has run guarded graphs has now run none."""
    variables = frame.f_locals
    is_ours = frames.has_hook(variables, END_OF_CALL)
    if not is_ours or sys.exc_info()[1] is not None or frames.is_forced_to_run_eagerly():
        return
    result = variables.get(frames.RESULT, frames.UNKNOWN)
    given = set(map(id, tensors_in([*variables["args"], *variables["kwargs"].values()])))
    if result is frames.UNKNOWN or not given.issuperset(map(id, tensors_of_result(result))):
        warnings.warn(
            "guarded: a compiled function ran eagerly, so this call was not guarded. Dynamo does "
            "that past its recompile limit, and for good after a torch.func transform over the "
            "function; raise torch._dynamo.config.recompile_limit, or transform the uncompiled one",
            RuntimeWarning,
            stacklevel=1,
        )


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
        matters |= record.program.updates_state
        clean &= record.readings is None or record.readings.clean
    if matters and not (clean and not (trains and pending.owners)):
        pending.submit(Entry(records, trains=trains))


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
