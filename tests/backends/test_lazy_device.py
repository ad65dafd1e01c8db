"""A whole step on torch's lazy device, through `instrument` and `protect`.

The device counts each graph that it runs, and each operator that it must hand to the CPU.
"""

import math

import pytest
import torch
import torch._lazy.metrics
import torch._lazy.ts_backend
from torch import nn

import guarded

OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
    "AdamW": torch.optim.AdamW,
}


@pytest.fixture(autouse=True)
def lazy_device():
    if not hasattr(torch._lazy, "started"):
        torch._lazy.started = torch._lazy.ts_backend.init()  # a second call is an error


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8)
        self.last = nn.Linear(8, 2)

    def forward(self, x, weight):
        hidden = self.last(self.norm(self.first(x)).relu()).softmax(-1)
        return torch.sqrt((hidden * hidden).sum() * weight)


def counters():
    names = torch._lazy.metrics.counter_names()
    wanted = [name for name in names if name.startswith("aten::") or name.endswith("Compile")]
    return {name: torch._lazy.metrics.counter_value(name) for name in wanted}


def train(make, weights, **protection):
    """The model, the optimizer, and each step's counters before and after its end."""
    torch.manual_seed(0)
    model, batch = Net().to("lazy"), torch.randn(6, 4)
    call, optimizer = torch.fx.symbolic_trace(model), make(model.parameters())
    if protection:
        call = guarded.instrument(call)
        optimizer = guarded.protect(optimizer, model=model, **protection)
    within, after = [], []
    for weight in weights:
        inputs = batch.to("lazy"), torch.tensor([weight]).to("lazy")
        torch._lazy.metrics.reset()
        optimizer.param_groups[0]["lr"] *= 0.9 if weight > 0 else 1  # a new number in each step
        optimizer.zero_grad()
        call(*inputs).backward()
        optimizer.step()
        within.append(counters())
        torch._lazy.mark_step()
        after.append(counters())
    guarded.check()
    return model, optimizer, within, after


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_healthy_step_forces_no_evaluation_and_is_one_graph(name):
    *_, within, after = train(OPTIMIZERS[name], [1.0] * 20, max_norm=1.0)
    assert within[1:] == [{}] * 19  # the first step waits, since it creates the optimizer's state
    assert [sum(step.values()) for step in after[1:]] == [1] * 19
    assert sum("UncachedCompile" in step for step in after) <= 6


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("weight", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_bad_step_is_skipped_and_blamed(name, weight, phase):
    clean = train(OPTIMIZERS[name], [1.0] * 4)[0]
    model, optimizer, *_ = train(OPTIMIZERS[name], [1.0, 1.0, weight, 1.0, 1.0], max_norm=math.inf)
    assert optimizer.stats.skipped == 1
    fault = optimizer.last_fault
    assert (fault.step, fault.phase, fault.op, fault.exact) == (2, phase, "sqrt", True)
    for ours, theirs in zip(model.parameters(), clean.parameters(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.cpu())
