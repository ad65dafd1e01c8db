"""Probe values that no graph has probed, as runs of graphs that only return them."""

import functools
import weakref

from torch import Tensor

from guarded.compiler.signature import Argument, Signature
from guarded.options import Options
from guarded.passes import graphs, readings
from guarded.passes.plan import Probe, Role
from guarded.records.memory import keep
from guarded.records.program import Program
from guarded.records.record import Link, Run, Step
from guarded.records.verdict import Verdict

_gradient_programs: "weakref.WeakKeyDictionary[Program, dict[int, tuple[Program, Program]]]"
_gradient_programs = weakref.WeakKeyDictionary()


def probe_value(value: Tensor, step: Step, options: Options, name: str) -> Run:
    try:
        program = _identity(name, options)
    except TypeError:  # `on_fault` is a callable that cannot be hashed
        program = _identity.__wrapped__(name, options)
    run = Run(program, step, keep(program, [value], step.bytes), state=[None])
    run.links[0] = Link(weakref.ref(value), value.grad_fn, from_caller=False)
    run.verdict = Verdict(readings.pack([readings.peak(value)]))
    run.await_verdict(step.bytes)
    step.runs.append(weakref.ref(run))
    return run


def stand_in_for_backward(forward: Run, leaves: list[Tensor]) -> tuple[Program, Run]:
    """For a backward that no graph probes: a program with a probe for each leaf's gradient, and a
    forward run for it that holds the leaves."""
    holds_leaves, program = gradient_programs(forward.program, len(leaves))
    program.uses_float16 |= forward.program.uses_float16
    return program, Run(holds_leaves, forward.step, None, state=leaves, root=forward.root)


def gradient_programs(forward: Program, leaves: int) -> tuple[Program, Program]:
    """The two halves of a graph that computes nothing, with one probed input for each leaf."""
    known = _gradient_programs.setdefault(forward, {})
    if leaves not in known:
        gm, nodes = graphs.identity([f"gradient_{index}" for index in range(leaves)])
        arguments = [Argument(node.name) for node in nodes]
        probes = [Probe(node.name, Role.GRADIENT, index) for index, node in enumerate(nodes)]
        signature = Signature(gradients=list(enumerate(nodes)))
        known[leaves] = (
            Program(gm, Signature(), (), forward.options, trains=True, arguments=arguments),
            Program(gm, signature, probes, forward.options, backward=True),
        )
    return known[leaves]


@functools.lru_cache(maxsize=64)
def _identity(name: str, options: Options) -> Program:
    gm, [node] = graphs.identity([name])
    return Program(
        gm,
        Signature(arguments={node: 0}, results=[(0, node)]),
        [Probe(node.name, Role.RESULT, 0)],
        options,
        arguments=[Argument(f"L['{name}']")],
    )
