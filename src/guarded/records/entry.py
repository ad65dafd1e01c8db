"""Records that ended together and are judged together, and which of their readings are faults."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from guarded.fault import kind_of
from guarded.passes.plan import Probe
from guarded.records.ends import End, is_fault
from guarded.records.record import Record, Sink, Step, record_of
from guarded.records.verdict import Verdict


class Entry:
    """The records of one whole backward, or those of a compiled call that has had none so far."""

    verdict: Verdict | None = None
    launch: int | None = None  # of a captured entry: the step in which its CUDA graph was launched
    is_taken = False  # a call that a backward or a safe point has taken, to judge it
    accumulates = False  # it added to gradients that were there
    retained = False  # autograd kept its graph for another backward
    scaled = False  # a loss scaler looks after its overflowing gradients

    # The leaves that its gradients reach through eager code, as an embedding before compiled
    # blocks, and the norms of those that no optimizer will read.
    upstream: Sequence[Tensor] = ()
    upstream_norms: Record | None = None
    beside: Sequence[Tensor] = ()  # those that an eager loss has used
    opaque = False  # a reentrant checkpoint may hide more leaves

    # What protected optimizers know of it. Leaves are given by their ids.
    owners: tuple["weakref.ref[Any]", ...] = ()  # those whose step it is part of
    stepped_on = False  # by one of them
    is_settled = False  # one of them has dealt with all that it holds
    abandoned = False  # its owner was dropped before it could say that it had skipped the step
    spoilt = frozenset[int]()  # the leaves whose gradients were found bad
    judged = frozenset[int]()  # those whose gradients were found good
    protected = frozenset[int]()  # the weights that no bad step has touched

    # For blame, and from it.
    late = False  # an optimizer may have stepped between its end and its verdict
    is_optimized = False  # some optimizer holds weights of its model
    raises = False  # its fault is about to be raised, so the user's code does not go on
    culprit: Any = None  # for a fault file, if no graph holds the fault
    has_lost_eager_code = False  # its fault was born on an unknown line of eager code

    def __init__(
        self,
        records: list[Record],
        backward: bool = False,
        trains: bool = True,  # False for a gradient-free call
    ) -> None:
        self.records, self.backward, self.trains = records, backward, trains
        forwards: list[Record] = []
        for record in reversed(records):
            forwards += [record.forward] if record.forward else record.companions
        self.around = list(dict.fromkeys(forwards + records))  # in the order in which they ran
        call = records[0].call
        self.thread, self.captured = call.step.thread, call.captured

    @property
    def steps(self) -> list[Step]:
        return list(dict.fromkeys(record.step for record in reversed(self.records)))

    @property
    def parts(self) -> list[Record]:
        records = [*self.around, self.upstream_norms] if self.upstream_norms else self.around
        return [record for record in records if record.vector is not None]

    def had_backward(self) -> bool:
        return self.backward or any(record.went_back for record in self.records)

    def release(self) -> None:
        """A loss or an error that the user keeps holds these records, but not their tensors."""
        call = self.records[0].call
        if (self.backward and not self.retained) or call.step.reported:
            for record in self.around:
                record.memory.clear()
                record.call.invocation.clear()
            call.step.loss_call.clear()
            call.step.stretch = None

    def first_sink(self) -> Sink | None:
        for record in self.around:
            if sinks := self.sinks(record):
                return record.cause(self, sinks[0]) if record.cause else sinks[0]
        return None

    def sinks(self, record: Record) -> list[Sink]:
        """The fired probes that make a fault, in the order of the graph."""
        if not (fired := record.fired()):
            return []
        probes, values = record.program.probes, record.read()
        found = [(record, probes[i], values[i]) for i in fired]
        found = [sink for sink in found if is_fault(self.end_of(*sink[:2]), kind_of(sink[2]))]
        return sorted(found, key=lambda sink: record.program.order[sink[1].node])

    def end_of(self, record: Record, probe: Probe) -> End | None:
        end = record.end_of(probe)
        if end is End.GRADIENT and record.program.backward and not record.program.alarms:
            leaves = self.leaves_behind(record, probe.subject)
            return end if any(id(leaf) not in self.judged for leaf in leaves) else None
        return None if end is End.RESULT and self.backward else end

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
                is_gradient = record.end_of(probe) is End.GRADIENT and record.program.backward
                for leaf in self.leaves_behind(record, probe.subject) if is_gradient else ():
                    if id(leaf) not in seen:
                        seen.add(id(leaf))
                        yield record, probe.subject, leaf
