"""Which entries belong to the next step of an optimizer."""

import itertools
import threading
import weakref
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from guarded.compiler import engine, parallel
from guarded.compiler.private import version_of
from guarded.optim.zero import Partitions
from guarded.passes.readings import stored
from guarded.records.entry import STATE, Entry
from guarded.records.record import Step
from guarded.records.verdict import reads_at_once
from guarded.runtime import pending

_NO_GRADIENT = -1  # in place of the version of a witness's gradient
_MOST_RETIRED = 2**16


class Holdings:
    """The parameters of an optimizer, which may gain more at any time."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.parameters: list[Tensor] = []
        self.ids: frozenset[int] = frozenset()  # also of what stands in for them in a graph
        self._order: list[int] = []
        self._ungathered: list[Any] = []
        # DeepSpeed takes the gradients off the parameters.
        self.partitions = optimizer if isinstance(optimizer, Partitions) else None

    def refresh(self) -> list[Tensor]:
        """The same list for as long as the parameters are the same."""
        now = []
        for group in self._optimizer.param_groups:
            now += group["params"]
        order = list(map(id, now))
        if order != self._order:
            self.parameters, self._order, self.ids = now, order, frozenset(order)
            self._ungathered = parallel.fsdp_records(now)
        if self._ungathered and (found := parallel.gathered(self._ungathered)):
            self.ids |= set(map(id, found))
            self._ungathered = [r for r in self._ungathered if not parallel.gathered([r])]
        return self.parameters

    def leaf_in(self, entry: Entry) -> Tensor | None:
        """One of them that the entry's graphs were given, or that lies further upstream."""
        ids = self.ids
        for leaves in itertools.chain(map(STATE, entry.around), [entry.upstream]):
            for leaf in () if self.ids.isdisjoint(map(id, leaves)) else leaves:
                if id(leaf) in self.ids and leaf.requires_grad:
                    return leaf
        self.refresh()
        if self.ids is not ids:
            return self.leaf_in(entry)
        forwards = [record.forward or record for record in entry.records]
        starts = [link.grad_fn for run in forwards for link in run.links.values() if link.grad_fn]
        found = (getattr(node, "variable", None) for node in engine.upstream(starts))
        if any(record.program.alarms for record in entry.records):
            # Watched tables have no optimizer, so they go with the rest of their backward.
            return next(filter(engine.reaches, self.parameters), None)
        return next((leaf for leaf in found if id(leaf) in self.ids), None)


class Taken(NamedTuple):
    """The entries of one step."""

    entries: list[Entry]
    gates: dict[Entry, Tensor]  # for some, a flag on the device: whether their gradients are left
    retired: set[int]  # the numbers of the micro-batches that a very long step has let go of


class OpenStep:
    """The entries that an optimizer has adopted since its last step."""

    def __init__(self, holdings: Holdings, owner: pending.Owner) -> None:
        self._holdings, self._owner = holdings, weakref.ref(owner)
        self.root: Any = None  # of the last entry, for the names of parameters
        self.clear()

    def clear(self) -> None:
        self._taken = Taken([], {}, set())
        # By id: a leaf whose `.grad` shows whether the backwards of some steps are still in it.
        self._witnesses: dict[int, tuple[Tensor, int, set[Step]]] = {}
        self._thread = threading.get_ident()
        pending.open_steps.discard(self._owner)

    def adopt(self, entry: Entry, by_guess: bool) -> bool:
        entries = self._taken.entries
        if by_guess and self._trains_another_model(entry):
            return False
        leaf = None if by_guess else self._holdings.leaf_in(entry)
        if entry.backward and (by_guess or (leaf is not None and leaf.grad is None)):
            # A reentrant checkpoint hides its leaves, and FSDP moves their gradients.
            leaf = next((p for p in self._holdings.parameters if p.grad is not None), leaf)
        trains = entry.backward or True in [record.program.trains for record in entry.records]
        if leaf is None and (trains or by_guess or not self._follows(entry)):
            return False
        entry.in_gradients = entry.backward or not trains or entry.had_backward()
        self._thread, self.root = entry.thread, entry.records[0].call.root or self.root
        if entry.backward:
            self.note_gradients(entry, leaf)
        entry.owners.append(self._owner)
        entries.append(entry)
        if len(entries) > pending.BACKLOG:
            self._retire([known for known in entries if not known.owners])
        return True

    def note_gradients(self, entry: Entry, leaf: Tensor | None = None) -> None:
        """The entry's backward has ended. From now on, one `.grad` shows if it still counts."""
        entries = self._taken.entries
        # A loss goes with its backward, also if the forward did not show whose it was.
        for other in list(pending.queue):
            is_forward = other.trains and not other.backward
            if is_forward and other.records[-1].call.step in entry.steps and other.had_backward():
                other.in_gradients = True
                if self._owner not in other.owners and other.verdict is None:
                    other.owners.append(self._owner)
                    entries.append(other)
        if entries and entries[0].stepped_on:
            self._let_go_of_old_steps()
        if not entry.backward:
            leaf = self._holdings.leaf_in(entry)
        if leaf is not None and self._holdings.partitions is None:
            known = self._witnesses.get(id(leaf), (None, 0, set()))[2]
            known.update(entry.steps)
            version = _NO_GRADIENT if leaf.grad is None else version_of(leaf.grad)
            self._witnesses[id(leaf)] = leaf, version, known
            pending.open_steps.add(self._owner)

    def notice_cleared_gradients(self, zeroed_too: bool) -> None:
        """`model.zero_grad()` throws a backward away without telling the optimizer."""
        if not zeroed_too and self._thread != threading.get_ident():
            return
        for key, (leaf, version, steps) in list(self._witnesses.items()):
            if leaf.grad is not None and not (zeroed_too and version_of(leaf.grad) != version):
                continue
            gone = [e for e in self._taken.entries if e.records[-1].step in steps]
            gone = [entry for entry in gone if entry.had_backward()]
            if leaf.grad is None and (other := self._another_witness(leaf, gone)) is not None:
                self._witnesses[key] = other, version_of(other.grad), steps  # one was frozen
            elif version == _NO_GRADIENT:
                # The user may yet set `.grad` from `autograd.grad`, unless it was for another.
                self._give_back([entry for entry in gone if entry.stepped_on])
            elif leaf.grad is None or (reads_at_once(leaf.device) and not stored(leaf.grad).any()):
                del self._witnesses[key]
                self._give_back(gone)
            elif not reads_at_once(leaf.device):
                left, gates = stored(leaf.grad).any(), self._taken.gates
                gates.update({e: left & gates[e] if e in gates else left for e in gone})

    def discard(self) -> None:
        """The gradients so far were thrown away, so their faults are the backend's again."""
        if self._taken.entries:
            self._give_back([entry for entry in self._taken.entries if entry.had_backward()])
            self._witnesses.clear()

    def take(self, capturing: bool) -> Taken:
        """A forward that has had no backward was an evaluation."""
        self.notice_cleared_gradients(zeroed_too=False)
        taken, others = self._taken, []
        for entry in taken.entries:
            entry.in_gradients = entry.in_gradients or entry.had_backward()
            if not entry.owners and entry.in_gradients:
                taken.retired.update(step.number for step in entry.steps)
            if not (entry.in_gradients and entry.owners) or entry.captured != capturing:
                others.append(entry)
        if others:
            self._give_back(others)
        for entry in taken.entries:
            entry.stepped_on = True
        self.clear()
        return taken

    def _trains_another_model(self, entry: Entry) -> bool:
        """Then a guess could hide its fault behind an optimizer that is idle."""
        reference, has_trained = entry.records[0].call.root, False
        root = None if reference is None else reference()
        for weight in () if root is None else root.parameters():
            if id(weight) in self._holdings.ids:
                return False
            has_trained |= weight.grad is not None
        return has_trained

    def _another_witness(self, leaf: Tensor, entries: list[Entry]) -> Tensor | None:
        held = self._holdings
        given = [v for e in entries for run in e.around for v in run.state if id(v) in held.ids]
        # FSDP moves the gradients from the weights that a graph is given to their shards.
        is_given = any(value is leaf for value in given) and len(held.ids) <= len(held.parameters)
        others = given if is_given else held.parameters
        return next((other for other in others if other.grad is not None), None)

    def _let_go_of_old_steps(self) -> None:
        """While only another optimizer steps, keep of its steps no more than the first bad one."""
        read = [e for e in self._taken.entries if e.stepped_on and e not in pending.queue]
        bad = next((e.records[-1].step for e in read if e.records[-1].step.reported), None)
        self._retire([entry for entry in read if entry.records[-1].step is not bad])

    def _retire(self, entries: list[Entry]) -> None:
        steps, retired = {step for entry in entries for step in entry.steps}, self._taken.retired
        if len(retired) < _MOST_RETIRED:
            retired.update(step.number for step in steps)
        self._give_back(entries)
        steps.difference_update(step for entry in self._taken.entries for step in entry.steps)
        for _, _, known in self._witnesses.values():
            known -= steps

    def _follows(self, entry: Entry) -> bool:
        """A detached loss belongs with the entry before it."""
        entries = self._taken.entries
        if entry.upstream or any(v is not None for record in entry.records for v in record.state):
            return False
        return bool(entries) and entries[-1] is next(reversed(pending.queue), None)

    def _give_back(self, entries: list[Entry]) -> None:
        gone = set(entries)
        self._taken.entries[:] = [entry for entry in self._taken.entries if entry not in gone]
        for entry in entries:
            self._taken.gates.pop(entry, None)
            pending.disown(entry, self._owner())  # type: ignore[arg-type]
