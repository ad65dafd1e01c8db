"""What the spike rule must spare: a short batch, and a large step that comes back regularly."""

import math
import random
import warnings

import pytest
import torch
from support import compiled
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import guarded


def skipped(optimizer, step, inputs):
    counts = [int(optimizer.device_stats.skipped)]
    for value in inputs:
        optimizer.zero_grad()
        step(value)
        optimizer.step()
        counts.append(int(optimizer.device_stats.skipped))
    guarded.check()
    return [i for i in range(len(counts) - 1) if counts[i + 1] > counts[i]]


def of_norms(norms, optimizer=None):
    optimizer = optimizer or guarded.protect(
        torch.optim.SGD([nn.Parameter(torch.zeros(1))]), spikes=True
    )
    (weight,) = optimizer.param_groups[0]["params"]
    return skipped(
        optimizer, lambda norm: setattr(weight, "grad", torch.tensor([float(norm)])), norms
    )


def with_a_penalty(steps, period, size, start=40, seed=0):
    draw = random.Random(seed)
    sizes = (size if step >= start and step % period == 1 else 1 for step in range(steps))
    return [s * math.exp(draw.gauss(0, 0.1 if s == 1 else 0.3)) for s in sizes]


@pytest.mark.parametrize("period", [6, 7, 8, 16, 37, 100, 512])
@pytest.mark.parametrize("size", [2.5, 30, 1e4])
def test_a_regular_large_step_is_skipped_at_most_three_times(period, size):
    norms = with_a_penalty(max(300, 6 * period), period, size, seed=period)
    assert len(of_norms(norms)) <= 3


def test_spikes_between_its_turns_and_far_above_it_are_still_skipped(delivery):
    norms = with_a_penalty(300, 16, 30)
    norms[150], norms[161], norms[177], norms[209], norms[225] = 30, 1e4, 1e4, math.nan, 30
    assert of_norms(norms) == [49, 65, 81, 150, 161, 177, 209]


@pytest.mark.parametrize("at", [96, 97, 100])
def test_its_turns_are_known_after_a_resume(at):
    norms = with_a_penalty(200, 16, 30)
    old, new = (
        guarded.protect(torch.optim.SGD([nn.Parameter(torch.zeros(1))]), spikes=True) for _ in "ab"
    )
    assert len(of_norms(norms[:at], old)) == 3
    new.load_state_dict(old.state_dict())
    assert of_norms(norms[at:], new) == []


class Regression(nn.Linear):
    def __init__(self):
        super().__init__(64, 16)

    def forward(self, x, y):
        return (super().forward(x) - y).square().mean()


@pytest.mark.parametrize("how", ["eager", "compiled", "time first", "micro-batches"])
def test_a_short_batch_is_never_skipped_but_a_spike_in_one_is(how, delivery):
    model = Regression()
    forward = model if how == "eager" else compiled(model)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), spikes=True)

    def step(batch):
        rows, scale = batch
        for size in (128, rows) if how == "micro-batches" else (rows,):
            shape = (2, size) if how == "time first" else (size,)
            forward(torch.randn(*shape, 64), scale * torch.randn(*shape, 16)).backward()

    batches = [(128, 1)] * 70
    batches[40], batches[47], batches[59], batches[63] = (2, 1), (16, 1), (2, 1e4), (128, 30)
    assert skipped(optimizer, step, batches) == [59, 63]


def test_the_hook_that_sees_eager_batches_does_not_disturb_a_later_compile():
    model = Regression()
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), spikes=True)
    batch = torch.ones(2, 64), torch.ones(2, 16)
    skipped(optimizer, lambda _: model(*batch).backward(), range(2))
    with warnings.catch_warnings(record=True) as said, torch.no_grad():
        warnings.simplefilter("always")
        torch.compile(model, backend="eager")(*batch)
    assert not [warning for warning in said if "global hooks" in str(warning.message)]


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (torch.optim.AdamW, 60),
        (torch.optim.RMSprop, 60),
        (torch.optim.Adagrad, 60),
        (lambda weights: torch.optim.SGD(weights, momentum=0.9), 0),  # it does not count
    ],
)
@pytest.mark.parametrize("max_norm", [None, 0.01])
def test_after_the_checkpoint_helpers_steps_go_on_and_a_huge_spike_is_caught(
    make, steps, max_norm, delivery
):
    model = Regression()

    def step(scale):
        (scale * model(torch.randn(32, 64), torch.randn(32, 16))).backward()

    old, new = (guarded.protect(make(model.parameters()), max_norm, spikes=True) for _ in "ab")
    skipped(old, step, [1] * 60)
    weights, state = get_state_dict(model, old)
    set_state_dict(model, new, model_state_dict=weights, optim_state_dict=state)
    scales = [1e4 if at in (1, 12, 20) else 1 for at in range(50)]
    assert skipped(new, step, scales) == [1, 12, 20]
    assert (new.stats.steps, new.last_fault.step) == (steps + 50, steps + 20)
