"""One bad batch costs one step, also where the loop leaves it to `step` to clear the gradients."""

import contextlib
import math

import pytest
import torch
from torch import nn

import guarded
from guarded.testing import held_back

WAYS = {
    "to None": lambda weight: setattr(weight, "grad", None),
    "in place": lambda weight: weight.grad.zero_(),
    "through data": lambda weight: weight.grad.data.zero_(),
}


class Descent(torch.optim.Optimizer):
    def __init__(self, weights, afterwards):
        super().__init__(weights, {"lr": 0.125})
        self.afterwards = afterwards

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.add_(weight.grad, alpha=-group["lr"])
                self.afterwards(weight)


@pytest.mark.filterwarnings("ignore:guarded.protect. the host waits")
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("bad", [0, 4])
@pytest.mark.parametrize("way", WAYS)
def test_a_skip_clears_the_gradients_as_the_step_would(way, bad, is_late):
    weight = nn.Parameter(torch.ones(3))
    optimizer = guarded.protect(Descent([weight], WAYS[way]))
    with held_back(2) if is_late else contextlib.nullcontext():
        for step in range(9):
            (weight * (math.nan if step == bad else 1)).sum().backward()
            optimizer.step()
        guarded.check()
    assert optimizer.stats.skipped == 1
    assert weight.tolist() == [0.0] * 3


def test_a_skip_leaves_the_gradients_that_the_step_would_leave():
    weight = nn.Parameter(torch.ones(3))
    optimizer = guarded.protect(Descent([weight], lambda _: None))
    for value in (1.0, math.nan):
        weight.grad = torch.full((3,), value)
        optimizer.step()
    assert weight.grad.isnan().all()
