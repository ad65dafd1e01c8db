"""The record of one run of a graph, and the groups in which runs are judged."""

import dataclasses
import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.fault import Fault
from guarded.passes.plan import Probe, Role
from guarded.records.memory import Kept, Loose, allowance
from guarded.records.program import Program
from guarded.records.verdict import Verdict

RECORD = "guarded_run"  # the attribute of an autograd node that holds its forward run

Sink = tuple["Run", Probe, float]  # a fired probe that makes a fault, with its run and reading

_MOST_RUNS_LINKED = 4096


class Step:
    """An outermost forward and its backward. With a protected optimizer, a micro-batch."""

    # Defaults stand here, so that making a step costs little.
    bytes = 0
    finished = False  # the next outermost forward starts another step
    suspicious = False  # an unusual probe has fired, so keep all that replay needs
    reported = False
    has_loose = False
    anchor: "weakref.ref[Any] | None" = None  # its first autograd node

    def __init__(self, number: int, thread: int) -> None:
        self.number, self.thread = number, thread
        self.runs: deque[weakref.ref[Run]] = deque(maxlen=_MOST_RUNS_LINKED)

    @functools.cached_property
    def witnesses(self) -> deque[Callable[[Fault], Fault]]:
        """Each adds what a watched module saw to a fault of this step."""
        return deque(maxlen=_MOST_RUNS_LINKED)

    def take_hold(self) -> None:
        """The backward has begun: keep the inputs that were held weakly and are still there."""
        if self.has_loose:
            self.has_loose = False
            for run in (reference() for reference in self.runs):
                if run is not None and run.loose is not None:
                    run.kept, run.loose = run.loose.firm(), None


class Link(NamedTuple):
    """Where an argument came from."""

    tensor: "weakref.ref[Tensor]"  # references to one object are one object, alive or not
    grad_fn: Any
    from_caller: bool  # it was an argument of the outermost forward
    anchor: Any = None  # keeps `grad_fn` usable


@dataclasses.dataclass(eq=False)
class Run:
    program: Program
    step: Step
    kept: Kept | None
    forward: "Run | None" = None  # of a backward run
    verdict: Verdict | None = None  # a graph with nothing to probe has none

    # Of a forward run.
    state: Sequence[Any] = ()  # by argument: parameters, buffers and other leaves, else None
    links: dict[int, Link] = dataclasses.field(default_factory=dict)
    outputs: Sequence["weakref.ref[Tensor] | None"] = ()
    losses: Sequence[int] = ()  # results for which NaN and Inf are faults
    finals: Sequence[int] = ()  # results for which NaN is a fault
    module: "weakref.ref[torch.nn.Module] | None" = None  # whose forward it ran in
    root: "weakref.ref[torch.nn.Module] | None" = None
    context: "weakref.ref[Any] | None" = None  # its autograd node
    companions: Sequence["Run"] = ()  # runs of its call that no autograd node keeps alive
    loose: Loose | None = None  # in place of `kept`, until the backward
    had_backward: bool = False
    retained: bool = False  # its last backward kept the graph for another

    # Of a backward run: by argument, the leaves behind eager code and their gradients' verdict.
    escapes: dict[int, tuple[list[Tensor], Verdict]] = dataclasses.field(default_factory=dict)
    gradients: Sequence[Any] = ()  # what tells whether `.grad` is still this run's output
    accumulates: bool = False  # `.grad` was there before it ran
    excused: frozenset[int] = frozenset()  # ids of leaves that an optimizer has judged itself
    alarm: Tensor | None = None  # 0-dim, on the device: non-finite for a fault no `.grad` shows

    def cause(self, batch: "Batch", probe: Probe, value: float) -> tuple["Run", Probe, float]:
        """Where blame starts for one of this run's sinks."""
        return self, probe, value

    def own_fault(self) -> Fault | None:
        """The fault of a run that has no graph to search, as that of a watched module."""
        return None

    def arrived(self) -> bool:
        return (self.verdict is None or self.verdict.arrived()) and all(
            verdict.arrived() for _, verdict in self.escapes.values()
        )

    def fired(self) -> list[int]:
        return self.verdict.fired() if self.verdict else []

    def readings(self) -> Iterator[tuple[Probe, float]]:
        return zip(self.program.probes, self.verdict.values() if self.verdict else (), strict=True)

    def is_unusual(self) -> bool:
        return not self.program.usual.issuperset(self.fired())

    def sinks(self) -> Iterator[tuple[Probe, float]]:
        """The fired probes that make a fault."""
        for index in self.fired():
            assert self.verdict is not None
            probe, value = self.program.probes[index], self.verdict.values()[index]
            if self._matters(probe, value):
                yield probe, value

    def leaves_behind(self, argument: int) -> list[Tensor]:
        """Of a backward run: the leaves that took a non-finite gradient through an argument."""
        if argument in self.escapes:
            leaves, verdict = self.escapes[argument]
            return [leaves[index] for index in verdict.fired()]
        leaf = self.forward.state[argument] if self.forward else None
        return [] if leaf is None else [leaf]

    def await_verdict(self, step_bytes: int) -> None:
        """Autograd is done with this run: from now on its inputs live for replay alone."""
        if self.kept is not None and not self.kept.charge(allowance(self.program, step_bytes)):
            self.kept = None

    def hold_loosely(self, step_bytes: int) -> None:
        """Checkpointing and offloading exist to free activations: hold large ones weakly."""
        if self.kept is not None and not self.kept.charge(allowance(self.program, step_bytes)):
            self.loose, self.kept = Loose(self.kept), None
            self.step.has_loose = True

    def _matters(self, probe: Probe, value: float) -> bool:
        if probe.role is Role.RESULT:
            return probe.subject in self.losses or (
                probe.subject in self.finals and math.isnan(value)
            )
        if probe.role is Role.GRADIENT and self.forward is not None:
            return any(id(leaf) not in self.excused for leaf in self.leaves_behind(probe.subject))
        return probe.role in (Role.GRADIENT, Role.UPDATE)


@dataclasses.dataclass(eq=False)
class Batch:
    """Runs that ended together: those of one compiled call, or of one whole backward."""

    runs: list[Run]
    backward: bool = False
    trains: bool = True  # False for a gradient-free call
    accumulates: bool = False  # it added to gradients that were there
    late: bool = False  # other work may have run between its end and its verdict
    owners: list["weakref.ref[Any]"] = dataclasses.field(default_factory=list)

    def arrived(self) -> bool:
        return all(run.arrived() for run in self.with_forwards())

    def release(self) -> None:
        """A loss or an error that the user keeps holds these records, but not their tensors."""
        for run in self.with_forwards():
            if run.step.reported or (self.backward and not run.retained):
                run.kept, run.companions = None, ()

    def with_forwards(self) -> list[Run]:
        return [*(run.forward for run in self.runs if run.forward), *self.runs]

    def steps(self) -> list[Step]:
        return list({id(run.step): run.step for run in self.runs}.values())

    def first_sink(self) -> Sink | None:
        for run in self.runs:
            if sinks := list(run.sinks()):
                order = {name: position for position, name in enumerate(run.program.nodes)}
                probe, value = min(sinks, key=lambda sink: order[sink[0].node])
                return run.cause(self, probe, value)
        return None


def are_clean(runs: list[Run]) -> bool:
    """Whether the verdicts of these runs and of their forwards have been read, and are clean."""
    for run in runs:
        if run.verdict is not None and not run.verdict.clean:
            return False
        forward = run.forward
        if forward is not None and forward.verdict is not None and not forward.verdict.clean:
            return False
    return True


def run_of(node: Any) -> Run | None:
    """The forward run behind an autograd node, if it is that of a guarded graph."""
    return getattr(node, RECORD, None)
