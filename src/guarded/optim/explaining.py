"""Find the fault behind a bad step, and the figures that a run log keeps of any step."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.blame import advice, names, samples
from guarded.blame.eager.closer import look_closer_at_gradients
from guarded.blame.faults import blame
from guarded.blame.finding import Finding, describe, with_rows
from guarded.compiler.frames import uncompiled
from guarded.fault import Fault, kind_of
from guarded.optim import arguments, hazards, sharing
from guarded.optim.arguments import Seen
from guarded.optim.decisions import Decision
from guarded.passes.plan import Role
from guarded.ranks import current_rank
from guarded.records.entry import Entry
from guarded.records.record import Record, Step
from guarded.runtime import judging, lookout
from guarded.state.snapshot import Overwritten, Spoilt

SPOILT_SINCE = (
    "it was finite after the last good step, so it is a batch or a write since then that has "
    "spoilt it; the skip has put it back"
)
_JOINED = "under Join the ranks share only gradients; the rank on which it was born has the blame"


def explain(
    decision: Decision,
    number: int,
    known: dict[int, str],
    healthy: Sequence[Seen],
) -> Fault | None:
    """The fault of a bad step. None for an overflow that is left to the loss scaler."""
    is_recalled = decision.outcome().suspect and not decision.captured
    with ((is_recalled and decision.overwritten) or Overwritten()).recalled():
        fault = _explain(decision, number, known, healthy)
    buffer = _spoilt_buffer(decision)
    if fault is None or fault.exact or buffer is None or fault.tensor == buffer.tensor:
        return fault
    note = f"`{buffer.tensor}` was spoilt too since the last good step; the skip has put it back"
    return with_rows(fault, ("note", note))


def _explain(
    decision: Decision, number: int, known: dict[int, str], healthy: Sequence[Seen]
) -> Fault | None:
    outcome, entries = decision.outcome(), decision.entries
    certain, rows = outcome.certain, []
    fault: Fault | None
    pairs = zip(decision.parameters, decision.norms(), strict=True)
    bad = [id(parameter) for parameter, norm in pairs if not math.isfinite(norm)]
    unseen = _unseen([known.get(key, "a parameter") for key in bad], outcome.norm)
    if certain and (foreseen := _foreseen(decision, known)) is not None:
        unseen = foreseen
    elif decision.joins:
        unseen = dataclasses.replace(unseen, why=_JOINED)
    buffer = None if bad else _spoilt_buffer(decision)
    unseen = buffer or unseen
    if decision.members:
        if not outcome.suspect:
            return None
        claim, place = sharing.winner(decision.tickets(), len(decision.members)) or (0, 0)
        origin = decision.members[place]
        if not claim:
            row = f"{origin} has bad gradients, but no rank's probes saw where they were born"
            if math.isfinite(outcome.norm):
                row = f"{origin} has a buffer that is not finite"
            return with_rows(
                describe(dataclasses.replace(unseen, rank=origin), number), ("rank", row)
            )
        if origin != current_rank():
            row = f"born on rank {origin}, which has the blame; this is {current_rank()}"
            note = "only that rank knows whether it was a NaN or an Inf"
            found = Finding("outside", unseen.kind, rank=origin, seen=[("rank", row)])
            return describe(found if bad else dataclasses.replace(found, note=note), number)
        certain, rows = True, [("rank", f"born on rank {origin}, which is this one")]
    bad_input = arguments.bad_input(decision.eager_calls, healthy) if outcome.suspect else None
    for entry in entries:
        entry.spoilt, entry.late = entry.spoilt.union(bad), True
        if (sink := entry.first_sink()) is not None:
            fault = blame(entry, sink) if certain else judging.forward_fault(entry, sink)
            if fault is not None and not (bad_input and fault.phase == "outside"):
                microbatch = decision.microbatch_of(sink[0].step)
                fault = dataclasses.replace(fault, step=number, microbatch=microbatch)
                if fault.phase == "outside" and sink[0].losses and not fault.samples:
                    runs = (r for e in entries for r in e.records if r.step is sink[0].step)
                    fault = dataclasses.replace(fault, samples=samples.behind_a_loss(runs))
                return judging.recorded(entry, sink, with_rows(fault, *rows))
    if bad_input:
        microbatch, found = bad_input
        fault = describe(dataclasses.replace(found, reached=unseen.reached), number)
        return with_rows(dataclasses.replace(fault, microbatch=microbatch), *rows)
    if not certain:
        return None
    if buffer is not None:
        return with_rows(describe(buffer, number), *rows)
    if unseen.phase == "outside" and not decision.joins:
        unseen = look_closer_at_gradients(unseen, entries, decision.parameters, known)
    fault = with_rows(describe(unseen, number), *rows)
    # A single one was most likely written to `.grad`, where no watch would see it.
    is_open = entries and fault.phase == "outside" and not fault.exact
    return lookout.start(entries[-1], fault, nth=2) if is_open else fault


def may_be_the_weights(decision: Decision, fault: Fault) -> bool:
    """False if the data or a loss scale is to blame, and if only another rank can know."""
    if decision.members and fault.rank != current_rank():
        claim, _ = sharing.winner(decision.tickets(), len(decision.members)) or (0, 0)
        return not claim
    scale = decision.scaling.scale
    has_decayed = scale is not None and float(scale) < hazards.LEAST_SCALE
    return not (fault.phase == "input" or fault.samples or has_decayed)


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


def losses_of(entries: Sequence[Entry]) -> list[tuple[Record, int]]:
    """The probes of the losses that were trained on, if each micro-batch has one that is known."""
    losses: dict[Step, tuple[Record, int]] = {
        run.step: (run, index)
        for entry in entries
        for run in entry.around
        if run.trained_on is not None
        for index, probe in enumerate(run.program.probes)
        if probe.role is Role.RESULT and probe.subject == run.trained_on
    }
    if any(losses.keys().isdisjoint(run.step for run in entry.around) for entry in entries):
        return []
    return [(run, index) for run, index in losses.values() if not run.is_a_term]


def mean_loss(entries: Sequence[Entry], divided: bool) -> float | None:
    """A trainer may have `divided` the losses by their number already."""
    losses = [run.read()[index] for run, index in losses_of(entries)]
    return sum(losses) / (1 if divided else len(losses)) if losses else None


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


def _spoilt_buffer(decision: Decision) -> Finding | None:
    """The fault of a step whose gradients are finite, if a buffer took in a NaN or an Inf."""
    if not (found := next(filter(None, map(Spoilt.culprit, decision.spoilt)), None)):
        return None
    slot, value = found
    module, reached = slot.path.rpartition(".")[0] or None, f"the buffer {slot.path}"
    return Finding(
        "outside", kind_of(value), None, module, tensor=slot.path, reached=reached, why=SPOILT_SINCE
    )


def _unseen(bad: list[str], norm: float) -> Finding:
    why = (
        "no probe saw it, so it was born in eager code or written after the backward; "
        "guarded.detect_anomaly() looks inside eager code"
    )
    reached = advice.gradients_reached(bad[0], len(bad)) if bad else None
    # A bad step with a finite norm has a loss that is Inf, as a rule: a NaN would spread.
    return Finding("outside", kind_of(norm), tensor=next(iter(bad), None), reached=reached, why=why)
