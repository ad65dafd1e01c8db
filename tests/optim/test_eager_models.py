"""No graph tells of a model that runs eagerly, yet a NaN in its data is blamed on the input."""

import math
import pickle
import subprocess
import sys
import traceback

import pytest
import torch
from torch import nn

import guarded

GOOD, BAD = torch.ones(2, 4), torch.full((2, 4), math.nan)


class Model(nn.Linear):
    def forward(self, features, labels=None, shift=0.0):
        out = (super().forward(features).abs() + shift).sqrt()
        return out.mean() if labels is None else (out - labels.nan_to_num()).square().mean()


def train(model, optimizer, steps):
    for batches in steps:
        optimizer.zero_grad()
        for batch in batches:
            model(**batch).backward()
        optimizer.step()
    guarded.check()


def build():
    model = Model(4, 1)
    return model, guarded.protect(torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("place", [(0, 0), (0, 1), (2, 1)])
def test_the_argument_and_the_micro_batch_are_named(place, delivery):
    model, optimizer = build()
    steps = [[{"features": BAD if (s, m) == place else GOOD} for m in range(2)] for s in range(3)]
    train(model, optimizer, steps)
    fault = optimizer.last_fault
    assert (fault.phase, fault.tensor, fault.step, fault.microbatch) == (
        "input",
        "features",
        *place,
    )
    assert b"guarded" not in pickle.dumps(model)


def test_bad_batches_do_not_stop_a_save(delivery):
    model, optimizer = build()
    train(model, optimizer, [[{"features": BAD}]] * 4)
    assert optimizer.stats.skipped == 4


def test_a_label_that_is_always_missing_is_not_blamed(delivery):
    model, optimizer = build()
    batch = {"features": GOOD, "labels": torch.tensor([[math.nan], [1.0]])}
    train(model, optimizer, [[batch], [{**batch, "shift": -99.0}]])
    assert (optimizer.stats.skipped, optimizer.last_fault.phase) == (1, "outside")


def test_no_hook_is_left_when_something_is_compiled():
    hooks = nn.modules.module._global_forward_pre_hooks
    _, optimizer = build()
    assert hooks
    torch.compile(torch.log, backend="eager")
    assert (not hooks, optimizer.stats.steps) == (True, 0)


SCRIPT = """
import torch, guarded
policy = torch.nn.Linear(3, 1)
optimizer = guarded.protect(torch.optim.Adam(policy.parameters()))
for value in (1.0, float("nan")):
    observations = torch.full((2, 3), value)
    with torch.no_grad():
        torch.distributions.Normal(policy(observations), 1.0)
    policy(observations).sum().backward()
    optimizer.step()
"""


def test_an_error_that_ends_the_run_is_told_where_the_nan_came_from():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 1
    assert "NaN probably came in with the input `input`, step 1" in done.stderr


@pytest.mark.parametrize("place", [0, 1])
def test_each_call_before_a_backward_is_seen(place, delivery):
    model, optimizer = build()
    for microbatch in range(2):
        (model(GOOD) + model(BAD if microbatch == place else GOOD)).backward()
    optimizer.step()
    guarded.check()
    assert (optimizer.last_fault.phase, optimizer.last_fault.microbatch) == ("input", place)


def test_an_error_is_told_of_an_argument_that_is_gone():
    model, _optimizer = build()
    try:
        with torch.no_grad():
            torch.distributions.Normal(model(BAD.clone()), 1.0, validate_args=True)
    except ValueError as error:
        guarded.check()
        told = "".join(traceback.format_exception(error))
    assert "came in with the input `features`" in told


def test_a_protected_model_can_be_exported_strictly():
    script = SCRIPT.replace('float("nan")', "2.0")
    script += "torch.export.export(policy, (observations,), strict=True)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
