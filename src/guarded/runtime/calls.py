"""Gather the forward runs of one outermost compiled call, and tell which results are final."""

import itertools
import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from guarded.compiler import engine, frames
from guarded.passes.values import can_be_non_finite
from guarded.records.record import Batch, Run, Step, are_clean, run_of
from guarded.runtime import backward, eager, pending
from guarded.runtime.outputs import tensors_in, tensors_of_result


class Call:
    """An outermost compiled call, with all the graphs between its breaks."""

    __slots__ = ("frame", "given", "handling", "recomputes", "root", "runs", "step")

    frame: FrameType | None  # None if the call ends with its graph, as without Dynamo
    given: set[int]  # ids of the tensors that the outermost forward was called with
    handling: BaseException | None  # the error being handled when it began
    recomputes: bool
    root: "ref[torch.nn.Module] | None"
    runs: list[Run]
    step: Step


class _Thread(threading.local):
    call: Call | None = None
    step: Step | None = None


_thread = _Thread()
_numbers = itertools.count()
_latest = Step(0, threading.get_ident())  # a recomputation may run on one of autograd's threads


def restart() -> None:
    global _numbers
    _numbers = itertools.count()
    _thread.step = None


def current_step() -> Step:
    return _thread.step or begin_step()


def begin_step() -> Step:
    global _latest
    _latest = _thread.step = Step(next(_numbers), threading.get_ident())
    return _latest


def join_step() -> tuple[Step, torch.nn.Module | None, bool]:
    """For probes outside a graph: the step, the outermost module, and whether a compiled call is
    under way. At the start of an outermost forward this is a safe point."""
    compiled_call, outermost, _ = frames.read_stack(sys._getframe(1))
    call = join(compiled_call, outermost)
    return call.step, call.root() if call.root else None, call.frame is not None


def join(frame: FrameType | None, outermost: FrameType | None) -> Call:
    call = _thread.call
    if call is not None:
        if call.frame is frame:
            return call
        _thread.call = call.frame = None  # an interrupt kept it from ending
        _submit(call, trains=True)
    call = Call()
    entry = outermost or frame
    first, root, given = (True, None, []) if entry is None else frames.visit(entry)
    call.recomputes = engine.backward_id() != -1
    if call.recomputes:
        backward.join()
        asking = run_of(engine.current_node())
        call.step = _latest if asking is None else asking.step
        call.step.take_hold()  # a checkpoint lets go of its inputs once it has recomputed
    elif first:
        if backward.unfinished or not pending.is_idle():
            backward.close_abandoned()
            pending.age()
            pending.safe_point(threading.get_ident())
        step = _thread.step
        # A forward that was dropped without a backward has ended its step too.
        if step is None or step.finished or (step.anchor and step.anchor() is None):
            step = begin_step()
        call.step = step
    else:
        call.step = current_step()
    call.frame, call.runs, call.handling = frame, [], sys.exc_info()[1]
    call.root = None if root is None else ref(root)
    call.given = set(map(id, tensors_in(given)))
    if frame is not None:
        frames.on_return(frame, _end_call)
        _thread.call = call
    return call


def note_outputs(results: Sequence[Any]) -> None:
    """Of the graph that has just run, as the user's code will see them."""
    call = _thread.call
    if call is not None and call.runs:
        call.runs[-1].outputs = [ref(r) if isinstance(r, Tensor) else None for r in results]


def _end_call() -> None:
    call, _thread.call = _thread.call, None
    if call is None or call.frame is None:
        return
    frame, failed = call.frame, sys.exc_info()[1] is not call.handling
    call.frame = call.handling = None
    if not call.runs:
        return
    if failed or call.recomputes or engine.in_function_forward():
        _submit(call, trains=True)
        return
    result = frames.result_of(frame)
    results = _surviving(call.runs) if result is frames.UNKNOWN else tensors_of_result(result)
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
    had_backward = awaits_backward = False
    for run in call.runs:
        had_backward |= run.had_backward
        awaits_backward |= run.program.trains and not run.had_backward
    _submit(call, trains=had_backward or awaits_backward)
    if not awaits_backward:
        call.step.finished = True
        pending.safe_point(call.step.thread)


def end_bare_graph(call: Call, run: Run, outputs: Sequence[Any]) -> None:
    results = sorted(run.program.probed_results)
    if run.program.trains:
        positions = run.program.result_positions
        run.losses = [index for index in results if outputs[positions[index]].numel() == 1]
        call.step.finished = call.step.finished or bool(run.losses)
    else:
        run.finals = results
        call.step.finished = True
    _submit(call, trains=run.program.trains)
    if not run.program.trains and not call.recomputes:
        pending.safe_point(call.step.thread)


def _declare_loss(call: Call, value: Tensor) -> None:
    reference = ref(value)
    for run in reversed(call.runs):
        for index in run.program.probed_results if run.outputs else ():
            if run.outputs[index] is reference:
                run.losses = [*run.losses, index]
                call.step.finished = True
                return
    _probe_eager_result(call, value).losses = [0]
    call.step.finished = True


def _declare_finals(call: Call, values: list[Tensor]) -> None:
    left = {id(value): value for value in values}
    for run in reversed(call.runs):
        outputs = run.outputs
        probed = run.program.probed_results if outputs else ()
        run.finals = [
            i for i in probed if (r := outputs[i]) and left.pop(id(r()), None) is not None
        ]
    for value in left.values():
        if can_be_non_finite(value) and not value.is_meta:
            _probe_eager_result(call, value).finals = [0]


def _probe_eager_result(call: Call, value: Tensor) -> Run:
    last = call.runs[-1]
    run = eager.probe_value(value, call.step, last.program.options, "result")
    run.root, run.module = last.root, last.module
    call.runs.append(run)
    return run


def _submit(call: Call, trains: bool) -> None:
    runs = call.runs
    if len(runs) > 1:
        companions = [run for run in runs if not run.program.trains]
        for run in runs:
            run.companions = companions if run.program.trains else ()
    if are_clean(runs) and (not trains or pending.is_idle()):
        return
    if any(run.losses or run.finals or run.program.updates_state for run in runs):
        pending.submit(Batch(runs, trains=trains))


def _surviving(runs: list[Run]) -> list[Tensor]:
    """Where torch does not show a call's result: the outputs that the user's code still holds."""
    references = [r for run in runs[:-1] for r in run.outputs if r and _is_held(r, runs)]
    references += filter(None, runs[-1].outputs)
    values = [value for reference in references if (value := reference()) is not None]
    # `self.total += x` hands the buffer back, to be stored again.
    state = {id(value) for run in runs if run.program.signature.updates for value in run.state}
    return [value for value in values if id(value) not in state]


def _is_held(reference: "ref[Tensor]", runs: list[Run]) -> bool:
    """Whether anyone holds a tensor but autograd and the records of these runs."""
    holders = sys.getrefcount(reference()) - 1
    value: Any = reference()
    if value is None:
        return False
    ours = sum(list(map(id, run.kept.held)).count(id(value)) for run in runs if run.kept)
    return holders > ours + int(value._use_count() > 1)  # C++ holders share one reference
