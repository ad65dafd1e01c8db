"""The records of instrumented graphs, and how each finds the blame for its own fault."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from guarded.blame import advice, faults, marks, names
from guarded.blame.links import Site
from guarded.blame.replay import why_not
from guarded.blame.suspects import likely_origin
from guarded.fault import Fault, kind_of
from guarded.passes.plan import Probe, Role
from guarded.records.record import Batch, Run
from guarded.traced import replay
from guarded.traced.source import Source


@dataclasses.dataclass(eq=False, kw_only=True)
class _Blamed(Run):
    late: bool = False  # other work may have run since

    def cause(self, batch: Batch, probe: Probe, value: float) -> tuple[Run, Probe, float]:
        self.late = batch.late
        return self, probe, value

    def exactly(self, find: Callable[[], Fault], state: Sequence[object]) -> Fault | str:
        """The fault that a replay finds, or the reason why there is none."""
        weights = [value for value in state if type(value) is torch.nn.Parameter]
        if self.late and sum(marks.codes_of(value) is not None for value in weights) > 1:
            return "the weights are non-finite now; guarded.protect(optimizer) keeps them clean"
        try:
            return replay.apart(find)
        except Exception as error:
            return why_not(error)


@dataclasses.dataclass(eq=False, kw_only=True)
class TracedRun(_Blamed):
    source: Source
    autocast: torch.dtype | None = None
    uses_float16: bool = False
    trained: Sequence[int] = ()  # the inputs that require grad
    computed: Sequence[int] = ()  # those with an autograd history
    caveat: str | None = None  # why nothing was kept

    def own_fault(self) -> Fault:
        order = list(self.program.nodes)
        probe = min((probe for probe, _ in self.sinks()), key=lambda p: order.index(p.node))
        reached = self._reached(probe)
        found = self.exactly(lambda: replay.of(self).fault_at(probe, reached), self.state)
        return found if isinstance(found, Fault) else self.likely_fault(probe, reached, found)

    def likely_fault(self, probe: Probe, reached: str, caveat: str) -> Fault:
        batch, site = Batch([self]), Site(self, self.program.nodes[probe.node])
        origin = likely_origin(batch, site, caveat, trust_weights=not self.late)
        evidence = dataclasses.replace(probe, role=Role.RESULT)
        fault = faults.describe(origin, batch, self, evidence)
        rows = [(label, reached if label == "reached" else text) for label, text in fault.details]
        fault = dataclasses.replace(fault, details=tuple(rows))
        if origin.sites[0].node in self.source.derivatives and fault.phase == "forward":
            return dataclasses.replace(fault, phase="backward")
        return fault

    def _reached(self, probe: Probe) -> str:
        if probe.role is Role.UPDATE:
            return f"the buffer {self.source.name(probe.subject)}"
        if probe.role is Role.GRADIENT:
            return f"the gradient in output {probe.subject}"
        return "the loss" if probe.subject in self.losses else "the result"


@dataclasses.dataclass(eq=False, kw_only=True)
class GradientRun(_Blamed):
    """The leaf gradients of one backward."""

    passed: Sequence[Run]  # for each graph on its way: the forward, and the tangents in `kept`

    def own_fault(self) -> Fault:
        assert self.forward is not None
        sinks = list(self.sinks())
        first = self._name(self.forward.state[sinks[0][0].subject])
        reached = advice.gradients_reached(first, len(sinks))
        kind = kind_of(sum(value for _, value in sinks))
        found = self.exactly(
            lambda: replay.backward_fault(self.passed, reached, kind), self.forward.state
        )
        if isinstance(found, Fault):
            return found
        for forward in (run.forward for run in reversed(self.passed)):
            assert isinstance(forward, TracedRun)
            if unusual := [i for i in forward.fired() if i not in forward.program.usual]:
                return forward.likely_fault(forward.program.probes[unusual[0]], reached, found)
        rows = (("reached", reached), ("note", f"not exact: {found}"))
        return Fault(phase="backward", kind=kind, details=rows)

    def _name(self, leaf: torch.Tensor) -> str:
        if (name := names.parameter_name(self, leaf)) is not None:
            return name
        for forward in (run.forward for run in self.passed):
            assert isinstance(forward, TracedRun)
            for index, value in enumerate(forward.state):
                if value is leaf:
                    return forward.source.name(index)
        return names.unnamed(leaf)
