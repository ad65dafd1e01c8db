"""Record backward runs, and gather those of one whole backward into a batch."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from guarded.compiler import engine
from guarded.passes import readings
from guarded.passes.plan import Role
from guarded.recording.memory import keep
from guarded.recording.program import Program
from guarded.recording.runs import Batch, Run, run_of
from guarded.recording.verdict import Verdict
from guarded.runtime import fused_norms, pending
from guarded.runtime.outputs import take_verdict


class _Thread(threading.local):
    outer: int | None = None  # the backward that a reentrant checkpoint will nest another in


_thread = _Thread()
_open: dict[int, list[Run]] = {}  # by the engine's number for a backward


def join() -> list[Run]:
    """The runs of the backward that is under way. It is closed when the engine finishes it."""
    number = engine.backward_id()
    if number not in _open:
        _open[number] = []
        engine.after_backward(functools.partial(_end, number))
    if _thread.outer not in _open:
        _thread.outer = number
    return _open[number]


def run_backward(program: Program, compiled: Callable[..., Any], inputs: list[Any]) -> Any:
    forward = run_of(engine.current_node())
    if forward is None:
        raise RuntimeError(
            "this backward graph is guarded but its forward is not; use guarded for both"
        )
    step = forward.step
    kept = keep(program, inputs, step.bytes) if forward.kept is not None else None
    run = Run(program, step, kept, forward)
    outputs = take_verdict(run, compiled(inputs))
    run.gradients = fused_norms.fingerprints(run, outputs)
    join().append(run)
    forward.had_backward = step.finished = True
    forward.retained = engine.retains_graph()
    if run.arrived() and run.is_unusual():
        step.suspicious = True
    if not step.suspicious:
        for half in (run, forward):
            if run.arrived() and not half.retained:
                half.kept = None
            elif not half.retained:
                half.await_verdict(step.bytes)
    return outputs


def close_abandoned() -> None:
    """Close what a backward of this thread left open when it ended in an error."""
    thread = threading.get_ident()
    for number, runs in list(_open.items()):
        if runs and runs[0].step.thread == thread and _open.pop(number, None):
            pending.submit(Batch(runs, backward=True))


def forget() -> None:
    _open.clear()


def _end(number: int) -> None:
    runs = _open.pop(number, [])
    nested = engine.current_node() is not None
    if nested and _thread.outer in _open:
        assert _thread.outer is not None
        _open[_thread.outer] += runs
        return
    if not runs:
        return
    for run in runs:
        _follow_escapes(run)
    batch = Batch(runs, backward=True)
    batch.accumulates = fused_norms.remember(batch)
    pending.submit(batch)
    if not nested:
        try:
            pending.safe_point(runs[0].step.thread)
        finally:
            pending.age()


def _follow_escapes(run: Run) -> None:
    """Probe the leaves that a gradient reaches through eager code, as an embedding before
    compiled blocks. If the verdict is here already, only those behind a non-finite gradient."""
    assert run.forward is not None
    links = run.forward.links
    eager = [i for i, link in links.items() if link.grad_fn and run_of(link.grad_fn) is None]
    if eager and run.arrived():
        fired = [run.program.probes[index] for index in run.fired()]
        eager = [i for i in eager if any(p.role is Role.GRADIENT and p.subject == i for p in fired)]
    for index in eager:
        nodes = engine.upstream(links[index].grad_fn, stop=lambda node: run_of(node) is not None)
        leaves: list[Tensor] = [node.variable for node in nodes if hasattr(node, "variable")]
        leaves = [leaf for leaf in leaves if leaf.grad is not None]
        if leaves:
            run.escapes[index] = (
                leaves,
                Verdict(readings.pack([readings.peak(leaf.grad) for leaf in leaves])),
            )
