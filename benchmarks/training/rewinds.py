"""Train each workload without and with rewind, and compare the two."""

import sys
from collections.abc import Sequence

import torch

from benchmarks.training import drift, generative, reinforcement, supervised
from benchmarks.training.loop import Options, Outcome, Workload

PLANTED = {
    "One weight times 2²⁴": supervised.flipped_bit,
    "A NaN in one weight": supervised.nan_weight,
    "40 steps at 100 times the learning rate": supervised.rate_burst,
}
RISING = {
    "A new data mix (held-out loss)": supervised.new_data,
    "A warm restart, GPT (held-out loss)": supervised.warm_restart,
    "A warm restart, ConvNet (held-out loss)": supervised.warm_restart_digits,
    "GAN (sliced Wasserstein distance)": generative.gan,
    "Diffusion (held-out loss)": generative.diffusion,
    "DQN (mean return)": reinforcement.dqn,
    "PPO (mean return)": reinforcement.ppo,
}


def _pair(name: str, run: Workload, seed: int, options: Options, inner: str) -> list[Outcome]:
    print(f"{name}: seed {seed}", file=sys.stderr)
    return [run(seed, {}, inner), run(seed, options, inner)]


def _figure(outcome: Outcome, value: float) -> str:
    if outcome.error is not None:
        return f"NonFiniteError after {len(outcome.losses)} steps"
    return f"{value:#.4g}"


def _rewinds(outcome: Outcome) -> list[str]:
    """Each cell has a figure for each optimizer."""
    optimizers, traces = outcome.optimizers.values(), outcome.traces.values()
    return [
        ", ".join(str(optimizer.stats.rewinds) for optimizer in optimizers),
        ", ".join(f"{optimizer.metrics()['rate_factor']:.3g}" for optimizer in optimizers),
        ", ".join(f"{trace.tests / len(trace.losses):.1%}" for trace in traces),
    ]


_REWIND_COLUMNS = ("Rewinds", "Last rate factor", "Steps spent on tests")


def last_over_best(losses: Sequence[float], unsaved: Sequence[float]) -> float:
    """The last loss over the best that the run without rewind had before it diverged."""
    return float(drift.running_means(losses)[-1] / drift.running_means(unsaved).min())


def incidents(seeds: range, options: Options, inner: str) -> list[list[str]]:
    healthy, rows = {seed: supervised.gpt(seed, {}, inner).quality for seed in seeds}, []

    def add(name: str, seed: int, pair: Sequence[Outcome], ratios: Sequence[float]) -> None:
        rows.append([name, str(seed), *map(_figure, pair, ratios), *_rewinds(pair[1])])

    for name, run in PLANTED.items():
        for seed in seeds:
            pair = _pair(name, run, seed, options, inner)
            add(name, seed, pair, [each.quality / healthy[seed] for each in pair])
    name = "Too high a learning rate"
    for seed in seeds:
        pair = _pair(name, supervised.divergence, seed, options, inner)
        add(name, seed, pair, [each.quality / healthy[seed] for each in pair])
        ratios = [last_over_best(each.losses, pair[0].losses) for each in pair]
        add("The same: last training loss over the best before", seed, pair, ratios)
    return rows


INCIDENT_COLUMNS = ("Incident", "Seed", "Without", "With rewind", *_REWIND_COLUMNS)


def have_same_bits(first: Outcome, second: Outcome) -> bool:
    pairs = zip(first.weights, second.weights, strict=True)
    return all(torch.equal(one.view(torch.int32), other.view(torch.int32)) for one, other in pairs)


def healthy(seeds: range, options: Options, inner: str) -> list[list[str]]:
    rows = []
    for name, run in {"GPT (held-out loss)": supervised.gpt, **RISING}.items():
        for seed in seeds:
            pair = _pair(name, run, seed, options, inner)
            qualities = [_figure(each, each.quality) for each in pair]
            same = "yes" if have_same_bits(*pair) else "no"
            rows.append([name, str(seed), *qualities, same, *_rewinds(pair[1])])
    return rows


HEALTHY_COLUMNS = ("Run", "Seed", "Without", "With rewind", "Same weights", *_REWIND_COLUMNS)
