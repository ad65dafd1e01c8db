"""The record of one run of some probes, and the call and step that it is part of."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from guarded.compiler import engine
from guarded.passes.plan import Probe
from guarded.records import history
from guarded.records.memory import Kept, Memory
from guarded.records.program import Program
from guarded.records.verdict import Readings

RECORD = "guarded_record"  # the attribute of an autograd node that holds its forward's record

Sink = tuple["Record", Probe, float]  # a fired probe that makes a fault, and its reading

MOST_LINKED = 4096
NOTHING_KEPT: Memory = []  # stays empty


@dataclasses.dataclass(eq=False)
class Step:
    """An outermost forward and its backward. With a protected optimizer, a micro-batch."""

    number: int
    thread: int
    records: list["weakref.ref[Record]"]  # of its forwards

    # Here and in `Call`, defaults stand in the class, so that making one costs little.
    bytes = 0
    finished = False  # the next outermost forward starts another step
    suspicious = False  # a probe has fired that is not known as harmless, so keep all inputs
    reported = False
    first_node = cast("weakref.ref[Any] | None", None)  # of autograd
    held_weakly = cast(Sequence[Memory], ())
    # Of its latest outermost call, for the graphs that a checkpoint runs again in the backward.
    root = cast("weakref.ref[nn.Module] | None", None)
    invocation = NOTHING_KEPT
    loss_call = NOTHING_KEPT  # of a trainer's function that calls the model and computes the loss
    stretch = cast(Any, None)  # the eager code before the loss that was probed last
    witnesses = cast(Sequence[Callable[[Any], Any]], ())  # each adds what a watched module saw

    def add(self, record: "Record") -> None:
        self.records.append(weakref.ref(record))
        del self.records[:-MOST_LINKED]

    def take_hold(self) -> None:
        """The backward has begun: keep the inputs that were held weakly and are still there."""
        cells, self.held_weakly = self.held_weakly, ()
        for memory in cells:
            memory[:] = [kept for kept in memory if kept.hold_strongly()]


@dataclasses.dataclass(eq=False)
class Call:
    """An outermost compiled call, with all the graphs between its breaks.

    It holds what is known only after a graph has run, by the `number` of that graph's record.
    """

    step: Step
    root: "weakref.ref[nn.Module] | None" = None  # the outermost module
    captured: bool = False  # into a CUDA graph of the user's
    records: list["Record"] = dataclasses.field(default_factory=list)  # while it runs
    outputs: dict[int, Sequence[Any]] = dataclasses.field(default_factory=dict)  # weak references

    frame = cast(FrameType | None, None)  # while it runs; None if it ends with its graph
    handling = cast(BaseException | None, None)  # the error being handled when it began
    # The shapes of the tensors that the outermost forward was given, by their ids.
    given = cast(dict[int, Sequence[int]] | None, None)
    invocation = NOTHING_KEPT  # the outermost call, if it has eager code
    recomputes = False  # a checkpoint runs it inside a backward
    went_back = cast(tuple[int, ...], ())  # those whose backward has run
    stepped = 0  # so many of its graphs had run when a protected optimizer last stepped in it
    stepper = cast("weakref.ref[Any] | None", None)  # and that one
    losses = cast(Mapping[int, Sequence[int]], {})
    finals = cast(Mapping[int, Sequence[int]], {})


class Link(NamedTuple):
    """Where an argument came from."""

    tensor: "weakref.ref[Tensor]"  # references to one object are one object, alive or not
    grad_fn: Any
    from_caller: bool  # it was an argument of the outermost forward


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Record:
    """What every front end leaves of a run. Blame works out all else from it, after a fault."""

    program: Program
    call: Call
    readings: Readings | None  # a graph with nothing to probe has none
    memory: Memory
    forward: "Record | None" = None  # of a backward
    number: int = 0
    state: Sequence[Any] = ()  # by argument: parameters, buffers and other leaves, else None
    links: Mapping[int, Link] = dataclasses.field(default_factory=dict)
    module: "weakref.ref[nn.Module] | None" = None  # whose forward it ran in
    context: "weakref.ref[Any] | None" = None  # alive for as long as its backward can run
    companions: Sequence["Record"] = ()  # of its call, which nothing else keeps alive
    compiled: Callable[[list[Any]], Any] | None = None  # of a forward graph
    # For probes with no graph to search. Both take the entry and a sink. `cause` may hand the
    # blame to a graph's sink; `explain` returns a `Finding`.
    cause: Callable[[Any, Sink], Sink] | None = None
    explain: Callable[[Any, Sink], Any] | None = None

    @property
    def step(self) -> Step:
        return self.call.step

    @property
    def kept(self) -> Kept | None:
        return self.memory[0] if self.memory and not self.memory[0].is_weak else None

    @property
    def outputs(self) -> Sequence["weakref.ref[Tensor] | None"]:
        return () if self.forward else self.call.outputs.get(self.number, ())

    @property
    def losses(self) -> Sequence[int]:
        """The results for which NaN and Inf are faults."""
        return self.call.losses.get(self.number, ())

    @property
    def finals(self) -> Sequence[int]:
        """The results for which NaN is a fault."""
        return self.call.finals.get(self.number, ())

    @property
    def model(self) -> Any:
        """What tells this run's model from another that shares the graph: its first weight."""
        weights = (v for v in (self.forward or self).state if isinstance(v, nn.Parameter))
        return next(weights, self.program)

    @property
    def harmless(self) -> frozenset[int]:
        return self.program.harmless | history.harmless(self.model, self.program)

    def fired(self) -> list[int]:
        return self.readings.fired() if self.readings else []

    def probed(self) -> Iterator[tuple[Probe, float]]:
        return zip(self.program.probes, self.readings.read() if self.readings else (), strict=True)

    def is_unusual(self) -> bool:
        fired = self.fired()
        return bool(fired) and not self.harmless.issuperset(fired)


class EagerNode:
    """Stands for autograd nodes, without the tensors that they have saved."""

    def __init__(self, name: str, behind: Sequence[Any] = (), record: Record | None = None) -> None:
        self._name, self.next_functions = name, [(node, 0) for node in behind]
        setattr(self, RECORD, record)

    def name(self) -> str:
        return self._name


def record_of(node: Any) -> Record | None:
    """The forward's record behind an autograd node, if it is that of a guarded graph."""
    return getattr(node, RECORD, None)


def eager_nodes(*starts: Any) -> list[Any]:
    """The autograd nodes from `starts` up to the nearest guarded graphs, those included."""
    return engine.upstream(starts, RECORD)


def records_behind(*starts: Any) -> list[Record]:
    return [record for node in eager_nodes(*starts) if (record := getattr(node, RECORD, None))]
