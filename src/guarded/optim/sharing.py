"""The one all-reduce of a step, which carries the norm, the fault flags and the rank at fault."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from guarded.devices import STREAM_DEVICES, moved, widest_dtype
from guarded.passes.readings import norm_of
from guarded.records.verdict import is_capturing
from guarded.runtime import capture

# What a rank can claim, from weak to strong: that it has bad gradients, that they were born on it,
# and that a bad forward value was born on it. The strongest claim gets the blame.
CLAIMS = 3

# A claim is a power of 4, higher for a stronger one, so the largest survives both SUM and MAX.
# Each float64 has room for this many.
_TICKETS_IN_A_SLOT = 500


def constant(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host numbers on the device, without waiting for the work that is queued there."""
    if is_capturing():  # each replay would copy them again, from memory that is gone by then
        raise capture.needs_warm_up()
    pins = device.type in STREAM_DEVICES
    return moved(torch.tensor(values, dtype=dtype, device="cpu", pin_memory=pins), device)


def collective_device(group: Any, device: torch.device) -> torch.device:
    """A rank with no parameter on an accelerator must still talk through one to NCCL."""
    if device.type != "cpu" or "gloo" in dist.get_backend(group):
        return device
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        return device
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def share(
    norms: Tensor, copies: Sequence[int], p: float, group: Any, extras: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The global norm from the local ones, and `extras` reduced beside it."""
    if not p > 0:
        raise ValueError(f"across ranks, norm_type must be above 0, not {p}")
    if math.isinf(p):
        local = norm_of(norms, p)
        is_nan = local.isnan()  # MAX may drop a NaN, so it travels as a flag
        terms = [local.masked_fill(is_nan, 0), is_nan.to(local.dtype)]
    else:
        local = norm_of(norms * capture.held(_weights(tuple(copies), p, norms.device)), p)
        shrink = 2.0 ** -min(1000, 1000 / p)  # the second term stands in if the first overflows
        terms = [local**p, (local * shrink) ** p]
    message = torch.stack(terms) if extras is None else torch.cat([torch.stack(terms), extras])
    dist.all_reduce(message, dist.ReduceOp.MAX if math.isinf(p) else dist.ReduceOp.SUM, group)
    first, second = message[0], message[1]
    if math.isinf(p):
        return first.masked_fill(second > 0, math.nan), message[2:]
    return torch.where(first.isinf(), second ** (1 / p) / shrink, first ** (1 / p)), message[2:]


def tickets(claims: Tensor, group: Any) -> Tensor:
    """What this rank adds to the message for its `CLAIMS` flags."""
    table = _ticket_table(dist.get_rank(group), dist.get_world_size(group), claims.device)
    return (claims.unsqueeze(1) * capture.held(table)).sum(0)


def winner(slots: Sequence[float], size: int) -> tuple[int, int] | None:
    """The strongest claim in reduced tickets, and the rank in the group that made it."""
    for slot, value in reversed(list(enumerate(slots))):
        if value > 0:
            ticket = slot * _TICKETS_IN_A_SLOT + (math.frexp(value)[1] - 1) // 2
            claim, place = divmod(ticket, size)
            return claim, _place(claim, place, size)
    return None


def _place(claim: int, rank: int, size: int) -> int:
    """Ties go to where a pipeline's values start: the first rank forward, the last backward."""
    return size - 1 - rank if claim == CLAIMS - 1 else rank


@functools.lru_cache(maxsize=16)
def _ticket_table(rank: int, size: int, device: torch.device) -> Tensor:
    table = [[0.0] * math.ceil(CLAIMS * size / _TICKETS_IN_A_SLOT) for _ in range(CLAIMS)]
    for claim, row in enumerate(table):
        slot, power = divmod(claim * size + _place(claim, rank, size), _TICKETS_IN_A_SLOT)
        row[slot] = 4.0**power
    return constant(table, torch.float64, device)


@functools.lru_cache(maxsize=16)
def _weights(copies: tuple[int, ...], p: float, device: torch.device) -> Tensor:
    return constant([count ** (-1 / p) for count in copies], widest_dtype(device), device)
