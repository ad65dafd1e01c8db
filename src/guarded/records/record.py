"""The record of one run of some probes, and the call and step that it is part of."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from guarded.compiler import engine
from guarded.passes.plan import Probe, Role
from guarded.records import streams
from guarded.records.ends import End
from guarded.records.history import History
from guarded.records.memory import Kept, Memory
from guarded.records.program import Program
from guarded.records.verdict import Readings

RECORD = "guarded_record"  # the attribute of an autograd node that holds its forward's record

Sink = tuple["Record", Probe, float]  # a fired probe that makes a fault, and its reading

MOST_LINKED = 4096
NOTHING_KEPT: Memory = []  # stays empty


class Step:
    """An outermost forward and its backward. To an optimizer, a micro-batch."""

    bytes = 0  # an estimate of the memory that its graphs use
    finished = False  # the next outermost forward starts another step
    suspicious = False  # a probe is known to have fired, so all inputs are kept
    reported = False
    first_node: "weakref.ref[Any] | None" = None  # of autograd
    held_weakly: tuple[Memory, ...] = ()
    # Of its latest outermost call, for the graphs that a checkpoint runs again in the backward.
    root: "weakref.ref[nn.Module] | None" = None
    invocation = NOTHING_KEPT
    loss_call = NOTHING_KEPT  # of a trainer's function that calls the model and computes the loss
    stretch: Any = None  # the eager code before the loss that was probed last
    witnesses: Sequence[Callable[[Any], Any]] = ()  # each adds what it saw to a `Finding`

    def __init__(
        self,
        number: int,
        thread: int,
        records: list["weakref.ref[Record]"],  # of its forwards
        history: History | None = None,
    ) -> None:
        self.number, self.thread, self.records = number, thread, records
        self.history = history or History()

    def add(self, record: "Record") -> None:
        self.records.append(weakref.ref(record))
        if len(self.records) > MOST_LINKED:
            del self.records[0]

    def runs(self) -> list["Record"]:
        """The records of its forwards that are still alive, in the order in which they ran."""
        return [run for reference in self.records if (run := reference()) is not None]

    def take_hold(self) -> None:
        """The backward has begun: keep the inputs that were held weakly and are still there."""
        cells, self.held_weakly = self.held_weakly, ()
        for memory in cells:
            memory[:] = [kept for kept in memory if kept.hold_strongly()]


class Call:
    """An outermost call of a module or of a compiled function, with all the graphs in it."""

    recomputes = False  # a checkpoint runs it inside a backward
    given: dict[int, Sequence[int]] | None = None  # the shapes of its tensors, by their ids
    invocation = NOTHING_KEPT  # its arguments, if it has eager code
    has_gone_back = False  # a backward has run inside it, so what it returns is not judged
    # While a compiled call gathers `records`: its frame, and the error that was being handled.
    frame: FrameType | None = None
    handling: BaseException | None = None

    def __init__(
        self, step: Step, root: "weakref.ref[nn.Module] | None" = None, captured: bool = False
    ) -> None:
        self.step, self.root = step, root  # the outermost module
        self.captured = captured  # into a CUDA graph of the user's
        self.records: list[Record] = []


class Link(NamedTuple):
    """Where an argument came from."""

    tensor: "weakref.ref[Tensor]"  # references to one object are one object, alive or not
    grad_fn: Any
    from_caller: bool  # it was an argument of the outermost forward


@dataclasses.dataclass(eq=False, repr=False)
class Record(Readings):
    """What every front end leaves of a run. Blame works out all else from it, after a fault."""

    program: Program
    call: Call
    vector: Any
    memory: Memory
    forward: "Record | None" = None  # of a backward
    state: Sequence[Any] = ()  # by argument: parameters, buffers and other leaves, else None
    module: "weakref.ref[nn.Module] | None" = None  # whose forward it ran in
    binding: Any = None  # see `runtime/bindings.py`
    sources: Sequence[tuple[Any, ...]] = ()  # of activations: an index, then the fields of a `Link`
    context: "weakref.ref[Any] | None" = None  # alive for as long as its backward can run
    companions: Sequence["Record"] = ()  # of a backward that is no graph's: its forwards
    compiled: Callable[[list[Any]], Any] | None = None  # of a forward graph
    # For probes with no graph to search. Both take the entry and a sink. `cause` may hand the
    # blame to a graph's sink; `explain` returns a `Finding`.
    cause: Callable[[Any, Sink], Sink] | None = None
    explain: Callable[[Any, Sink], Any] | None = None

    # What is learnt after the run. Results are numbered as in the program's signature.
    outputs = cast(Sequence["weakref.ref[Tensor] | None"], ())
    losses = cast(tuple[int, ...], ())
    finals = cast(Sequence[int], ())  # the results that count if no backward follows
    numbers = cast(Mapping[Any, int], {})  # those with one element, by their autograd edges
    trained_on = cast(int | None, None)  # the loss that a backward has started from
    is_a_term = False  # that loss is only a part of one that was probed later
    went_back = False  # its backward has run

    def __post_init__(self) -> None:
        if self.vector is not None:
            self.stream = streams.of(self.vector)

    @property
    def step(self) -> Step:
        return self.call.step

    @functools.cached_property
    def links(self) -> Mapping[int, Link]:
        return {index: Link(*fields) for index, *fields in self.sources}

    @property
    def kept(self) -> Kept | None:
        return self.memory[0] if self.memory and not self.memory[0].is_weak else None

    def end_of(self, probe: Probe) -> End | None:
        """Where the value that a probe reads has arrived, if that is anywhere that matters."""
        if probe.role is not Role.RESULT:
            return {Role.GRADIENT: End.GRADIENT, Role.UPDATE: End.BUFFER}.get(probe.role)
        if probe.subject in self.losses:
            return End.LOSS
        return End.RESULT if probe.subject in self.finals else None

    @property
    def model(self) -> Any:
        """What tells this run's model from another that shares the graph: its first weight."""
        weights = (v for v in (self.forward or self).state if isinstance(v, nn.Parameter))
        return next(weights, self.program)

    @property
    def harmless(self) -> frozenset[int]:
        return self.program.harmless | self.step.history.harmless(self.model, self.program)

    def probed(self) -> Iterator[tuple[Probe, float]]:
        return zip(self.program.probes, self.read(), strict=True)

    def let_go_of_nodes(self) -> None:
        """For a forward whose backward cannot run. Blame still finds the records before it."""
        sources = self.sources = list(self.sources)
        for at, (index, tensor, node, from_caller) in enumerate(sources):
            if node is not None and not isinstance(node, EagerNode):
                sources[at] = index, tensor, stand_in(eager_nodes(node)), from_caller
        vars(self).pop("links", None)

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


def stand_in(nodes: Sequence[Any]) -> EagerNode:
    """For the first of these, which `eager_nodes` has found from it."""
    behind = [EagerNode("", (), record) for record in map(record_of, nodes) if record is not None]
    return EagerNode(engine.name_of(nodes[0]), behind, record_of(nodes[0]))


def record_of(node: Any) -> Record | None:
    """The forward's record behind an autograd node, if it is that of a guarded graph."""
    return getattr(node, RECORD, None)


def eager_nodes(*starts: Any) -> list[Any]:
    """The autograd nodes from `starts` up to the nearest guarded graphs, those included."""
    return engine.upstream(starts, RECORD)


def records_behind(*starts: Any) -> list[Record]:
    return [record for node in eager_nodes(*starts) if (record := getattr(node, RECORD, None))]
