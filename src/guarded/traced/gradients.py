"""Probe the leaf gradients of a backward that passes through instrumented graphs."""

import functools
from collections.abc import Sequence

from torch import Tensor

from guarded.anomaly.leaves import LeafHooks
from guarded.compiler import dispatch, engine, frames
from guarded.passes import readings
from guarded.records.memory import Kept
from guarded.records.record import Run
from guarded.records.verdict import Verdict
from guarded.runtime import backward, eager
from guarded.traced.runs import GradientRun, TracedRun


class _Backward:
    """A whole backward, with those that reentrant checkpoints nest in it."""

    def __init__(self) -> None:
        self.number = engine.backward_id()
        self.hooks = LeafHooks(self.read)
        self.passed: list[Run] = []  # one for each forward that it went through, in its order
        self.leaves: list[Tensor] = []
        self.readings: list[Tensor | None] = []
        self.accumulates = False

    def is_running(self) -> bool:
        """False once an error has ended it."""
        return engine.backward_id() == self.number or dispatch.is_nested_backward()

    def read(self, leaf: Tensor, gradient: Tensor) -> None:
        if not self.is_running():
            self.hooks.remove()
            return
        self.accumulates |= leaf.grad is not None
        self.leaves.append(leaf)
        with dispatch.unobserved():
            parts = [readings.norm(part) for part in dispatch.dense_parts(gradient)]
            self.readings.append(readings.peak(parts))


_open: dict[int, _Backward] = {}  # by the thread of the forward


def join(thread: int) -> _Backward:
    """Probe the leaves that lie upstream of the autograd node that is running."""
    current = _open.get(thread)
    if current is None or not current.is_running():
        close_abandoned(thread)
        current = _open[thread] = _Backward()
        engine.queue_callback(functools.partial(_end, thread, current))
        backward.join()
    current.hooks.follow(engine.current_node(), parameters_only=dispatch.is_nested_backward())
    return current


def close_abandoned(thread: int) -> None:
    if (abandoned := _open.pop(thread, None)) is not None:
        abandoned.hooks.remove()


def enter(forward: TracedRun, tangents: Sequence[Tensor | None]) -> None:
    forward.had_backward = forward.step.finished = True
    forward.retained = engine.retains_graph()
    run = Run(eager.gradient_programs(forward.program, 0)[1], forward.step, None, forward)
    if forward.kept is not None:
        run.kept = Kept(list(tangents), range(len(tangents)))
        if forward.program.options.replay_bytes is not None:
            run.await_verdict(forward.step.bytes)
    if run.kept is not None:  # copies, since autograd and compilers use this memory again
        run.kept.copy(range(len(tangents)))
    join(forward.step.thread).passed.append(run)


@frames.never_traced
def _end(thread: int, current: _Backward) -> None:
    _open.pop(thread, None)
    current.hooks.remove()
    if not current.passed:
        return
    first = current.passed[0].forward
    assert isinstance(first, TracedRun)
    program, holder = eager.stand_in_for_backward(first, current.leaves)
    run = GradientRun(program, first.step, None, holder, passed=current.passed)
    run.accumulates = current.accumulates
    if current.leaves:
        with dispatch.unobserved():
            run.verdict = Verdict(readings.pack(current.readings))
    for half in current.passed if not run.arrived() else ():
        assert half.forward is not None
        half.await_verdict(first.step.bytes)
        half.forward.await_verdict(first.step.bytes)
    backward.join().extend([*current.passed, run])
