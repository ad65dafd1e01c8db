"""The workloads that rewind is measured on."""

import math

import pytest
import torch

import guarded
from benchmarks.training import cartpole, rewinds
from benchmarks.training.loop import Trace, workload
from guarded.files.runlog import lines


def fit_a_line(nan_at=None):
    @workload
    def run(loop):
        model = torch.nn.Linear(2, 1)
        optimizer = loop.protect(torch.optim.SGD(model.parameters(), 0.1), model)
        for step in range(30):
            if step == nan_at:
                model.weight.detach().fill_(math.nan)
            loss = model(torch.randn(8, 2, generator=loop.random)).square().mean()
            loop.step(optimizer, guarded.probe_loss(loss))
        return lambda: float(model.weight.norm())

    return run


def test_a_seed_decides_a_run_and_every_step_is_recorded():
    first, again, other = (fit_a_line()(seed, {}, "eager") for seed in (0, 0, 1))
    assert len(first.losses) == 30
    assert rewinds.have_same_bits(first, again)
    assert not rewinds.have_same_bits(first, other)


def test_a_run_that_raises_does_not_spoil_the_next():
    dead = fit_a_line(nan_at=5)(0, {}, "eager")
    assert isinstance(dead.error, guarded.NonFiniteError)
    assert math.isnan(dead.quality)
    assert fit_a_line()(0, {}, "eager").error is None


def test_steps_that_test_a_rewind_are_counted(tmp_path):
    paces = [lines.Pace(0.0, 0.1, is_test=is_test) for is_test in (False, True, False)]
    steps = [lines.step(number, 2.0, 3.0, 1.0, False, [], p) for number, p in enumerate(paces)]
    (tmp_path / "log").write_text("".join([lines.start(0), *steps]))
    assert Trace.read(tmp_path / "log") == Trace([2.0] * 3, [3.0] * 3, tests=1)


def test_a_pole_stays_up_only_if_it_is_balanced():
    def scores(weights):
        return lambda seen: (seen @ torch.tensor(weights))[:, None] * torch.tensor([-1, 1])

    assert cartpole.mean_return(scores([0.0, 0.0, 0.0, 0.0])) < 12
    assert cartpole.mean_return(scores([0.1, 0.2, 0.5, 1.0])) == cartpole.LONGEST


def test_a_saved_run_is_held_to_the_best_loss_of_the_unsaved_one():
    assert rewinds.last_over_best([1.0] * 20 + [3.0] * 20, [2.0] * 20 + [9.0] * 20) == 1.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GAN (sliced Wasserstein distance)", "PPO (mean return)"])
def test_the_workloads_learn(name):
    quality = rewinds.RISING[name](100, {}, "aot_eager").quality
    assert quality < 0.2 if name.startswith("GAN") else quality > 100
