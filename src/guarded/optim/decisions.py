"""Gather what the rule of a step needs, and hold the counts that live on the device."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from guarded.devices import LAZY_DEVICES, moved, widest_dtype
from guarded.files.runlog.lines import Pace
from guarded.optim import hazards, layouts, resuming, rule, sharing, spikes
from guarded.optim.arguments import EagerCalls, Seen
from guarded.optim.batches import Batches
from guarded.optim.clipping import is_non_finite
from guarded.optim.evidence import COUNTED, SKIPPING, Flag, Tables
from guarded.optim.ownership import Claim, Holdings
from guarded.optim.reuse import reusable_norms
from guarded.optim.rule import HEAD, Ruling, Scaling, Terms
from guarded.optim.settings import Settings
from guarded.ranks import has_peers, remember_rank
from guarded.records import streams
from guarded.records.entry import Entry
from guarded.records.record import Record, Step
from guarded.records.verdict import Verdict
from guarded.runtime import capture, norms, pending
from guarded.state.slots import Slot
from guarded.state.snapshot import Overwritten, Snapshot, Spoilt

_GRAD, _DTYPE = operator.attrgetter("grad"), operator.attrgetter("dtype")
_NO_PACE = Pace(0.0, None)


class Outcome(NamedTuple):
    """The first numbers of a step's row: the counts of `Flag`, the clip's divisor, and the norm."""

    skipped: float
    in_a_row: float
    faults: float
    steps: float
    skip: float
    suspect: float
    certain: float
    over: float
    norm: float

    @property
    def clip(self) -> float:
        return 1 / self.over if math.isfinite(self.norm) else 1.0


class Notes(NamedTuple):
    """What rewinding adds to a step."""

    vectors: Sequence[Tensor] = ()
    is_test: Tensor | None = None


@dataclasses.dataclass
class Decision:
    ruling: Ruling
    verdict: Verdict  # reading any of the below from it waits, unless it has arrived
    parameters: list[Tensor]  # those with a gradient, in the order of their norms
    claims: list[Claim]
    parts: list[Record]
    norms_at: int
    # The global ranks that share it, if any. It may be read after their group has been destroyed.
    members: Sequence[int]
    captured: bool
    scaling: Scaling
    norm_limit: float | None
    joins: bool  # the ranks may run out of data at different steps, so gradients alone decide
    patience: int  # of the spike rule; 0 if that has not judged the step
    ranks: slice  # of the row: the size of each rank's own gradients, if the rule has asked
    spoilt: list[Spoilt[Slot]]
    eager_calls: list[Seen]
    has_rate: bool  # after the norms, since the learning rate is a tensor on the device
    tickets_at: int  # after the notes
    overwritten: Overwritten | None = None
    pace: Pace = _NO_PACE  # whole only once the row has been read
    loss: float | None = None  # on this rank, from then on

    @property
    def entries(self) -> list[Entry]:
        return [claim.entry for claim in self.claims]

    def microbatch_of(self, step: Step) -> int:
        found = (c.microbatch for c in self.claims for run in c.entry.around if run.step is step)
        return next(found, 0)

    def outcome(self) -> Outcome:
        return Outcome(*self.verdict.values()[:HEAD])

    def norms(self) -> list[float]:
        return self.verdict.values()[self.norms_at : self.norms_at + len(self.parameters)]

    def rate(self) -> float:
        return self.verdict.values()[self.norms_at + len(self.parameters)]

    def notes(self) -> list[float]:
        start = self.norms_at + len(self.parameters) + self.has_rate
        return self.verdict.values()[start : self.tickets_at]

    def tickets(self) -> list[float]:
        return self.verdict.values()[self.tickets_at : self.ranks.start]

    def spike_figures(self) -> list[float]:
        return self.verdict.values()[-len(spikes.FIGURES) :]

    def is_spike(self) -> bool:
        return self.patience > 0 and 0 < self.spike_figures()[-1] <= self.patience


class Decider:
    def __init__(
        self, holdings: Holdings, members: Sequence[Optimizer], options: spikes.Spikes | None
    ) -> None:
        self._holdings, self._members = holdings, members
        self._norm_limit: float | None = None
        self._laid_out: list[Tensor] | None = None
        self.layout: layouts.Layout | None = None
        self._tables, self._shared_tables = Tables(shared=False), Tables(shared=True)
        self._in_place = False  # a CUDA graph holds the addresses of the tensors below
        self._stream: Any = None  # of the last step, unless that was captured
        self.head = torch.zeros(HEAD, dtype=torch.float64, device="cpu")
        self._counts, self._told = self.head[:COUNTED], self.head.new_zeros(())
        self._spike_rule = (
            spikes.SpikeRule(options, SKIPPING, self.head.device) if options else None
        )
        self._history = self._spike_rule.loaded(None) if self._spike_rule else None
        self.eager_calls, self._batches = EagerCalls(holdings), Batches()
        self._resumed_at: int | None = None  # the steps of a checkpoint that held no history

    def saved_history(self) -> dict[str, Any] | None:
        rule, history = self._spike_rule, self._history
        return rule.to_save(history) if rule and history else None

    def load_history(self, saved: dict[str, Any] | None, steps: int) -> None:
        if (rule := self._spike_rule) is not None:
            self._keep(rule.loaded(saved, steps))
            # An optimizer that does not count its steps may have taken any number.
            is_empty = saved is None or not any(saved["norms"])
            self._resumed_at = steps if is_empty and (rule.is_warm(steps) or not steps) else None

    def _keep(self, history: spikes.SpikeHistory) -> None:
        if not self._in_place or self._history is None:
            self._history = history
            return
        length = min(len(self._history.norms), len(history.norms))
        self._history.norms[-length:].copy_(history.norms[-length:])
        for old, new in zip(self._history[1:-1], history[1:-1], strict=True):
            old.copy_(new)

    def restart(self, start: Outcome) -> None:
        head = sharing.constant(start, self.head.dtype, self.head.device)
        if self._in_place:
            self.head[:HEAD].copy_(head)
        else:
            self.head, self._counts = head, head[:COUNTED]
        self.tell(0)

    def tell(self, faults: float) -> None:
        """The host has seen this many faults."""
        with torch.inference_mode(False), streams.switched_to(self._stream):
            self._told.fill_(faults)

    def commit(self, decision: Decision) -> None:
        self._stream = decision.verdict.stream
        if self._in_place:
            self.head[:HEAD].copy_(decision.ruling.row[:HEAD])
        else:
            self.head, self._counts = decision.ruling.row, decision.ruling.counts
        if decision.ruling.history is not None:
            self._keep(decision.ruling.history)

    def device_stats(self, rewinds: int) -> tuple[Tensor, ...]:
        head = self.head[:HEAD].clone()
        over, norm = head[COUNTED], head[COUNTED + 1]
        counts = (head[flag].long() for flag in (Flag.STEPS, Flag.SKIPPED, Flag.IN_A_ROW))
        clip = over.reciprocal().masked_fill(is_non_finite(norm), 1)
        return norm, clip, *counts, head.new_full((), rewinds, dtype=torch.long)

    def decide(
        self,
        settings: Settings,
        claims: list[Claim],
        scaling: Scaling,
        captured: bool,
        state: Snapshot[Slot],
        clipped_by: Tensor | None = None,
        may_be_a_spike: bool = True,
        rate: object = None,
        notes_for: Callable[[list[Entry], torch.device, bool], Notes] | None = None,
    ) -> Decision:
        parameters = self._holdings.refresh()
        if parameters is not self._laid_out:
            remember_rank()
            self.layout = layouts.find_layout(
                parameters, settings.process_group, settings.model, settings.replicated
            )
            self._laid_out, self._tables = parameters, Tables(shared=False)
            group = self.layout.group if self.layout and self._spike_rule else None
            place = None if group is None else (dist.get_rank(group), group.size())
            self._shared_tables = Tables(shared=True, place=place)
            self._norm_limit = (
                hazards.norm_limit(self._members) if settings.norm_type >= 1 else None
            )
        layout, device = self.layout, norms.main_device(parameters)
        if joins := layout is not None and layout.joins():
            layout = None
        if layout is not None:
            device = sharing.collective_device(layout.group, device)
            layouts.reduce_partial(parameters)
        if captured or self.head.device != device:
            self._move_to(device, captured)
        if scaling.assumed:
            scaling = Scaling(True, *(s if s is None else moved(s, device) for s in scaling[1:]))

        entries, eager_calls = [claim.entry for claim in claims], self.eager_calls.take()
        # Each once, though two backward passes may have gone through one forward.
        probed = {run: None for entry in entries for run in entry.around if run.vector is not None}
        streams.take_over(probed)
        each, judged = self._norms(settings, entries, scaling, device)
        parts = [] if joins else list(probed)
        table = (self._tables if layout is None else self._shared_tables).of(
            parts, self._holdings.ids, scaling.assumed, device
        )
        vectors = [part.vector for part in parts]
        if any(claim.gate is not None for claim in claims):
            vectors = _gated(parts, claims, captured)
        narrow = norms.NARROW.issuperset(map(_DTYPE, judged))
        is_clipped = isinstance(settings.max_norm, Tensor) or (settings.max_norm or math.inf) < 1e19
        limit = None if is_clipped or clipped_by is not None else self._norm_limit
        told = self._told if settings.on_fault == "raise" else None
        terms = Terms(settings.max_norm, settings.norm_type, narrow, scaling, limit, told)
        if layout is not None:
            places = {id(parameter): index for index, parameter in enumerate(parameters)}
            copies = [layout.copies(places[id(p)], p.grad) for p in judged]  # type: ignore[arg-type]
            terms = terms._replace(group=layout.group, copies=copies)
        if clipped_by is not None:
            terms = terms._replace(clipped_by=moved(clipped_by, device))
        spoilt = state.spoilt(device) if state and not joins else []
        if spoilt:
            terms = terms._replace(spoilt=[moved(found.flag, device) for found in spoilt])
        # Under Join the ranks see different steps, so their histories would part.
        history, patience = self._history if may_be_a_spike and not joins else None, 0
        if history is not None and (spike_rule := self._spike_rule) is not None:
            # A graph that is captured or traced does the same in every step.
            renews = self._in_place or device.type in LAZY_DEVICES or spike_rule.is_due(history)
            terms = terms._replace(spike_rule=spike_rule, renews=renews)
            patience = spike_rule.options.patience
            terms = terms._replace(shortness=self._batches.shortness(entries, eager_calls))
            if self._resumed_at is not None and settings.norm_type >= 2 and not captured:
                held = dict(zip(map(id, judged), terms.copies or itertools.repeat(1), strict=False))
                square = resuming.usual_square(self._members, held, self._resumed_at, device)
                terms, self._resumed_at = terms._replace(usual_square=square), None
        if isinstance(rate, Tensor) and not rate.is_cpu and device.type not in LAZY_DEVICES:
            terms = terms._replace(rate=[moved(rate.detach().view(1), device, each.dtype)])
        if notes_for is not None and not joins:
            notes = notes_for(entries, device, layout is not None)
            terms = terms._replace(notes=notes.vectors, is_test=notes.is_test)
        ruling = rule.decide(self._counts, history, each, vectors, table, terms)
        end = ruling.row.shape[0] - (len(spikes.FIGURES) if patience else 0)
        ranks = slice(end - table.slots[0].shape[0], end - 1) if table.slots else slice(end, end)

        if captured:
            capture.hold_forever(table, terms, self.head, self._history)
            verdict = Verdict.of([])
        else:
            capture.reserve(ruling.row)
            verdict = Verdict(ruling.row, parts, HEAD + 1)
            for entry in () if joins else entries:
                if entry.verdict is None and entry.upstream_norms is None:
                    entry.verdict = verdict
        norms_at = HEAD + table.levels.shape[1]
        return Decision(
            ruling,
            verdict,
            judged,
            claims,
            parts,
            norms_at,
            () if layout is None else layout.members,
            captured,
            scaling,
            limit,
            joins,
            patience,
            ranks,
            spoilt,
            eager_calls,
            bool(terms.rate),
            norms_at + len(judged) + len(terms.rate) + sum(map(len, terms.notes)),
        )

    def _move_to(self, device: torch.device, captured: bool) -> None:
        if self.head.device != device:
            if captured:
                raise capture.needs_warm_up()
            self.head, self._told = (
                moved(tensor, device, widest_dtype(device)) for tensor in (self.head, self._told)
            )
            if self._spike_rule is not None:
                saved = self.saved_history()
                self._spike_rule = spikes.SpikeRule(self._spike_rule.options, SKIPPING, device)
                self._history = self._spike_rule.loaded(saved)
        self._counts, self._in_place = self.head[:COUNTED], captured

    def _norms(
        self, settings: Settings, entries: list[Entry], scaling: Scaling, device: torch.device
    ) -> tuple[Tensor, list[Tensor]]:
        """The unscaled norm of each gradient, and the parameters in that order."""
        parameters = self._holdings.parameters
        has_gradient = map(operator.is_not, map(_GRAD, parameters), itertools.repeat(None))
        fresh = list(itertools.compress(parameters, has_gradient))
        reused: list[Tensor] = []
        known = None
        maybe_unscaled = scaling.assumed and scaling.in_gradients is None
        reuses = settings.reuse_norm and settings.norm_type == 2
        if reuses and not maybe_unscaled and not has_peers():
            known, reused, fresh = reusable_norms(fresh, entries, device)
        gradients = list(map(_GRAD, fresh))
        if self._holdings.partitions is not None:
            fresh, gradients = self._holdings.partitions.gradients()
        each = norms.norms_of(gradients, settings.norm_type, device)
        if known is not None:
            each = torch.cat([known, each]) if fresh else known
        if scaling.in_gradients is not None:
            each = each / scaling.in_gradients
        return each, [*reused, *fresh]


def _gated(parts: list[Record], claims: list[Claim], captured: bool) -> list[Tensor]:
    """The readings of a backward whose gradients were zeroed since must not stop the step."""
    gated = [claim for claim in claims if claim.gate is not None]
    if not captured:  # they are still reported
        pending.send([claim.entry for claim in gated if claim.entry.verdict is None])
    gates: dict[Record, Any] = {part: claim.gate for claim in gated for part in claim.entry.parts}
    for part in (part for claim in claims if claim.gate is None for part in claim.entry.parts):
        gates.pop(part, None)
    return [
        p.vector.masked_fill(~gates[p].to(p.vector.device), 0) if p in gates else p.vector
        for p in parts
    ]
