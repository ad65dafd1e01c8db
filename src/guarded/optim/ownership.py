"""Which backward passes belong to the next step of an optimizer: those that reach its weights."""

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from guarded.blame.marks import codes_of
from guarded.compiler import engine, parallel
from guarded.compiler.dispatch import dense_parts
from guarded.compiler.private import version_of
from guarded.optim.zero import Partitions
from guarded.passes.plan import Role
from guarded.passes.readings import stored
from guarded.records.entry import Entry
from guarded.runtime import core, pending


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

    def among(self, entry: Entry) -> list[Tensor]:
        """Those that the entry's graphs were given, or that eager code beside them has used."""
        leaves = itertools.chain(*(run.state for run in entry.around), entry.upstream, entry.beside)
        return [leaf for leaf in leaves if id(leaf) in self.ids and leaf.requires_grad]

    def one_reached_by(self, entry: Entry) -> Tensor | None:
        """A parameter that this backward has reached, if possible one that has a `.grad`."""
        for run in entry.around:
            for leaf in run.state:
                if id(leaf) in self.ids and leaf.grad is not None:
                    return leaf  # type: ignore[no-any-return]
        self.refresh()
        reached = self.among(entry) or self._further_upstream(entry)
        if not reached and any(record.program.alarms for record in entry.records):
            # Watched tables have no optimizer, so they go with the rest of their backward.
            reached = list(filter(engine.reaches, self.parameters))
        # A reentrant checkpoint hides its leaves, and FSDP moves gradients to other tensors.
        may_be_hidden = entry.opaque and not entry.owners and not self._is_another_models(entry)
        others = self.parameters if reached or may_be_hidden else ()
        found = _with_gradient([*reached, *others])
        return reached[0] if found is None and reached else found

    def _is_another_models(self, entry: Entry) -> bool:
        """Whether the module that was called has trained weights, and none of them is ours."""
        reference = entry.records[0].call.root
        root = None if reference is None else reference()
        weights = [] if root is None else list(root.parameters())
        return self.ids.isdisjoint(map(id, weights)) and _with_gradient(weights) is not None

    def _further_upstream(self, entry: Entry) -> list[Tensor]:
        starts = [link.grad_fn for run in entry.around for link in run.links.values()]
        found = (getattr(n, "variable", None) for n in engine.upstream(filter(None, starts)))
        return [leaf for leaf in found if leaf is not None and id(leaf) in self.ids]


@dataclasses.dataclass(eq=False)
class Claim:
    """An entry that is part of a step."""

    entry: Entry
    microbatch: int
    leaf: Tensor | None = None  # whose `.grad` shows whether the backward is still in it
    version: int | None = None  # of that gradient, after the latest backward
    gate: Tensor | None = None  # a flag on the device: the gradient was not zeroed in place


class OpenStep:
    """The entries that an optimizer has adopted since its last step."""

    def __init__(self, holdings: Holdings, owner: core.Owner) -> None:
        self._holdings, self.owner = holdings, weakref.ref(owner)
        self.claims: list[Claim] = []
        self.root: Any = None  # of the last entry, for the names of parameters

    def adopt(self, entry: Entry) -> None:
        """If its backward has reached one of the optimizer's weights."""
        if (leaf := self._holdings.one_reached_by(entry)) is None:
            return
        self.root = entry.records[0].call.root or self.root
        claim = self._claim(entry)
        if self._holdings.partitions is None:
            claim.leaf = leaf
            for known in self.claims:  # this backward has added to their gradients
                gradient = None if known.leaf is None else known.leaf.grad
                known.version = None if gradient is None else version_of(gradient)
        if self.claims[0].entry.stepped_on or len(self.claims) > pending.BACKLOG // 2:
            self._shorten()

    def adopt_late(self, entry: Entry) -> None:
        """A loss that is detached, or is probed late, goes with the backward before it."""
        if self.claims and (last := self.claims[-1]).entry.steps[-1] is entry.steps[-1]:
            claim = self._claim(entry)
            claim.leaf, claim.version = last.leaf, last.version

    def _claim(self, entry: Entry) -> Claim:
        microbatch = 0
        if self.claims:
            last = self.claims[-1]
            microbatch = last.microbatch + (last.entry.records[0].step not in entry.steps)
        entry.owners += (self.owner,)
        self.claims.append(Claim(entry, microbatch))
        return self.claims[-1]

    def notice_cleared_gradients(self, zeroed_too: bool) -> None:
        """`model.zero_grad()` throws a backward away without telling the optimizer."""
        gone, gates = [], dict[int, Tensor]()
        for claim in self.claims:
            if claim.leaf is None or not (
                zeroed_too or claim.entry.thread == threading.get_ident()
            ):
                continue
            if (gradient := claim.leaf.grad) is None:
                gone += [] if self._is_left(claim) else [claim]
            elif zeroed_too and claim.version not in (None, version_of(gradient)):
                if id(gradient) not in gates:
                    gates[id(gradient)] = stored(gradient).any()
                left = gates[id(gradient)]
                claim.gate = left if claim.gate is None else left & claim.gate
        if gone:
            self._give_back(gone)

    def _is_left(self, claim: Claim) -> bool:
        """Whether a backward still counts, though the weight that speaks for it has no gradient."""
        if claim.version is None:
            # The user may yet set `.grad` from `autograd.grad`, unless it was for another.
            return not claim.entry.stepped_on
        given = self._holdings.among(claim.entry)
        others = given if any(v is claim.leaf for v in given) else self._holdings.parameters
        if (other := _with_gradient(others)) is not None:  # only that one was frozen
            claim.leaf, claim.version = other, version_of(other.grad)
        return other is not None

    def discard(self) -> None:
        """The gradients so far were thrown away, so their faults are the backend's again."""
        if self.claims:
            self._give_back(self.claims[:])

    def lift_futile_claims(self) -> None:
        """Give back each entry whose bad gradients have spoilt weights that nobody protects.

        This optimizer may never step, and the fault would then go unreported.
        """
        held = frozenset[int]().union(*(owner.holdings.ids for owner in core.runtime.live_owners()))
        claims = [claim for claim in self.claims if not claim.entry.captured]
        pending.send([claim.entry for claim in claims if claim.entry.verdict is None])
        for claim in claims:
            leaves = (leaf for *_, leaf in claim.entry.bad_gradients() if id(leaf) not in held)
            weights = (part for leaf in leaves for part in dense_parts(leaf))
            if any(codes_of(weight) is not None for weight in weights):
                self._give_back([claim])

    def take(self, capturing: bool) -> list[Claim]:
        self.notice_cleared_gradients(zeroed_too=False)
        if others := [claim for claim in self.claims if claim.entry.captured != capturing]:
            self._give_back(others)
        claims = self.claims[:]
        self.claims.clear()
        for claim in claims:
            claim.entry.stepped_on = True
        return claims

    def _shorten(self) -> None:
        """Of a very long step, or while only another optimizer steps, keep the first bad entry."""
        if unsent := [c.entry for c in self.claims if c.entry.verdict is None][:-1]:
            pending.send(unsent)
        excess, has_bad, settled = len(self.claims) - pending.BACKLOG, False, []
        for index, claim in enumerate(self.claims[:-1]):
            verdict = claim.entry.verdict
            if verdict is not None and (index < excess or verdict.arrived()):
                if not has_bad and _may_be_bad(claim.entry):
                    has_bad = True
                else:
                    settled.append(claim)
        self._give_back(settled, settled=True)

    def _give_back(self, claims: list[Claim], settled: bool = False) -> None:
        with core.runtime.lock:
            gone = set(claims).intersection(self.claims)
            self.claims[:] = [claim for claim in self.claims if claim not in gone]
        for claim in filter(gone.__contains__, claims):
            disown(claim.entry, self.owner, settled)


def disown(entry: Entry, owner: object, settled: bool = False) -> None:
    """`settled` says that nothing in the entry is left for a safe point to report or learn."""
    entry.owners = tuple(other for other in entry.owners if other is not owner)
    entry.is_settled |= settled
    if not entry.owners and entry.is_settled:
        entry.release()
    elif not entry.owners:
        pending.enqueue(entry)


def _may_be_bad(entry: Entry) -> bool:
    fired = (run.program.probes[index].role for run in entry.records for index in run.fired())
    return Role.GRADIENT in fired or entry.first_sink() is not None


def _with_gradient(leaves: Iterable[Tensor]) -> Tensor | None:
    return next((leaf for leaf in leaves if leaf.grad is not None), None)
