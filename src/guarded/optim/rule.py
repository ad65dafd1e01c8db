"""The rule of a step: from its readings to its skip and its divisor.

It reads no Python state and no tensor's value, so it can be captured. On a GPU each operator is a
launch that costs more than its arithmetic, so the common case is written with as few as possible.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guarded.devices import LAZY_DEVICES
from guarded.optim import sharing, spikes
from guarded.optim.clipping import excess, is_non_finite
from guarded.optim.evidence import COUNTED, Flag, Table
from guarded.optim.hazards import LEAST_SCALE
from guarded.records.history import PATIENCE
from guarded.records.verdict import joined
from guarded.runtime import norms

HEAD = COUNTED + 2  # a row starts with the counts, the clip's divisor and the norm


class Scaling(NamedTuple):
    """What is known of a loss scale in one step."""

    assumed: bool = False
    in_gradients: Tensor | None = None  # the scale, if they have not been unscaled
    scale: Tensor | None = None
    found_inf: Tensor | None = None  # the scaler's own finding


class Terms(NamedTuple):
    max_norm: float | Tensor | None
    norm_type: float
    narrow: bool  # no gradient is wider than float32
    scaling: Scaling
    norm_limit: float | None = None  # past it, the squares in the optimizer's state overflow
    faults_told: Tensor | None = None  # steps are held until the host has raised all faults
    group: Any = None
    copies: Sequence[int] = ()  # of each gradient in that group
    clipped_by: Tensor | None = None  # what the user's own clipping has divided the gradients by
    spoilt: Sequence[Tensor] = ()  # flags: a buffer that no probe looks after is no longer finite
    spike_rule: spikes.SpikeRule | None = None
    renews: bool = False  # the limit for spikes
    shortness: float = 1.0  # how many times shorter this rank's batch is than usual
    # After a resume with no history of norms: this rank's share of the usual norm's square.
    usual_square: Tensor | None = None
    rate: Sequence[Tensor] = ()  # the learning rate, if it is on the device
    notes: Sequence[Tensor] = ()  # for rewinding; with several ranks they are reduced
    is_test: Tensor | None = None  # a flag: update nothing, though the step is not skipped


class Ruling(NamedTuple):
    counts: Tensor
    skip: Tensor  # exactly 0 or 1
    divisor: Tensor | None  # for the gradients; it means nothing if the step is skipped
    # The head, the norm on this rank, the readings, each norm, any rate and notes, and the ranks'
    # tickets. With the spike rule, then the size of each rank's own gradients, and its figures.
    row: Tensor
    history: spikes.SpikeHistory | None


def decide(
    counts: Tensor,
    history: spikes.SpikeHistory | None,
    each: Tensor,
    readings: Sequence[Tensor],
    table: Table,
    terms: Terms,
) -> Ruling:
    """`each` holds the norm of each gradient."""
    if terms.clipped_by is not None:
        each = each * terms.clipped_by
    total = local = norms.total_of(each, terms.norm_type, terms.narrow)
    values = joined([local, *readings], local.device)
    products = values * table.gains
    shown = (products != products) * table.levels
    flags = shown.max(1).values if local.device.type in LAZY_DEVICES else shown.amax(1)
    shared, scaling = terms.notes, terms.scaling
    shortness: Tensor | float = terms.shortness
    usual_square = terms.usual_square
    if terms.group is not None:
        flags, times = flags[:COUNTED], flags
    if scaling.found_inf is not None:
        flags = torch.maximum(flags, scaling.found_inf.clamp(max=1) * table.stop)
    if scaling.assumed:
        incurable = counts[Flag.IN_A_ROW] >= PATIENCE
        if scaling.scale is not None:
            incurable = incurable & (scaling.scale <= 1)
        flags = torch.maximum(flags, incurable * table.certain)
    # In these two cases the update itself would overflow.
    if terms.norm_limit is not None:
        huge = local > terms.norm_limit
        huge = huge & (local < math.inf) if scaling.assumed else huge  # an Inf is the scaler's
        flags = torch.maximum(flags, huge * table.fault)
    if scaling.scale is not None:
        flags = torch.maximum(flags, (scaling.scale < LEAST_SCALE) * table.fault)
    for is_spoilt in terms.spoilt:
        flags = torch.maximum(flags, is_spoilt * table.fault)
    if terms.faults_told is not None:
        flags = torch.maximum(flags, (counts[Flag.FAULTS] > terms.faults_told) * table.hold)
    if terms.is_test is not None:
        flags = torch.maximum(flags, terms.is_test * table.test)
    if terms.group is not None:
        made = times[Flag.OWN] > times[Flag.RECEIVED]
        is_bad = functools.reduce(torch.logical_or, terms.spoilt, is_non_finite(local[0]))
        signs = torch.stack([is_bad, made, made & (times[Flag.FORWARD] > 0)])
        sizes = [table.slots[0].index_add(0, table.slots[1], values)] if table.slots else []
        message = [flags, *terms.notes, sharing.tickets(signs, terms.group), *sizes]
        if terms.spike_rule is not None:  # every rank must come to the same limit
            zero, ranks = terms.spike_rule.zero, terms.group.size()
            more = (shortness - 1) / (1 if math.isinf(terms.norm_type) else ranks)
            message += [
                zero + more if more else zero,
                zero if usual_square is None else usual_square,
            ]
        extras = torch.cat(message)
        total, extras = sharing.share(each, terms.copies, terms.norm_type, terms.group, extras)
        if terms.spike_rule is not None:
            extras, shortness, usual_square = extras[:-2], extras[-2:-1] + 1, extras[-1:]
        total, flags, shared = total[None], extras[:COUNTED].clamp(max=1), [extras[COUNTED:]]
    if scaling.assumed:  # a step that is not bad is not suspect either
        flags = flags * torch.maximum(1 - table.certain, flags[Flag.IN_A_ROW])
    figures: Sequence[Tensor] = ()
    if terms.spike_rule is not None and history is not None:
        steps = counts[Flag.STEPS] if terms.renews else None
        if terms.usual_square is not None and usual_square is not None:
            max_norm = math.inf if terms.max_norm is None else terms.max_norm
            max_norm = max_norm if terms.clipped_by is None else 0.0
            history = terms.spike_rule.resumed(history, usual_square.sqrt(), max_norm)
        skipping, history, figures = terms.spike_rule.judge(history, total, steps, shortness)
        flags = torch.maximum(flags, skipping)

    # Each count adds its flag. A count of steps in a row also goes back to 0 when its flag is 0.
    counts = torch.addcmul(flags, counts, torch.maximum(table.totals, flags))
    over, divisor = table.one, scaling.in_gradients
    if terms.max_norm is not None:
        left = total if terms.clipped_by is None else total / terms.clipped_by
        over = excess(left, terms.max_norm)
        divisor = over if divisor is None else over * divisor
    if terms.clipped_by is not None:
        over = over * terms.clipped_by
    row = torch.cat([counts, over, total, values, each, *terms.rate, *shared, *figures])
    return Ruling(counts, flags[Flag.SKIP], divisor, row, history)
