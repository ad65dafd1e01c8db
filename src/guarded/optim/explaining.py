"""Find the fault behind a bad step, and the figures that a run log keeps of any step."""

import dataclasses
import math
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from guarded.blame import advice, names
from guarded.blame.faults import blame
from guarded.compiler.frames import uncompiled
from guarded.fault import Fault, kind_of
from guarded.optim import sharing
from guarded.optim.decisions import Decision
from guarded.passes.plan import Role
from guarded.ranks import current_rank
from guarded.records.record import Batch
from guarded.runtime import pending


def explain(decision: Decision, number: int, known: dict[int, str]) -> Fault | None:
    """The fault of a bad step. None for an overflow that is left to the loss scaler."""
    outcome = decision.outcome()
    certain, rows = outcome.certain, []
    if decision.group is not None:
        if not outcome.suspect:
            return None
        claim, place = sharing.winner(decision.tickets(), decision.group.size()) or (0, 0)
        origin = dist.get_global_rank(decision.group, place)
        if not claim:
            unseen = f"{origin} has bad gradients, but no rank's probes saw where they were born"
            return _noted(_unseen(decision, number, known), origin, ("rank", unseen))
        if origin != current_rank():
            row = "rank", f"born on rank {origin}, which has the blame; this is {current_rank()}"
            return Fault("outside", kind_of(outcome.norm), step=number, rank=origin, details=(row,))
        certain, rows = True, [("rank", f"born on rank {origin}, which is this one")]
    steps = list(dict.fromkeys(step for batch in decision.batches for step in batch.steps()))
    for batch in decision.batches:
        if (sink := batch.first_sink()) is not None:
            fault = blame(batch, *sink) if certain else pending.forward_fault(batch, sink)
            if fault is not None:
                microbatch = steps.index(sink[0].step) if sink[0].step in steps else 0
                fault = dataclasses.replace(fault, step=number, microbatch=microbatch)
                return pending.recorded(batch, sink, _noted(fault, fault.rank, *rows))
    return _noted(_unseen(decision, number, known), current_rank(), *rows) if certain else None


def parameter_names(
    optimizer: Optimizer, model: nn.Module | None, batches: Sequence[Batch]
) -> dict[int, str]:
    """By id. Where no model is in sight, a parameter is named by its place in the optimizer."""
    known = {
        id(parameter): group["param_names"][i] if "param_names" in group else f"group{g}.{i}"
        for g, group in enumerate(optimizer.param_groups)
        for i, parameter in enumerate(group["params"])
    }
    roots = [root for batch in batches for run in batch.runs for root in names.roots(run)[::-1]]
    for root in dict.fromkeys([*roots, *([] if model is None else [model])]):
        if isinstance(root, nn.parallel.DistributedDataParallel):
            root = root.module
        known.update((id(p), name) for name, p in uncompiled(root).named_parameters())
    return {key: names.plain(name) for key, name in known.items()}


def modules_of(parameters: Sequence[Tensor], known: dict[int, str]) -> dict[int, str]:
    return {id(p): known[id(p)].rpartition(".")[0] or known[id(p)] for p in parameters}


def mean_loss(batches: Sequence[Batch]) -> float | None:
    """Over the micro-batches, of the last loss that was probed in each."""
    losses = {
        run.step: run.verdict.values()[index]
        for batch in batches
        for run in batch.runs
        if run.losses and run.verdict is not None
        for index, probe in enumerate(run.program.probes)
        if probe.role is Role.RESULT and probe.subject == run.losses[0]
    }
    return sum(losses.values()) / len(losses) if losses else None


def _unseen(decision: Decision, number: int, known: dict[int, str]) -> Fault:
    pairs = zip(decision.parameters, decision.norms(), strict=True)
    bad = [known.get(id(p), "a parameter") for p, norm in pairs if not math.isfinite(norm)]
    why = (
        "no probe saw it, so it was born in eager code or written after the backward; "
        "guarded.detect_anomaly() looks inside eager code"
    )
    rows = (
        *([("reached", advice.gradients_reached(bad[0], len(bad)))] if bad else []),
        ("why", why),
    )
    # A bad step with a finite norm has a loss that is Inf, as a rule: a NaN would spread.
    kind = kind_of(decision.outcome().norm)
    return Fault("outside", kind, tensor=bad[0] if bad else None, step=number, details=rows)


def _noted(fault: Fault, rank: int, *rows: tuple[str, str]) -> Fault:
    return dataclasses.replace(fault, rank=rank, details=(*fault.details, *rows))
