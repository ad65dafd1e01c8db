"""Steps that are all host work, with verdicts that come late, as on a GPU with short kernels."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import guarded
from benchmarks import models
from benchmarks.job import Job, Line
from benchmarks.variants import compiler, verify
from benchmarks.workloads import Workload
from guarded.measuring import timing


class Setup(NamedTuple):
    by_blocks: bool  # each block is compiled by itself
    updates: bool  # the step clips, and the optimizer steps


WORKLOADS = {
    "12 blocks, guard": Setup(by_blocks=True, updates=False),
    "12 blocks, protected": Setup(by_blocks=True, updates=True),
    "one graph, guard": Setup(by_blocks=False, updates=False),
    "one graph, protected": Setup(by_blocks=False, updates=True),
}
VARIANTS = ("plain", "standard")

_LATE_BY = 2  # steps
_UNTIMED_ROUNDS = 40


def run(job: Job, line: Line) -> None:
    torch.set_num_threads(1)
    _, plain, _ = _build(job, level=None)
    workload, step, optimizer = _build(job, level="standard")
    steps = {"plain": plain, "standard": step}
    for name in VARIANTS:
        timing.warm_up(timing.Contender(name, steps[name]), job.device)
    times = _take_turns(steps, line.await_turn())
    for name in VARIANTS:
        line.report(name, **timing.compare(times["plain"], times[name]))
    with line.attempt("standard"):
        if WORKLOADS[job.workload].updates:
            with workload.poisoned():
                step()
            guarded.check()
            if optimizer.stats.skipped != 1:
                raise RuntimeError("it must skip a planted NaN, and no other step")
        else:
            verify("standard", step, workload)
        line.report("standard", verified=True)


def _build(job: Job, level: str | None) -> tuple[Workload, Callable[[], None], Any]:
    by_blocks, updates = WORKLOADS[job.workload]
    torch.manual_seed(0)
    model = nn.Sequential(*(models.FeedForward(16) for _ in range(12 if by_blocks else 2)))
    batch = torch.randn(8, 16)
    for block in model if by_blocks else ():
        block.compile(**compiler(job, level))
    call = model if by_blocks else torch.compile(model, **compiler(job, level))
    optimizer: Any = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    if updates and level:
        optimizer = guarded.protect(optimizer, max_norm=1.0, model=model)

    def step() -> None:
        optimizer.zero_grad()
        call(batch).square().mean().backward()
        if updates and not level:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        if updates:
            optimizer.step()

    return Workload(model, batch), step, optimizer


def _take_turns(
    steps: dict[str, Callable[[], None]], seconds: float
) -> dict[str, dict[int, float]]:
    """The seconds of each step, by round.

    `timing.race` would read the waiting verdicts between bursts, and so leave that cost out.
    """
    times: dict[str, dict[int, float]] = {name: {} for name in steps}
    order, number, deadline = list(steps), -_UNTIMED_ROUNDS, time.monotonic() + seconds
    with guarded.testing.held_back(_LATE_BY) as clock:
        while number < timing.LEAST_ROUNDS or time.monotonic() < deadline:
            for name in order:
                began = time.perf_counter()
                steps[name]()
                if number >= 0:
                    times[name][number] = time.perf_counter() - began
            clock.tick()
            order.reverse()
            number += 1
    guarded.check()
    return times
