"""A device with no fast path takes a plain one that waits. A pretend MPS stands for them all."""

import math

import pretend_cuda
import pytest
import torch
from pretended_run import Run, assert_same
from support import compiled, fault_of
from torch import nn
from torch._subclasses import FakeTensorMode

import guarded
from guarded.records.memory import random_states


@pytest.fixture
def mps():
    with pretend_cuda.machine("mps") as gpu:
        yield gpu


@pytest.mark.parametrize("options", [{}, {"norm_type": "inf"}, {"is_compiled": False}], ids=str)
def test_a_bad_step_is_skipped_and_told_at_once(mps, options):
    run = Run(mps, "mps", spikes=guarded.Spikes(window=8), **options).train(*[1] * 10)
    assert "weight_norm/head" in run.optimizer.metrics()
    before = run.state()
    for step, (weight, kind) in enumerate([(-1, "nan"), (1e8, "spike")], 10):
        assert_same(run.train(weight).state(), before)
        assert (run.optimizer.last_fault.step, run.optimizer.last_fault.kind) == (step, kind)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert (run.train(1).optimizer.stats.steps, run.optimizer.stats.skipped) == (13, 2)


def test_without_an_optimizer_the_backward_raises(mps):
    run = Run(mps, "mps", protect=False).train(1)
    with pytest.raises(guarded.NonFiniteError, match="sqrt"):
        run.train(0)


def test_numbers_from_the_host_reach_it_in_float32(mps):
    weight = nn.Parameter(torch.ones(4, device="mps"))
    beside = nn.Parameter(torch.ones(1, dtype=torch.float64))
    weight.grad, beside.grad = torch.full_like(weight, 2), torch.full_like(beside, 3)
    norm = guarded.clip_grad_norm_([weight, beside], torch.tensor(1.0, dtype=torch.float64))
    assert (norm.item(), beside.grad.item()) == pytest.approx((5, 0.6))


def test_a_watched_module_is_read(mps):
    model = guarded.watch(nn.Linear(2, 2).to("mps"))
    with torch.no_grad():
        assert fault_of(lambda: model(torch.full((2,), math.nan, device="mps"))).kind == "nan"


def test_its_random_state_is_kept_for_a_replay_if_torch_can_reach_it(mps):
    device = torch.device("mps", 0)
    assert list(random_states([device, torch.device("meta"), torch.device("lazy")])) == [device]


@pytest.mark.parametrize("device", ["mps:0", "meta"])
def test_a_graph_with_dropout_runs(device):
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = torch.ones(4, device=device)
    x = torch.ones(4, device=device) if device == "meta" else fake
    assert compiled(lambda x: nn.functional.dropout(x, 0.1) * 2)(x).device == x.device
    guarded.check()
