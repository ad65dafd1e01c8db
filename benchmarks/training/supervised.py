"""Runs of the GPT and the ConvNet: healthy, with an incident, and healthy with a rising loss."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.training import drift
from benchmarks.training.loop import Loop, workload
from benchmarks.training.spikes import learning_rate
from benchmarks.training.tasks import Code, Digits, Task, Text

STEPS = 500
_TEXT, _CODE, _DIGITS = Text(), Code(), Digits()
_BURST_STEPS, _BURST_FACTOR = 40, 100


def _held_out_loss(task: Task, model: nn.Module) -> Callable[[], float]:
    return lambda: float(model(*task.batch(torch.Generator().manual_seed(0), held_out=True)))


def _train(
    loop: Loop,
    task: Task,
    rate: Callable[[int], float] = lambda step: learning_rate(step, STEPS),
    damage: Callable[[Tensor], object] | None = None,
) -> Callable[[], float]:
    """`rate` is a share of the task's own. `damage` gets one weight, at the planted step."""
    model = task.model()
    compiled = loop.compile(model)
    bare = torch.optim.AdamW(model.parameters(), task.rate, betas=(0.9, 0.95), weight_decay=0.0)
    optimizer = loop.protect(bare, model)
    for step in range(STEPS):
        if damage is not None and step == loop.planted_at:
            damage(_one_weight(model, loop.seed))
        optimizer.param_groups[0]["lr"] = task.rate * rate(step)
        loop.step(optimizer, compiled(*task.batch(loop.random)))
    return _held_out_loss(task, model)


def _one_weight(model: nn.Module, seed: int) -> Tensor:
    """A view of one number in a matrix that writes to the residual stream."""
    weights = model.net.blocks[seed % 2].down.weight.detach().view(-1)
    return weights[
        int(torch.randint(len(weights), (), generator=torch.Generator().manual_seed(seed)))
    ]


@workload
def gpt(loop: Loop) -> Callable[[], float]:
    return _train(loop, _TEXT)


@workload
def digits(loop: Loop) -> Callable[[], float]:
    return _train(loop, _DIGITS)


@workload
def flipped_bit(loop: Loop) -> Callable[[], float]:
    loop.plant(200)
    return _train(loop, _TEXT, damage=lambda weight: weight.mul_(2**24))


@workload
def nan_weight(loop: Loop) -> Callable[[], float]:
    loop.plant(200)
    return _train(loop, _TEXT, damage=lambda weight: weight.fill_(math.nan))


@workload
def rate_burst(loop: Loop) -> Callable[[], float]:
    start = loop.plant(200)

    def rate(step: int) -> float:
        factor = _BURST_FACTOR if start <= step < start + _BURST_STEPS else 1
        return factor * learning_rate(step, STEPS)

    return _train(loop, _TEXT, rate)


@workload
def divergence(loop: Loop) -> Callable[[], float]:
    return _train(loop, _TEXT, lambda step: drift.rising_rate(step, STEPS) / _TEXT.rate)


@workload
def new_data(loop: Loop) -> Callable[[], float]:
    """Prose, and from the middle on source code. It is judged on held-out code."""
    steps, start, model = 800, loop.plant(375), _TEXT.model()
    compiled = loop.compile(model)
    bare = torch.optim.AdamW(model.parameters(), _TEXT.rate, betas=(0.9, 0.95))
    optimizer = loop.protect(bare, model)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _TEXT.rate * learning_rate(step, steps)
        task = _TEXT if step < start else _CODE
        loop.step(optimizer, compiled(*task.batch(loop.random)))
    return _held_out_loss(_CODE, model)


def _restart(loop: Loop, task: Task, rate: float) -> Callable[[], float]:
    """Two cosine cycles. `rate` is high enough for the restart to cost some loss."""
    cycle, model = 400, task.model()
    loop.planted_at, compiled = cycle, loop.compile(model)
    optimizer = loop.protect(torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95)), model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, cycle)
    for _ in range(2 * cycle):
        loop.step(optimizer, compiled(*task.batch(loop.random)))
        schedule.step()
    return _held_out_loss(task, model)


@workload
def warm_restart(loop: Loop) -> Callable[[], float]:
    return _restart(loop, _TEXT, 2e-2)


@workload
def warm_restart_digits(loop: Loop) -> Callable[[], float]:
    return _restart(loop, _DIGITS, 2e-2)
