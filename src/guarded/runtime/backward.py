"""Record backward runs, and gather those of one whole backward into a batch."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from guarded.compiler import engine, frames
from guarded.passes import readings
from guarded.passes.plan import Role
from guarded.records.memory import keep
from guarded.records.program import Program
from guarded.records.record import Batch, Run, are_clean, run_of
from guarded.records.verdict import Verdict
from guarded.runtime import fused_norms, pending
from guarded.runtime.outputs import take_verdict


class _Thread(threading.local):
    outer: int | None = None  # the backward that a reentrant checkpoint will nest another in


_thread = _Thread()
unfinished: dict[int, list[Run]] = {}  # by the engine's number for a backward


def join() -> list[Run]:
    """The runs of the backward that is under way. It is closed when the engine finishes it."""
    number = engine.backward_id()
    runs = unfinished.get(number)
    if runs is None:
        runs = unfinished[number] = []
        engine.queue_callback(partial(_graph_is_done, number))
    if _thread.outer not in unfinished:
        _thread.outer = number
    return runs


def run_backward(program: Program, compiled: Callable[..., Any], inputs: list[Any]) -> Any:
    forward = run_of(engine.current_node())
    if forward is None:
        raise RuntimeError(
            "this backward graph is guarded but its forward is not; use guarded for both"
        )
    step = forward.step
    if step.has_loose:
        step.take_hold()
    run = Run(program, step, forward.kept and keep(program, inputs, step.bytes), forward)
    outputs = take_verdict(run, compiled(inputs))
    fused_norms.note(run, outputs)
    join().append(run)
    forward.had_backward = step.finished = True
    forward.retained = retained = engine.retains_graph()
    if run.verdict is None or run.verdict.clean:
        arrived = True
    elif (arrived := run.arrived()) and run.is_unusual():
        step.suspicious = True
    if step.suspicious:
        return outputs
    if arrived:
        run.kept = None
        if not retained:
            forward.kept = None
    else:
        run.await_verdict(step.bytes)
        if not retained:
            forward.await_verdict(step.bytes)
    return outputs


def close_abandoned() -> None:
    """Close what a backward of this thread left open when it ended in an error."""
    for number, runs in list(unfinished.items()):
        if runs and runs[0].step.thread == threading.get_ident() and unfinished.pop(number, []):
            pending.submit(Batch(runs, backward=True))


def forget() -> None:
    unfinished.clear()


@frames.never_traced  # a compiled training step calls backward with Dynamo switched on
def _graph_is_done(number: int) -> None:
    runs = unfinished.get(number)
    if runs and pending.is_idle() and are_clean(runs) and engine.current_node() is None:
        del unfinished[number]
        fused_norms.remember(runs)
        for run in runs:
            run.program.overflows = (0, 0)
            if run.forward is not None and not run.forward.retained:
                run.forward.kept, run.forward.companions = None, ()
    else:
        # DDP and FSDP finish a backward in callbacks of their own, which an error would skip.
        engine.queue_callback(partial(_end, number))


@frames.never_traced
def _end(number: int) -> None:
    runs = unfinished.pop(number, [])
    nested = engine.current_node() is not None
    if nested and _thread.outer in unfinished:
        assert _thread.outer is not None
        unfinished[_thread.outer] += runs
        return
    if not runs:
        return
    _follow_escapes(runs)
    pending.submit(Batch(runs, backward=True, accumulates=fused_norms.remember(runs)))
    if not nested:
        try:
            pending.safe_point(runs[0].step.thread)
        finally:
            pending.age()


def _follow_escapes(runs: list[Run]) -> None:
    """Probe the leaves that a gradient reaches through eager code, as an embedding before
    compiled blocks. If the verdict is here already, only those behind a non-finite gradient."""
    waiting = []
    for run in runs:
        assert run.forward is not None
        for index, link in run.forward.links.items():
            if link.grad_fn is None or run_of(link.grad_fn) is not None:
                continue
            if not run.arrived():
                waiting.append((run, index, link.grad_fn))
            elif _gradient_fired(run, index) and (escape := _probe_leaves([link.grad_fn])):
                run.escapes[index] = escape
    # One verdict for all: an eager residual stream leads from every block to the same leaves.
    if waiting and (escape := _probe_leaves(node for _, _, node in waiting)):
        for run, index, _ in waiting:
            run.escapes[index] = escape


def _gradient_fired(run: Run, argument: int) -> bool:
    fired = (run.program.probes[index] for index in run.fired())
    return any(probe.role is Role.GRADIENT and probe.subject == argument for probe in fired)


def _probe_leaves(starts: Iterable[Any]) -> tuple[list[Tensor], Verdict] | None:
    nodes = engine.upstream(*starts, stop=lambda node: run_of(node) is not None)
    leaves: list[Tensor] = [node.variable for node in nodes if hasattr(node, "variable")]
    leaves = [leaf for leaf in leaves if leaf.grad is not None]
    if not leaves:
        return None
    return leaves, Verdict(readings.pack([readings.peak(leaf.grad) for leaf in leaves]))
