"""Describe a spike: how far out it was, whose gradients grew, and where in the batch it began."""

import dataclasses
import math
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from guarded.blame import samples
from guarded.blame.finding import Finding, describe
from guarded.fault import Fault
from guarded.health.weights import by_module
from guarded.optim.decisions import Decision, Outcome
from guarded.optim.evidence import weight_gradients
from guarded.optim.layouts import is_sharded
from guarded.optim.rule import HEAD
from guarded.optim.spikes import Spikes
from guarded.ranks import current_rank
from guarded.records.record import Record

USUAL_STEPS = 9  # the last good ones, whose medians are each module's usual norm

_PINNED_STEPS, _PINNED = 4, 1e-4
_MOST_MODULES_SHOWN = 3
_LEAST_SEEN = 1 / 3  # of the norm; if no backward made that much, it was made afterwards
_LEAST_SHARE = 0.01  # of the largest module's norm; a gradient near 0 can grow by any factor


class Sizes(NamedTuple):
    """The part of a good step that is kept to compare a spike with."""

    parameters: list[Tensor]
    row: list[float]
    norms_at: int
    ranks: slice


class _Source(NamedTuple):
    """Where in a step's data a spike began."""

    microbatch: int = 0
    rows: Sequence[int] = ()
    missing: str | None = None  # why the rows could not be looked for


def explain(
    decision: Decision,
    number: int,
    known: dict[int, str],
    good: Sequence[Sizes],
    options: Spikes,
    p: float,
) -> Fault:
    norm, (limit, level, spread, above) = decision.outcome().norm, decision.spike_figures()
    if level:
        size = f"{norm:.3g}, which is {_times(norm / level)} the usual {level:.3g}"
    else:
        size = f"{norm:.3g}, far above what the optimizer's state shows from before the resume"
    if level and spread > 1e-3:
        size += f" and {math.log(norm / level) / spread:.1f} standard deviations out"
    rows = [("norm", f"{size}; the limit was {limit:.3g}")]

    # A parameter that no module is known to hold stands for itself.
    modules = {key: name.rpartition(".")[0] for key, name in known.items() if _is_named(name)}
    owners = {key: modules.get(key) or name for key, name in known.items()}
    now = by_module(decision.parameters, decision.norms(), owners, p)
    before = [by_module(s.parameters, s.row[s.norms_at :], owners, p) for s in good]
    usual = {name: statistics.median([b[name] for b in before] or [0.0]) for name in now}
    large = [name for name in now if now[name] > _LEAST_SHARE * max(now.values())]
    large.sort(key=lambda name: (usual[name] and now[name] / usual[name], now[name]), reverse=True)
    grown = [name for name in large if now[name] > options.min_ratio * usual[name]] or large[:1]
    for name in grown[:_MOST_MODULES_SHOWN]:
        if usual[name]:
            change = f"{_times(now[name] / usual[name])}, from {usual[name]:.3g} to {now[name]:.3g}"
            rows.append(("grew", f"{name}: {change}"))
        else:
            rows.append(("largest", f"{name}: {now[name]:.3g}"))

    if is_sharded(decision.parameters):
        rows.append(("note", "the modules' figures are those of this rank's shards"))

    rank = _rank_at_fault(decision, good)
    if rank is not None:
        whose = "which is this one" if rank == current_rank() else "whose report has the samples"
        rows.append(("rank", f"the gradients grew most on rank {rank}, {whose}"))
    found, note = _Source(), None
    if rank in (None, current_rank()):
        found = _source(decision, good, limit / (level or limit), options.min_ratio)
    if found.missing:
        rows.append(("note", f"the samples are not known: {found.missing}"))
    if above == options.patience > 1:
        note = f"{options.patience} in a row; if the next is as large, it is taken as the new level"
    module = next((modules.get(key) for key, name in owners.items() if [name] == grown[:1]), None)
    finding = Finding("backward", "spike", module=module, rank=rank, seen=rows, note=note)
    fault = describe(finding, number)
    return dataclasses.replace(fault, microbatch=found.microbatch, samples=tuple(found.rows))


def are_clipped(good: Sequence[Sizes]) -> bool:
    """Whether the last steps had all the same norm, though their gradients were not alike."""
    steps = list(good)[-_PINNED_STEPS:]
    totals = [Outcome(*step.row[:HEAD]).norm for step in steps]
    if len(steps) < _PINNED_STEPS or not max(totals) < min(totals) * (1 + _PINNED):
        return False
    parts = zip(*(s.row[s.norms_at :][: len(s.parameters)] for s in steps), strict=False)
    return any(max(norms) - min(norms) > 100 * _PINNED * totals[0] for norms in parts)


def _source(decision: Decision, good: Sequence[Sizes], room: float, least: float) -> _Source:
    """Each backward graph has probed the gradients that it made, before any were added up."""
    entries = decision.entries
    made = {
        run: math.hypot(*(run.read()[index] for index in weight_gradients(run)))
        for entry in entries
        for run in entry.records
        if run.forward is not None and run.vector is not None
    }
    scale = 1.0 if decision.scaling.scale is None else float(decision.scaling.scale)
    found = _Source()
    # One graph whose gradients grew is enough, since the same rows run through all.
    for run in sorted(made, key=lambda run: -made[run]):
        weights, microbatch = list(weight_gradients(run).values()), decision.microbatch_of(run.step)
        norm, growth = _growth(run.forward or run, weights, decision, good)
        if not (growth > least and made[run] > _LEAST_SEEN * norm * scale):
            continue
        if found.missing and microbatch != found.microbatch:
            continue
        if run.kept is not None and run.forward is not None and run.forward.kept is not None:
            return _Source(microbatch, samples.of_spike(run, weights, made[run], growth, room))
        missing = "a captured step keeps no inputs" if decision.captured else "raise replay_bytes"
        found = _Source(microbatch, (), missing)
    return found


def _growth(
    forward: Record, weights: list[int], decision: Decision, good: Sequence[Sizes]
) -> tuple[float, float]:
    """The norm of the step's gradients for these arguments, and how many times the usual one."""
    own = {id(forward.state[index]): "" for index in weights}
    norm = by_module(decision.parameters, decision.norms(), own)[""]
    before = [by_module(step.parameters, step.row[step.norms_at :], own)[""] for step in good]
    if usual := statistics.median(before or [0.0]):
        return norm, norm / usual
    limit, level = decision.spike_figures()[:2]
    return norm, decision.outcome().norm / (level or limit) if weights else 0.0


def _is_named(parameter: str) -> bool:
    return re.fullmatch(r"group\d+\.\d+", parameter) is None


def _rank_at_fault(decision: Decision, good: Sequence[Sizes]) -> int | None:
    """The rank whose own gradients, before any were averaged, grew far more than most ranks'."""
    sizes = decision.verdict.values()[decision.ranks]
    before = [past for step in good if len(past := step.row[step.ranks]) == len(sizes)]
    usual = list(map(statistics.median, zip(*before, strict=True))) or [1.0] * len(sizes)
    growth = [size / past if past else 0.0 for size, past in zip(sizes, usual, strict=True)]
    if not growth or not max(growth) > 1.5 * statistics.median_low(growth):
        return None
    return decision.members[growth.index(max(growth))]


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if 100 <= ratio < 1e9 else f"{ratio:.3g} times"
