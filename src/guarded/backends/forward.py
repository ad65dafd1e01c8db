"""Record the runs of forward graphs."""

import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from guarded.backends.compiled_autograd import take_over
from guarded.compiler import compiled_autograd, engine, frames
from guarded.records.memory import keep
from guarded.records.program import Program
from guarded.records.record import RECORD, Link, Run, run_of
from guarded.runtime import calls
from guarded.runtime.outputs import take_verdict


class _Thread(threading.local):
    # Of the graph that is about to run: its arguments, and the frame that called it.
    entered: tuple[Sequence[Any], FrameType] | None = None


_thread = _Thread()


def around_graph(compiled: Callable[..., Any], held: Sequence[Tensor] = ()) -> Callable[..., Any]:
    """Wrap a whole compiled graph, to see its arguments and results as the user's code does.

    `held` are the parameters and buffers that the graph holds itself. They follow its arguments.
    """
    compiled, held = frames.undisabled(compiled), tuple(held)

    @frames.never_traced
    def guarded_graph(*arguments: Any) -> Any:
        _thread.entered = arguments + held, sys._getframe(1)
        try:
            results = compiled(*arguments)
            ran = _thread.entered is None  # not when DDP's splitter asks for fake results
        finally:
            _thread.entered = None
        if ran and isinstance(results, (list, tuple)):
            calls.note_outputs(results)
        return results

    return guarded_graph


def run_forward(program: Program, compiled: Callable[..., Any], inputs: list[Any]) -> Any:
    arguments, caller = _thread.entered or (tuple(inputs), sys._getframe(1))
    _thread.entered = None
    compiled_call, outermost, innermost = frames.read_stack(caller)
    call = calls.join(compiled_call, outermost)
    step = call.step
    step.bytes += program.footprint
    run = Run(program, step, keep(program, inputs, step.bytes))
    run.root = call.root
    if innermost is not None:
        run.module = ref(frames.module_of(innermost))
    if program.trains:
        _hang_on_autograd(run)

    outputs = take_verdict(run, compiled(inputs))

    step.runs.append(ref(run))
    call.runs.append(run)
    clean = run.verdict is None or run.verdict.clean
    # Blame never leads into a graph whose results were all probed and found finite.
    if not clean or program.trains or program.signature.updates:
        _link_arguments(run, arguments, call)
    if not clean and run.arrived() and run.is_unusual():
        step.suspicious = True
    if not step.suspicious:
        if program.trains:
            if engine.saved_tensor_hooks(True) and not call.recomputes:
                run.hold_loosely(step.bytes)
            elif program.saved_inputs and run.kept is not None:
                run.kept.share_saved(program, outputs)
        elif clean and not torch.is_grad_enabled():
            run.kept = None
        elif clean or program.graph_break or not run.arrived():  # else its result may be a fault
            run.await_verdict(step.bytes)
    if call.frame is None:
        calls.end_bare_graph(call, run, outputs)
    return outputs


def _hang_on_autograd(run: Run) -> None:
    """The record then lives exactly as long as its backward can still run."""
    program = run.program
    context, depth = frames.forward_context(program.context_depth)
    if depth != program.context_depth:
        program.context_depth = depth
        compiled_autograd.on_capture(context, take_over)
    setattr(context, RECORD, run)
    run.context = ref(context)
    run.step.anchor = run.step.anchor or run.context


def _link_arguments(run: Run, arguments: Sequence[Any], call: calls.Call) -> None:
    state = run.state = list(arguments)
    for index in run.program.activations:
        value = state[index]
        grad_fn = value.grad_fn
        is_custom = isinstance(grad_fn, BackwardCFunction) and run_of(grad_fn) is None
        anchor = engine.anchor_of(value) if is_custom else None
        run.links[index] = Link(ref(value), grad_fn, id(value) in call.given, anchor)
        # The inputs of a recomputation look like leaves, but their gradients travel on.
        if grad_fn is not None or not value.requires_grad or call.recomputes:
            state[index] = None
