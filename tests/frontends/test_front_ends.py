"""One table of faults for the backend, `instrument`, `detect_anomaly` and `watch`."""

import contextlib
import math

import pytest
import torch
from support import compiled, fault_of, source_of
from torch import nn

import guarded


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return torch.sqrt(x * self.weight)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.root, self.scale = Root(), nn.Parameter(torch.ones(3))

    def forward(self, x):
        return (self.root(x) * self.scale).sum()


def watched(model):
    guarded.watch(model.root, stop=False)
    return model


FRONT_ENDS = {
    "backend": compiled,
    "instrument": lambda model: guarded.instrument(torch.export.export(model, (torch.ones(3),))),
    "detect_anomaly": lambda model: model,
    "watch": watched,
}
# The input and the weight; then the phase, the kind, the operator and the tensor.
FAULTS = {
    "forward": (-1.0, 1.0, "forward", "nan", "sqrt", None),
    "backward": (0.0, 1.0, "backward", "nan", "sqrt", None),
    "input": (math.nan, 1.0, "input", "nan", None, "x"),
    "weight": (1.0, math.nan, "parameter", "nan", None, "root.weight"),
}


def stepper(front_end):
    model = Model()
    guarded_model = FRONT_ENDS[front_end](model)

    def step(x, weight=1.0):
        guarded_model.zero_grad()
        guarded_model.root.weight.data.fill_(weight)
        with (
            guarded.detect_anomaly() if front_end == "detect_anomaly" else contextlib.nullcontext()
        ):
            guarded_model(torch.full((3,), x)).backward()

    return guarded_model, step


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("case", FAULTS)
def test_each_front_end_finds_each_fault(front_end, case, delivery):
    x, weight, phase, kind, op, tensor = FAULTS[case]
    _, step = stepper(front_end)
    for _ in range(2):
        step(1.0)
    guarded.check()
    fault = fault_of(lambda: step(x, weight))
    assert (fault.phase, fault.step) == (phase, 2), fault
    assert fault.kind == kind or phase == "backward"  # Inf at its birth, NaN in the weight
    assert tensor in (None, fault.tensor)
    if op is not None:
        assert fault.module == "root"
        if front_end != "watch":  # which sees no operator
            assert (fault.op, fault.exact) == (op, True)
            assert "torch.sqrt" in source_of(fault)
    step(1.0)
    guarded.check()


@pytest.mark.parametrize("front_end", ["backend", "instrument", "watch"])
@pytest.mark.parametrize("case", ["forward", "backward", "input"])
def test_a_protected_optimizer_skips_the_step_and_has_the_blame(front_end, case, delivery):
    model, step = stepper(front_end)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()))
    for x in (1.0, FAULTS[case][0], 1.0):
        step(x)
        optimizer.step()
    guarded.check()
    fault = optimizer.last_fault
    assert (optimizer.stats.skipped, fault.step, fault.phase) == (1, 1, FAULTS[case][2])
