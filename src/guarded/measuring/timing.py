"""Time contenders in turns, and compare each with the first, round by round.

Load and clock speed drift by more than the effects that we look for. They drift little within a
round, so the ratio of two times from one round is far steadier than either time.
"""

import contextlib
import dataclasses
import gc
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from guarded.compiler import compilations
from guarded.runtime.control import check

_WARM_UP_STEPS = 3  # CUDA graphs are recorded in the second and replayed from the third
LEAST_ROUNDS = 6  # the fewest samples that give a 95% interval for a median
_ROUNDS_BEFORE_STOPPING = 50
_PRECISE_ENOUGH = 0.002
_BURST_SECONDS = {"cpu": 0.01, "cuda": 0.03}


@dataclasses.dataclass
class Contender:
    name: str
    step: Callable[[], Any]
    before: Callable[[], Any] | None = None  # runs ahead of each step, untimed
    around: Callable[[], Any] = contextlib.nullcontext
    every: int = 1  # it runs in one round of this many


def warm_up(contender: Contender, device: str) -> None:
    for _ in range(_WARM_UP_STEPS if device == "cuda" else 1):
        seconds_per_step(contender, 1, device)


def seconds_per_step(contender: Contender, steps: int, device: str) -> float:
    """Time a burst. On a GPU nothing waits inside it, so the host can run ahead as in training."""
    step = contender.step
    with contender.around():
        if device == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            if contender.before:
                contender.before()
            start.record()
            for _ in range(steps):
                step()
            end.record()
            end.synchronize()
            seconds: float = start.elapsed_time(end) / 1000
        else:
            if contender.before:
                contender.before()
            began = time.perf_counter()
            for _ in range(steps):
                step()
            seconds = time.perf_counter() - began
    check()  # now, so that a fault is not raised in the next contender's turn
    return seconds / steps


def median_with_interval(samples: Sequence[float]) -> list[float]:
    """The median, and the order statistics that enclose it with at least 95% confidence.

    Fewer than six samples cannot give that much; their whole range is returned.
    """
    ordered, count = sorted(samples), len(samples)
    outside, ways, tail = 0, 1, 1
    while True:
        ways = ways * (count - outside) // (outside + 1)
        tail += ways
        if 40 * tail > 2**count:
            return [statistics.median(ordered), ordered[outside], ordered[-1 - outside]]
        outside += 1


def compare(base: dict[int, float], other: dict[int, float]) -> dict[str, Any]:
    """The measures of a contender, from the seconds that it and the base took in each round."""
    return {
        "ms": 1e3 * statistics.median(other.values()),
        "ratio": median_with_interval([other[n] / base[n] for n in other]),
        # Noisier, but a median leaves out work that is done only every so many steps.
        "mean_ratio": sum(other.values()) / sum(base[n] for n in other),
        "added_us": median_with_interval([1e6 * (other[n] - base[n]) for n in other]),
        "pairs": len(other),
    }


def _raise(name: str, error: Exception) -> None:
    raise error


def race(
    contenders: Sequence[Contender],
    seconds: float,
    device: str,
    on_failure: Callable[[str, Exception], None] = _raise,
    on_round: Callable[[int], None] = lambda done: None,
) -> dict[str, dict[str, Any]]:
    """The measures of each contender that did not fail. The first is the base of the ratios.

    It ends after `seconds`, or sooner once every ratio is precise.
    """
    base, times = contenders[0], {c.name: dict[int, float]() for c in contenders}

    @contextlib.contextmanager
    def attempt(contender: Contender) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if contender is base:
                raise
            on_failure(contender.name, error)
            del times[contender.name]

    for contender in contenders:
        with attempt(contender):
            warm_up(contender, device)
    burst = 1
    if base.before is None:
        once = min(seconds_per_step(base, 1, device) for _ in range(3))
        burst = math.ceil(min(_BURST_SECONDS[device], seconds / 100) / once) or 1

    shuffler, graphs = random.Random(0), compilations.graphs()
    with _quick_collections():
        deadline = time.monotonic() + seconds
        for number in itertools.count():
            due = [c for c in contenders if c.name in times and number % c.every == 0]
            for contender in shuffler.sample(due, len(due)):
                with attempt(contender):
                    times[contender.name][number] = seconds_per_step(contender, burst, device)
            on_round(number + 1)
            if number + 1 >= LEAST_ROUNDS and time.monotonic() > deadline:
                break
            if (number + 1) % _ROUNDS_BEFORE_STOPPING == 0:
                timed = (times[c.name] for c in due if c.name in times)
                ratios = [compare(times[base.name], own)["ratio"] for own in timed]
                if all(high - low < 2 * _PRECISE_ENOUGH for _, low, high in ratios):
                    break
    if compilations.graphs() != graphs:
        raise RuntimeError("a graph was compiled while steps were timed")
    return {name: compare(times[base.name], own) for name, own in times.items()}


@contextlib.contextmanager
def _quick_collections() -> Iterator[None]:
    """A full garbage collection would walk all that the compiler has left behind."""
    was_frozen = gc.get_freeze_count()
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
