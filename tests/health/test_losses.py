"""The alert for a loss that has diverged, and the learning rate among the figures."""

import json
import math
import random
import time

import pytest
import torch
from rewound import Run

import guarded
from guarded.files.runlog.writing import flush_all
from guarded.testing import held_back


def alerts_for(losses, rates=None):
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = guarded.protect(torch.optim.SGD([weight]), health_every=None)
    for step, loss in enumerate(losses):
        optimizer.param_groups[0]["lr"] = 1.0 if rates is None else rates[step]
        guarded.probe_loss(weight * 0 + loss).backward()
        optimizer.step()
    return optimizer.alerts


def test_one_divergence_gives_one_alert_that_names_the_module_and_costs_no_wait(caplog):
    with held_back(2) as clock:
        run = Run(clock.tick, rewind=False).steps(80)
        waits = clock.waits
        run.model.norm.weight.data *= -1e4
        run.bare.param_groups[0]["lr"] = 1e-4
        run.steps(100)
        assert clock.waits == waits
    [alert] = run.optimizer.alerts
    assert (alert.measure, alert.step) == ("loss", 94)
    assert alert.module in ("body", "norm", "head")
    assert alert.value == pytest.approx(float(torch.stack(run.losses[79:95]).quantile(0.5)))
    assert caplog.messages == [str(alert)]
    assert "after step 79" in str(alert)


NOISES = {
    "normal": lambda draw, _: draw.gauss(2, 0.5),
    "heavy tail": lambda draw, _: draw.lognormvariate(0, 1),
    "around zero": lambda draw, _: draw.gauss(0, 1),
    "mostly zero": lambda draw, _: max(0, draw.gauss(-0.5, 1)),
    "two tasks": lambda draw, _: draw.choice([1, 2]) + draw.gauss(0, 0.05),
    "three tasks in turn": lambda draw, step: 1 + step % 3 + draw.gauss(0, 0.05),
    "short bursts": lambda draw, step: draw.gauss(1, 0.02) + 9 * (step % 100 > 93),
    "blips near zero": lambda _, step: 0.9**step + 1e-4 * (step % 200 > 170),
}


@pytest.mark.parametrize("name", NOISES)
def test_noise_is_no_divergence(name):
    draw = random.Random(name)
    assert alerts_for(NOISES[name](draw, step) for step in range(600)) == []


@pytest.mark.parametrize("best", [2.0, 0.0, -2.0])
def test_a_rise_counts_whatever_the_sign(best):
    draw = random.Random(0)
    [alert] = alerts_for(draw.gauss(best + (step >= 100), 0.05) for step in range(150))
    assert 100 < alert.step < 120


def test_a_slow_rise_is_not_taken_for_the_new_normal():
    draw = random.Random(0)
    [alert] = alerts_for(draw.gauss(2 + step / 1000, 0.05) for step in range(600))
    assert alert.value < 2.4


def test_a_warm_restart_may_cost_what_that_rate_cost_before():
    rates = [1 + math.cos(math.pi * (step % 200) / 200) for step in range(300)]
    losses = [3.0 if rate > 0.5 else 2.0 for rate in rates]
    assert alerts_for(losses, rates) == []
    assert len(alerts_for(losses)) == 1
    assert len(alerts_for([*losses[:200], *[9.0] * 100], rates)) == 1


def test_a_second_divergence_gets_its_own_alert():
    losses = [1.0] * 50 + [5.0] * 50 + [1.0] * 150 + [5.0] * 50
    assert [alert.step for alert in alerts_for(losses)] == [64, 264]


def test_the_learning_rate_and_the_time_are_those_of_the_step_however_late_it_is_read(tmp_path):
    start = time.time()
    with held_back(2) as clock:
        run = Run(clock.tick, rewind=False, run_log=tmp_path / "run.jsonl")
        run.steps(6, torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5).step)
        metrics, end = run.optimizer.metrics(), time.time()
        guarded.check()
    assert (metrics["lr"], metrics["rate_factor"]) == (0.02 / 2 ** metrics["step"], 1)
    flush_all()
    records = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    steps = [record for record in records if record["type"] == "step"]
    assert [step["lr"] for step in steps] == [0.02 / 2**n for n in range(6)]
    times = [start - 0.001, *(step["time"] for step in steps), end + 0.001]
    assert times == sorted(times)
