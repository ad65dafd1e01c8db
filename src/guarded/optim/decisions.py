"""Gather what the rule of a step needs, and hold the counts that live on the device."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from guarded.optim import hazards, layouts, rule, sharing
from guarded.optim.clipping import is_non_finite
from guarded.optim.evidence import COUNTED, Flag, Tables
from guarded.optim.ownership import Holdings, Taken
from guarded.optim.reuse import reusable_norms
from guarded.optim.rule import HEAD, Ruling, Scaling, Terms
from guarded.optim.settings import Settings
from guarded.passes.readings import widest_dtype
from guarded.ranks import has_peers
from guarded.records.entry import READINGS
from guarded.records.verdict import VECTOR, Readings, Verdict
from guarded.runtime import capture, norms, pending

_GRAD, _DTYPE = operator.attrgetter("grad"), operator.attrgetter("dtype")


class Outcome(NamedTuple):
    """The head of a step's verdict. See `Flag`."""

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


@dataclasses.dataclass
class Decision:
    ruling: Ruling
    verdict: Verdict  # reading any of the below from it waits, unless it has arrived
    parameters: list[Tensor]  # those with a gradient, in the order of their norms
    taken: Taken
    parts: list[Readings]
    norms_at: int
    group: Any  # of the ranks that share it
    captured: bool
    scaling: Scaling
    norm_limit: float | None
    joins: bool  # the ranks may run out of data at different steps, so gradients alone decide

    def outcome(self) -> Outcome:
        return Outcome(*self.verdict.values()[:HEAD])

    def norms(self) -> list[float]:
        return self.verdict.values()[self.norms_at : self.norms_at + len(self.parameters)]

    def tickets(self) -> list[float]:
        return self.verdict.values()[self.norms_at + len(self.parameters) :]


class Decider:
    def __init__(self, holdings: Holdings, members: Sequence[Optimizer]) -> None:
        self._holdings, self._members = holdings, members
        self._norm_limit: float | None = None
        self._laid_out: list[Tensor] | None = None
        self._layout: layouts.Layout | None = None
        self._tables, self._shared_tables = Tables(shared=False), Tables(shared=True)
        self._in_place = False  # a CUDA graph holds the addresses of the tensors below
        self.head = torch.zeros(HEAD, dtype=torch.float64, device="cpu")
        self._counts, self._told = self.head[:COUNTED], self.head.new_zeros(())

    def restart(self, start: Outcome) -> None:
        head = sharing.constant(start, self.head.dtype, self.head.device)
        if self._in_place:
            self.head[:HEAD].copy_(head)
        else:
            self.head, self._counts = head, head[:COUNTED]
        self.tell(0)

    def tell(self, faults: float) -> None:
        """The host has seen this many faults."""
        with torch.inference_mode(False):
            self._told.fill_(faults)

    def commit(self, decision: Decision) -> None:
        if self._in_place:
            self.head[:HEAD].copy_(decision.ruling.row[:HEAD])
        else:
            self.head, self._counts = decision.ruling.row, decision.ruling.counts

    def device_stats(self) -> tuple[Tensor, ...]:
        head = self.head[:HEAD].clone()
        over, norm = head[COUNTED], head[COUNTED + 1]
        counts = (head[flag].long() for flag in (Flag.STEPS, Flag.SKIPPED, Flag.IN_A_ROW))
        return norm, over.reciprocal().masked_fill(is_non_finite(norm), 1), *counts

    def decide(
        self, settings: Settings, taken: Taken, scaling: Scaling, captured: bool
    ) -> Decision:
        parameters = self._holdings.refresh()
        if parameters is not self._laid_out:
            self._layout = layouts.find_layout(
                parameters, settings.process_group, settings.model, settings.replicated
            )
            self._laid_out, self._tables = parameters, Tables(shared=False)
            self._shared_tables = Tables(shared=True)
            self._norm_limit = (
                hazards.norm_limit(self._members) if settings.norm_type >= 1 else None
            )
        layout, device = self._layout, norms.main_device(parameters)
        if joins := layout is not None and layout.joins():
            layout = None
        if layout is not None:
            device = sharing.collective_device(layout.group, device)
            layouts.reduce_partial(parameters)
        if captured or self.head.device != device:
            self._move_to(device, captured)
        if scaling.assumed:
            moved = (s if s is None else s.to(device, non_blocking=s.is_cpu) for s in scaling[1:])
            scaling = Scaling(True, *moved)

        each, judged = self._norms(settings, taken, scaling, device)
        around = {}
        for entry in () if joins else taken.entries:
            around.update(dict.fromkeys(entry.around))
        records = list(filter(READINGS, around))
        table = (self._tables if layout is None else self._shared_tables).of(
            records, self._holdings.ids, scaling.assumed, device
        )
        parts: list[Any] = list(map(READINGS, records))
        vectors = self._gated(parts, taken, captured) if taken.gates else list(map(VECTOR, parts))
        narrow = norms.NARROW.issuperset(map(_DTYPE, judged))
        is_clipped = isinstance(settings.max_norm, Tensor) or (settings.max_norm or math.inf) < 1e19
        limit = None if is_clipped else self._norm_limit
        told = self._told if settings.on_fault == "raise" else None
        terms = Terms(settings.max_norm, settings.norm_type, narrow, scaling, limit, told)
        if layout is not None:
            places = {id(parameter): index for index, parameter in enumerate(parameters)}
            copies = [layout.copies(places[id(p)], p.grad) for p in judged]  # type: ignore[arg-type]
            terms = terms._replace(group=layout.group, copies=copies)
        ruling = rule.decide(self._counts, each, vectors, table, terms)

        if captured:
            capture.hold_forever(table, self.head, self._told)
            verdict = Verdict.of([])
        else:
            capture.reserve(ruling.row)
            verdict = Verdict(ruling.row, parts, HEAD + 1)
            for entry in () if joins else taken.entries:
                if entry.verdict is None and entry.upstream_norms is None:
                    entry.verdict = verdict
        norms_at = HEAD + table.marks.shape[1]
        return Decision(
            ruling,
            verdict,
            judged,
            taken,
            parts,
            norms_at,
            terms.group,
            captured,
            scaling,
            limit,
            joins,
        )

    def _move_to(self, device: torch.device, captured: bool) -> None:
        if self.head.device != device:
            if captured:
                raise capture.needs_warm_up()
            self.head, self._told = (
                tensor.to(device, widest_dtype(device), non_blocking=tensor.is_cpu)
                for tensor in (self.head, self._told)
            )
        self._counts, self._in_place = self.head[:COUNTED], captured

    def _gated(self, parts: list[Readings], taken: Taken, captured: bool) -> list[Tensor]:
        """The readings of a backward whose gradients were zeroed since must not stop the step."""
        if not captured:
            pending.send([entry for entry in taken.gates if entry.verdict is None])
        gates = {part: gate for entry, gate in taken.gates.items() for part in entry.parts}
        for entry in taken.entries:
            for part in () if entry in taken.gates else entry.parts:
                gates.pop(part, None)
        return [
            p.vector.masked_fill(~gates[p].to(p.vector.device), 0) if p in gates else p.vector
            for p in parts
        ]

    def _norms(
        self, settings: Settings, taken: Taken, scaling: Scaling, device: torch.device
    ) -> tuple[Tensor, list[Tensor]]:
        """The unscaled norm of each gradient, and the parameters in that order."""
        fresh = [p for p in self._holdings.parameters if p.grad is not None]
        reused: list[Tensor] = []
        known = None
        maybe_unscaled = scaling.assumed and scaling.in_gradients is None
        reuses = settings.reuse_norm and settings.norm_type == 2
        if reuses and not maybe_unscaled and not has_peers():
            known, reused, fresh = reusable_norms(fresh, taken.entries, device)
        each = norms.norms_of(list(map(_GRAD, fresh)), settings.norm_type, device)
        if known is not None:
            each = torch.cat([known, each]) if fresh else known
        if scaling.in_gradients is not None:
            each = each / scaling.in_gradients
        return each, [*reused, *fresh]
