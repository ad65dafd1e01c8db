"""Train with and without planted spikes, under each rule, and count what the rule did."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import guarded
from benchmarks.training.tasks import Batch, Task

RULES = ("clipping alone", "mean + 6 sd", "spikes=True")
# A healthy run of the second kind has a batch of two rows every so often, as an epoch's last, and
# a loss with a lazy penalty.
_EPOCH, _SHORT_ROWS, _PENALTY_EVERY, _PENALTY = 45, 2, 16, 20.0
_FACTORS = (10_000, 100, 30, 1000, 50, 255)  # a huge one first, which may hide the next
_PLACES = (0.15, 0.2, 0.4, 0.6, 0.75, 0.9)  # in the run; every second is a pair


@dataclasses.dataclass
class Result:
    steps: int
    planted: dict[int, int]  # the spoilt row, by step
    skipped: set[int]
    named: dict[int, Sequence[int]]
    alerts: list[guarded.Alert]
    loss: float  # on held-out data, at the end
    norms: list[float]


class SixSigma:
    """The usual rule: a norm six standard deviations above the mean of the last 128."""

    def __init__(self) -> None:
        self.norms: collections.deque[float] = collections.deque(maxlen=128)

    def skips(self, parameters: Sequence[Tensor]) -> bool:
        norm, past = float(guarded.grad_norm(parameters)), torch.tensor(list(self.norms))
        self.norms.append(norm)
        return len(past) >= 32 and norm > past.mean() + 6 * past.std()


def plan(steps: int, rows: int, random: torch.Generator) -> dict[int, tuple[int, float]]:
    """The row and the factor of each planted spike, by step."""
    spikes = {}
    for number, (place, factor) in enumerate(zip(_PLACES, _FACTORS, strict=True)):
        start = max(40, int(place * steps)) + int(torch.randint(8, (), generator=random))
        for step in range(start, start + 1 + number % 2):
            spikes[step] = int(torch.randint(rows, (), generator=random)), factor
    return spikes


def learning_rate(step: int, steps: int) -> float:
    """As a share of the peak: a warm-up, then a cosine down to a tenth."""
    return min((step + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * step / steps))


def make_uneven(batch: Batch, step: int) -> Batch:
    if step % _EPOCH == _EPOCH - 1:
        return [part[:_SHORT_ROWS].clone() for part in batch]
    if step % _PENALTY_EVERY == 0:
        batch[2] *= _PENALTY
    return batch


def train(task: Task, rule: str, seed: int, steps: int, kind: str, inner: str) -> Result:
    """Runs with one seed start from the same weights and see the same batches.

    `kind` is "clean", "planted" or "uneven".
    """
    torch.manual_seed(seed)
    data, damage = (torch.Generator().manual_seed(seed + offset) for offset in (0, 1000))
    model: nn.Module = task.model()
    compiled = torch.compile(model, backend=guarded.backend(inner=inner))
    parameters, is_ours = list(model.parameters()), rule == RULES[2]
    optimizer = guarded.protect(
        torch.optim.AdamW(parameters, task.rate, betas=(0.9, 0.95)),
        max_norm=1.0,
        model=model,
        spikes=is_ours,
        health_every=50 if is_ours else None,
    )
    spikes = plan(steps, task.rows, damage) if kind == "planted" else {}
    six_sigma, skipped, named, norms = SixSigma(), set(), {}, []
    for step in range(steps):
        batch = task.batch(data)
        if kind == "uneven":
            batch = make_uneven(batch, step)
        if step in spikes:
            task.spoil(batch, *spikes[step], damage)
        optimizer.param_groups[0]["lr"] = task.rate * learning_rate(step, steps)
        optimizer.zero_grad()
        compiled(*batch).backward()
        if rule == RULES[1] and six_sigma.skips(parameters):
            skipped.add(step)
            continue
        optimizer.step()
        norms.append(optimizer.stats.norm)
        if (fault := optimizer.last_fault) is not None:
            skipped.add(fault.step)
            named[fault.step] = fault.samples
    guarded.check()
    with torch.no_grad():
        loss = float(model(*task.batch(torch.Generator().manual_seed(0), held_out=True)))
    planted = {step: row for step, (row, _) in spikes.items()}
    return Result(steps, planted, skipped, named, optimizer.alerts, loss, norms)


def sizes(planted: Sequence[Result]) -> str:
    ratios = [
        run.norms[step] / statistics.median(run.norms[step - 32 : step])
        for run in planted
        for step in run.planted
    ]
    return f"spikes of {min(ratios):.0f} to {max(ratios):,.0f} times the usual norm"


def spared(uneven: Sequence[Result]) -> list[str]:
    """How many of the short batches were skipped, and how many of the penalties."""
    steps = [(step, step in run.skipped) for run in uneven for step in range(run.steps)]
    short = [skip for step, skip in steps if step % _EPOCH == _EPOCH - 1]
    rest = [(step, skip) for step, skip in steps if step % _EPOCH != _EPOCH - 1]
    large = [skip for step, skip in rest if step % _PENALTY_EVERY == 0]
    others = [skip for step, skip in rest if step % _PENALTY_EVERY]
    return [f"{sum(skips)} of {len(skips):,}" for skips in (short, large, others)]


def summary(rule: str, clean: Sequence[Result], planted: Sequence[Result]) -> list[str]:
    """The cells of one row of the table."""
    runs = [*clean, *planted]
    healthy = sum(run.steps - len(run.planted) for run in runs)
    wrongly = sum(len(run.skipped - run.planted.keys()) for run in runs)
    spikes = [(run, step, row) for run in planted for step, row in run.planted.items()]
    caught = sum(step in run.skipped for run, step, _ in spikes)
    first = sum(tuple(run.named.get(step, ())[:1]) == (row,) for run, step, row in spikes)
    losses = [[run.loss for run in some] for some in (clean, planted)]
    before, after = map(statistics.mean, losses)
    is_ours = rule == RULES[2]
    return [
        f"{wrongly} of {healthy:,}",
        str(sum(len(run.alerts) for run in runs)) if is_ours else "",
        f"{caught} of {len(spikes)}",
        f"{first} of {len(spikes)}" if is_ours else "",
        f"{before:.4f} ± {(max(losses[0]) - min(losses[0])) / 2:.4f}",
        f"{after:.4f} ({after / before - 1:+.1%})",
    ]


COLUMNS = (
    *("Healthy steps skipped", "Alerts", "Spikes skipped", "Row named first"),
    *("Clean loss", "Loss with spikes"),
)
UNEVEN_COLUMNS = ("Short batches skipped", "Penalties skipped", "Other steps skipped")
