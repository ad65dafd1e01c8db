"""Probe the leaf gradients of a backward that passes through instrumented graphs."""

import functools
import threading
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Graph, GraphModule

from guarded.anomaly.leaves import LeafHooks
from guarded.compiler import dispatch, engine, frames
from guarded.compiler.signature import Signature
from guarded.passes import readings
from guarded.passes.plan import Probe, Role
from guarded.recording.memory import Kept, allowance
from guarded.recording.program import Program
from guarded.recording.runs import Run
from guarded.recording.verdict import Verdict
from guarded.runtime import backward
from guarded.traced.runs import GradientRun, TracedRun
from guarded.traced.source import Source


class _Backward:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.hooks = LeafHooks(self.read)
        self.passed: list[Run] = []  # one for each forward that it went through, in its order
        self.leaves: list[Tensor] = []
        self.readings: list[Tensor | None] = []
        self.accumulates = False

    def read(self, leaf: Tensor, gradient: Tensor) -> None:
        if _open.get(engine.backward_id()) is not self:
            # An error has ended the backward that this hook was for, or it is a nested one.
            if not any(other is self for other in _open.values()):
                self.hooks.remove()
            return
        self.accumulates |= leaf.grad is not None
        self.leaves.append(leaf)
        with dispatch.unobserved():
            parts = [readings.norm(part) for part in dispatch.dense_parts(gradient)]
            self.readings.append(readings.peak(parts))


_open: dict[int, _Backward] = {}  # by the engine's number for a backward


def enter(forward: TracedRun, tangents: Sequence[Tensor | None]) -> None:
    number = engine.backward_id()
    if number not in _open:
        nested = dispatch.is_nested_backward()
        for stale in [n for n, b in _open.items() if b.thread == threading.get_ident()]:
            if not nested:
                _open.pop(stale).hooks.remove()
        _open[number] = _Backward()
        engine.queue_callback(functools.partial(_end, number))
        backward.join()
    current = _open[number]
    current.hooks.follow(engine.current_node(), parameters_only=dispatch.is_nested_backward())
    forward.had_backward = forward.step.finished = True
    forward.retained = engine.retains_graph()
    run = Run(_program(forward.source, 0), forward.step, _kept(forward, tangents), forward)
    current.passed.append(run)


@frames.never_traced
def _end(number: int) -> None:
    current = _open.pop(number, None)
    if current is None:
        return
    current.hooks.remove()
    first = current.passed[0].forward
    assert isinstance(first, TracedRun)
    program = _program(first.source, len(current.leaves))
    program.uses_float16 |= first.program.uses_float16
    holder = Run(first.program, first.step, None, state=current.leaves, root=first.root)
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


def _kept(forward: TracedRun, tangents: Sequence[Tensor | None]) -> Kept | None:
    """Copies, since autograd and compilers use the memory of a gradient again."""
    size = sum(t.numel() * t.element_size() for t in tangents if t is not None)
    kept = Kept([], size, ())
    limited = forward.program.options.replay_bytes is not None
    if forward.kept is None or (limited and not kept.charge(allowance(forward.program, 0))):
        return None
    kept.inputs = [None if tangent is None else tangent.detach().clone() for tangent in tangents]
    return kept


def _program(source: Source, leaves: int) -> Program:
    """A graph that computes nothing, with one probed input for each leaf."""
    if leaves not in source.gradient_programs:
        graph = Graph()
        nodes = [graph.placeholder(f"gradient_{index}") for index in range(leaves)]
        graph.output(tuple(nodes))
        source.gradient_programs[leaves] = Program(
            GraphModule({}, graph),
            Signature(gradients=list(enumerate(nodes))),
            [Probe(node.name, Role.GRADIENT, index) for index, node in enumerate(nodes)],
            source.options,
            backward=True,
        )
    return source.gradient_programs[leaves]
