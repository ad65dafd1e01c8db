"""Find the fault behind a bad step, and the figures that a run log keeps of any step."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.blame import advice, names, samples
from guarded.blame.eager.closer import look_closer_at_gradients
from guarded.blame.faults import blame
from guarded.blame.finding import Finding, describe, with_rows
from guarded.blame.marks import codes_of
from guarded.compiler.frames import uncompiled
from guarded.fault import Fault, kind_of
from guarded.optim import hazards, sharing
from guarded.optim.decisions import Decision
from guarded.passes.plan import Role
from guarded.passes.readings import stored
from guarded.ranks import current_rank
from guarded.records.entry import Entry
from guarded.runtime import judging, lookout

_JOINED = "under Join the ranks share only gradients; the rank on which it was born has the blame"


def explain(
    decision: Decision, number: int, known: dict[int, str], protected: frozenset[int]
) -> Fault | None:
    """The fault of a bad step. None for an overflow that is left to the loss scaler."""
    outcome, entries = decision.outcome(), decision.taken.entries
    certain, rows = outcome.certain, []
    pairs = zip(decision.parameters, decision.norms(), strict=True)
    bad = [id(parameter) for parameter, norm in pairs if not math.isfinite(norm)]
    unseen = _unseen([known.get(key, "a parameter") for key in bad], outcome.norm)
    if certain and (foreseen := _foreseen(decision, known)) is not None:
        unseen = foreseen
    elif decision.joins:
        unseen = dataclasses.replace(unseen, why=_JOINED)
    if decision.group is not None:
        if not outcome.suspect:
            return None
        claim, place = sharing.winner(decision.tickets(), decision.group.size()) or (0, 0)
        origin = dist.get_global_rank(decision.group, place)
        if not claim:
            row = f"{origin} has bad gradients, but no rank's probes saw where they were born"
            return with_rows(
                describe(dataclasses.replace(unseen, rank=origin), number), ("rank", row)
            )
        if origin != current_rank():
            row = f"born on rank {origin}, which has the blame; this is {current_rank()}"
            note = "only that rank knows whether it was a NaN or an Inf"
            found = Finding("outside", unseen.kind, rank=origin, seen=[("rank", row)])
            return describe(found if bad else dataclasses.replace(found, note=note), number)
        certain, rows = True, [("rank", f"born on rank {origin}, which is this one")]
    steps = sorted({*decision.taken.retired, *(s.number for e in entries for s in e.steps)})
    for entry in entries:
        entry.spoilt, entry.late = entry.spoilt.union(bad), True
        entry.protected |= protected
        if (sink := entry.first_sink()) is not None:
            fault = blame(entry, sink) if certain else judging.forward_fault(entry, sink)
            if fault is not None:
                microbatch = steps.index(fault.step) if fault.step in steps else 0
                fault = dataclasses.replace(fault, step=number, microbatch=microbatch)
                if fault.phase == "outside" and not entry.backward and not fault.samples:
                    runs = (r for e in entries for r in e.records if r.step is sink[0].step)
                    fault = dataclasses.replace(fault, samples=samples.behind_a_loss(runs))
                return judging.recorded(entry, sink, with_rows(fault, *rows))
    if not certain:
        return None
    if unseen.phase == "outside" and not decision.joins:
        unseen = look_closer_at_gradients(unseen, entries, decision.parameters, known)
    fault = with_rows(describe(unseen, number), *rows)
    # A single one was most likely written to `.grad`, where no watch would see it.
    is_open = entries and fault.phase == "outside" and not fault.exact
    return lookout.start(entries[-1], fault, nth=2) if is_open else fault


def parameter_names(
    optimizer: Optimizer, model: nn.Module | None, called: Sequence[Any]
) -> dict[int, str]:
    """By id. Where no model is in sight, a parameter is named by its place in the optimizer."""
    known = {
        id(parameter): group["param_names"][i] if "param_names" in group else f"group{g}.{i}"
        for g, group in enumerate(optimizer.param_groups)
        for i, parameter in enumerate(group["params"])
    }
    roots = [root for reference in dict.fromkeys(called) for root in names.models(reference)[::-1]]
    for root in dict.fromkeys([*roots, *([] if model is None else [model])]):
        if isinstance(root, nn.parallel.DistributedDataParallel):
            root = root.module
        known.update((id(p), name) for name, p in uncompiled(root).named_parameters())
    return {key: names.plain(name) for key, name in known.items()}


def modules_of(parameters: Sequence[Tensor], known: dict[int, str]) -> dict[int, str]:
    return {id(p): known[id(p)].rpartition(".")[0] or known[id(p)] for p in parameters}


def mean_loss(entries: Sequence[Entry], divided: bool) -> float | None:
    """Over the micro-batches, of the last loss probed in each, which a trainer has `divided`."""
    losses = {
        run.step: run.readings.read()[index]
        for entry in entries
        for run in entry.records
        if run.losses and run.readings is not None
        for index, probe in enumerate(run.program.probes)
        if probe.role is Role.RESULT and probe.subject == run.losses[0]
    }
    return sum(losses.values()) / (1 if divided else len(losses)) if losses else None


def _foreseen(decision: Decision, known: dict[int, str]) -> Finding | None:
    """The fault of a step that was skipped because its update would have overflowed."""
    pairs = zip(decision.norms(), decision.parameters, strict=True)
    norm, largest = max(pairs, key=lambda pair: pair[0], default=(0.0, None))
    name, scale, total = (
        known.get(id(largest), "a parameter"),
        decision.scaling.scale,
        decision.outcome().norm,
    )
    if scale is not None and float(scale) < hazards.LEAST_SCALE:
        return hazards.scale_has_decayed(name, float(scale))
    if decision.norm_limit is not None and decision.norm_limit < total < math.inf:
        return hazards.too_large(name, norm)
    return None


def statistics_left_spoilt(entries: Sequence[Entry]) -> str | None:
    """Eager normalisation layers are taken back only if `protect` was given their model."""
    roots = {root: None for entry in entries for run in entry.records for root in names.roots(run)}
    for name, buffer in (pair for root in roots for pair in root.named_buffers()):
        if name.endswith(("running_mean", "running_var")) and codes_of(stored(buffer)) is not None:
            return (
                f"`{names.plain(name)}` is not finite; pass model= to protect, and skips restore it"
            )
    return None


def _unseen(bad: list[str], norm: float) -> Finding:
    why = (
        "no probe saw it, so it was born in eager code or written after the backward; "
        "guarded.detect_anomaly() looks inside eager code"
    )
    reached = advice.gradients_reached(bad[0], len(bad)) if bad else None
    # A bad step with a finite norm has a loss that is Inf, as a rule: a NaN would spread.
    return Finding("outside", kind_of(norm), tensor=next(iter(bad), None), reached=reached, why=why)
