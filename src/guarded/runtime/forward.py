"""Record forward runs, and gather those of one compiled call into a batch."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from guarded.compiler import engine, frames
from guarded.passes.values import can_be_non_finite
from guarded.recording.memory import keep
from guarded.recording.program import Program
from guarded.recording.runs import RECORD, Batch, Link, Run, Step
from guarded.runtime import backward, eager, pending
from guarded.runtime.outputs import take_verdict


class _Call:
    """An outermost compiled call, with all the graphs between its breaks."""

    def __init__(self, step: Step, root: torch.nn.Module | None, given: set[int]) -> None:
        self.step, self.given = step, given
        self.root = None if root is None else weakref.ref(root)
        self.runs: list[Run] = []
        self.recomputes = engine.in_backward()


class _Thread(threading.local):
    call: _Call | None = None
    step: Step | None = None
    arguments: Sequence[Any] | None = None  # of the graph that is about to run
    started = 0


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


def around_graph(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a whole compiled graph, to see its arguments and results as the user's code does."""

    def guarded_graph(*arguments: Any) -> Any:
        _thread.arguments = arguments
        started = _thread.started
        try:
            results = compiled(*arguments)
        finally:
            _thread.arguments = None
        if _thread.started != started and _thread.call is not None:
            _thread.call.runs[-1].outputs = _references(results)
        return results

    return guarded_graph


def run_forward(program: Program, compiled: Callable[..., Any], inputs: list[Any]) -> Any:
    arguments, _thread.arguments = _thread.arguments or inputs, None
    call, ends_here = _thread.call, False
    if call is None:
        call, ends_here = _open_call()
    step = call.step
    step.bytes += program.footprint
    run = Run(program, step, keep(program, inputs, step.bytes), root=call.root)
    _note_arguments(run, arguments, call)
    del arguments
    if program.trains:
        context = frames.forward_context()
        setattr(context, RECORD, run)
        run.context = weakref.ref(context)

    outputs = take_verdict(run, compiled(inputs))

    _thread.started += 1
    step.runs.append(weakref.ref(run))
    call.runs.append(run)
    if run.arrived() and run.is_unusual():
        step.suspicious = True
    if not program.trains and not step.suspicious:
        if run.arrived() and not torch.is_grad_enabled():
            run.kept = None
        run.await_verdict(step.bytes)
    if ends_here:
        _end_bare_graph(call, run, outputs)
    return outputs


def _open_call() -> tuple[_Call, bool]:
    """Also says whether the call ends with this graph, as when Dynamo is not involved."""
    stack = frames.read_stack()
    first, given = stack.entry()
    if engine.in_backward():
        backward.join()
        step = _latest
    else:
        if first:
            backward.close_abandoned()
            pending.age()
            pending.safe_point(threading.get_ident())
        step = _thread.step or begin_step()
        if first and step.finished:
            step = begin_step()
    call = _Call(step, stack.root(), set(map(id, tensors_in(given))))
    if not stack.on_return(_end_call):
        return call, True
    _thread.call = call
    return call, False


def _note_arguments(run: Run, arguments: Sequence[Any], call: _Call) -> None:
    state = run.state = list(arguments)
    for index in run.program.activations:
        value = arguments[index]
        grad_fn = value.grad_fn
        run.links[index] = Link(weakref.ref(value), grad_fn, id(value) in call.given)
        # The inputs of a recomputation look like leaves, but their gradients travel on.
        if grad_fn is not None or not value.requires_grad or call.recomputes:
            state[index] = None
    module = frames.calling_module()
    run.module = None if module is None else weakref.ref(module)


def _end_call(result: Any, failed: bool) -> None:
    call, _thread.call = _thread.call, None
    if call is None or not call.runs:
        return
    if failed or call.recomputes or engine.in_function_forward():
        _submit(call, trains=True)
        return
    results = _surviving(call.runs) if result is frames.UNKNOWN else list(tensors_in(result))
    trains = any(value.requires_grad for value in results)
    for value in results:
        if can_be_non_finite(value) and (
            not trains or (value.requires_grad and value.numel() == 1)
        ):
            _declare_final(call, value, trains)
    if not trains and not any(run.program.trains and not run.had_backward for run in call.runs):
        _submit(call, trains=any(run.had_backward for run in call.runs))
        call.step.finished = True
        pending.safe_point(call.step.thread)
    else:
        _submit(call, trains=True)


def _end_bare_graph(call: _Call, run: Run, outputs: Sequence[Any]) -> None:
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


def _declare_final(call: _Call, value: Tensor, is_loss: bool) -> None:
    reference = weakref.ref(value)
    found = next(
        (
            (run, index)
            for run in reversed(call.runs)
            for index in run.program.probed_results
            if index < len(run.outputs) and run.outputs[index] is reference
        ),
        None,
    )
    if found is None:  # eager code made it
        last = call.runs[-1]
        found = eager.probe_value(value, call.step, last.program.options, "result"), 0
        found[0].root, found[0].module = last.root, last.module
        call.runs.append(found[0])
    run, index = found
    if is_loss:
        run.losses = [*run.losses, index]
        call.step.finished = True
    else:
        run.finals = [*run.finals, index]


def _submit(call: _Call, trains: bool) -> None:
    runs = call.runs
    if len(runs) > 1:
        companions = [run for run in runs if not run.program.trains]
        for run in runs:
            run.companions = companions if run.program.trains else ()
    if any(run.losses or run.finals or run.program.updates_state for run in runs):
        pending.submit(Batch(runs, trains=trains))


def _surviving(runs: list[Run]) -> list[Tensor]:
    """Where torch does not show a call's result: the outputs that no later graph took in."""
    taken = {id(link.tensor) for run in runs for link in run.links.values()}
    last = runs[-1].outputs
    references = [r for run in runs[:-1] for r in run.outputs if id(r) not in taken]
    values = (reference() for reference in (*references, *last) if reference is not None)
    return [value for value in values if value is not None]


def _references(values: Sequence[Any]) -> list["weakref.ref[Tensor] | None"]:
    return [weakref.ref(value) if isinstance(value, Tensor) else None for value in values]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested sequences, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, name, None) for name in value.__dataclass_fields__]
    if isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
