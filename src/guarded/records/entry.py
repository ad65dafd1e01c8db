"""Records that ended together and are judged together, and which of their readings are faults."""

import dataclasses
import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, cast

from torch import Tensor

from guarded.passes.plan import Probe, Role
from guarded.records.record import Record, Sink, Step, record_of
from guarded.records.verdict import Readings, Verdict

READINGS, STATE = operator.attrgetter("readings"), operator.attrgetter("state")


@dataclasses.dataclass(eq=False)
class Entry:
    """The records of one compiled call, or of one whole backward."""

    records: list[Record]
    backward: bool = False
    trains: bool = True  # False for a gradient-free call
    accumulates: bool = False  # it added to gradients that were there
    retained: bool = False  # autograd kept its graph for another backward
    verdict: Verdict | None = None
    replay: int | None = None  # the step's number, for one replay of a captured entry

    # The leaves that its gradients reach through eager code, as an embedding before compiled
    # blocks, and the norms of those that no optimizer will read.
    upstream = cast(Sequence[Tensor], ())
    upstream_norms = cast(Record | None, None)
    opaque = False  # a reentrant checkpoint may hide more leaves

    stretch = cast(Any, None)  # the eager code between its graphs and the loss, if it was seen
    has_lost_eager_code = False  # its fault was born in some, which could not be run again
    feeds_back = False  # that code makes the model's next argument from its result
    culprit = cast(Any, None)  # left by blame for a fault file, if no graph holds the fault

    in_gradients = False  # it has had its say in them, so it is no evaluation
    stepped_on = False  # by one of its owners
    abandoned = False  # which was then dropped, before it could say that it had skipped the step
    raises = False  # its fault is about to be raised, so the user's code does not go on
    late = False  # an optimizer may have stepped between its end and its verdict
    spoilt = frozenset[int]()  # ids of leaves whose gradients an optimizer found bad
    judged = frozenset[int]()  # ids of leaves whose gradients it found good
    protected = frozenset[int]()  # ids of the weights that no bad step has touched

    def __post_init__(self) -> None:
        first = self.records[0]
        self.owners: list[weakref.ref[Any]] = []  # the optimizers whose next step it is part of
        self.thread, self.captured, float16 = first.call.step.thread, first.call.captured, False
        self.steps: dict[Step, None] = {}
        around: dict[Record, None] = {}
        companions: list[Record] = []
        for record in reversed(self.records):
            self.steps[record.call.step] = None
            float16 |= record.program.uses_float16
            companions += (record.forward or record).companions if self.backward else ()
            if record.forward is not None:
                around[record.forward] = None
        around.update(dict.fromkeys([*companions, *self.records]))
        self.around = list(around)  # with their forwards, in the order in which they ran
        setting = first.program.options.loss_scaling
        # Whether a loss scaler is taken to look after its overflowing gradients.
        self.scaled = self.backward and (float16 if setting is None else setting)
        self.parts: list[Readings] = list(filter(None, map(READINGS, around)))

    def had_backward(self) -> bool:
        return self.backward or any(
            r.call.recomputes or r.number in r.call.went_back for r in self.records
        )

    def release(self) -> None:
        """A loss or an error that the user keeps holds these records, but not their tensors."""
        if (self.backward and not self.retained) or self.records[0].call.step.reported:
            for record in self.around:
                record.memory.clear()
                record.call.invocation.clear()
                record.call.step.loss_call.clear()
                record.call.step.stretch = None
                if record.companions:
                    record.companions.clear()  # type: ignore[attr-defined]

    def first_sink(self) -> Sink | None:
        for record in self.records:
            if sinks := self.sinks(record):
                return record.cause(self, sinks[0]) if record.cause else sinks[0]
        return None

    def sinks(self, record: Record) -> list[Sink]:
        """The fired probes that make a fault, in the order of the graph."""
        if record.readings is None or not (fired := record.readings.fired()):
            return []
        probes, values = record.program.probes, record.readings.read()
        found = [(record, probes[i], values[i]) for i in fired]
        found = [sink for sink in found if self._matters(*sink)]
        return sorted(found, key=lambda sink: record.program.order[sink[1].node])

    def leaves_behind(self, record: Record, argument: int) -> list[Tensor]:
        """Of a backward: the leaves that took a non-finite gradient through an argument."""
        forward = record.forward or record
        if argument < len(forward.state) and forward.state[argument] is not None:
            return [forward.state[argument]]
        link = forward.links.get(argument)
        if link is None or link.grad_fn is None or record_of(link.grad_fn) is not None:
            return []
        spoilt = self.spoilt
        if (norms := self.upstream_norms) is not None:
            spoilt = spoilt.union(id(norms.state[index]) for index in norms.fired())
        return [leaf for leaf in self.upstream if id(leaf) in spoilt]

    def bad_gradients(self) -> Iterator[tuple[Record, int, Tensor]]:
        seen = set()
        for record in self.records:
            for _, probe, _ in self.sinks(record):
                is_gradient = probe.role is Role.GRADIENT and record.program.backward
                for leaf in self.leaves_behind(record, probe.subject) if is_gradient else ():
                    if id(leaf) not in seen:
                        seen.add(id(leaf))
                        yield record, probe.subject, leaf

    def _matters(self, record: Record, probe: Probe, value: float) -> bool:
        if probe.role is Role.RESULT:
            is_final = probe.subject in record.finals
            return probe.subject in record.losses or (is_final and math.isnan(value))
        if probe.role is Role.GRADIENT and record.program.backward and not record.program.alarms:
            leaves = self.leaves_behind(record, probe.subject)
            return any(id(leaf) not in self.judged for leaf in leaves)
        return probe.role in (Role.GRADIENT, Role.UPDATE)
