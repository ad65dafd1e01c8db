"""The calls of a watched module, as runs that the runtime judges like those of a graph."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from guarded.compiler import engine
from guarded.compiler.signature import Signature
from guarded.fault import Fault
from guarded.options import Options
from guarded.passes import graphs
from guarded.passes.plan import Probe, Role
from guarded.records.program import Program
from guarded.records.record import Batch, Run, run_of
from guarded.watching.witness import Witness


def readings_program(count: int, role: Role, options: Options, float16: bool) -> Program:
    """A graph that computes nothing, with one probed input for each reading."""
    gm, nodes = graphs.identity([f"reading_{index}" for index in range(count)])
    probes = [Probe(node.name, role, index) for index, node in enumerate(nodes)]
    backward = role is Role.GRADIENT
    program = Program(gm, Signature(), probes, options, backward=backward)
    program.uses_float16 = float16
    return program


@dataclasses.dataclass(eq=False, kw_only=True)
class ForwardRun(Run):
    witness: Witness

    def own_fault(self) -> Fault:
        return self.witness.fault()


@dataclasses.dataclass(eq=False, kw_only=True)
class EnteringRun(Run):
    """The gradients that came back to the outputs of one call."""

    witness: Witness
    speaks_for_others: bool  # no protected optimizer will pass on another rank's fault

    def sinks(self) -> Iterator[tuple[Probe, float]]:
        assert self.verdict is not None
        for index in self.fired():
            if index != self.witness.elsewhere or self.speaks_for_others:
                yield self.program.probes[index], self.verdict.values()[index]

    def leaves_behind(self, argument: int) -> list[Tensor]:
        return []

    def cause(self, batch: Batch, probe: Probe, value: float) -> tuple[Run, Probe, float]:
        """If a guarded graph sent the gradient, blame can go on inside that graph."""
        if probe.subject < self.witness.used:
            for run in batch.runs[: batch.runs.index(self)]:
                for other, reading in run.readings() if run.fired() else ():
                    if self._came_through(run, other):
                        return run, other, reading
        return self, probe, value

    def own_fault(self) -> Fault:
        return self.witness.fault()

    def _came_through(self, run: Run, probe: Probe) -> bool:
        link = run.forward.links.get(probe.subject) if run.forward else None
        if probe.role is not Role.GRADIENT or link is None or link.grad_fn is None:
            return False
        if run.program.probes.index(probe) not in run.fired():
            return False
        nodes = engine.upstream(link.grad_fn, stop=lambda node: run_of(node) is not None)
        return any(getattr(node, "watched_run", None) is self.forward for node in nodes)


@dataclasses.dataclass(eq=False, kw_only=True)
class ParameterRun(Run):
    """The gradient that the module's own backward made for one parameter."""

    witness: Witness
    parameter: Tensor

    def leaves_behind(self, argument: int) -> list[Tensor]:
        return [self.parameter]

    def own_fault(self) -> Fault:
        assert self.verdict is not None
        return self.witness.fault_in_parameter(self.parameter, self.verdict.values()[0])
