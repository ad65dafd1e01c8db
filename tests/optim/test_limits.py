"""A protected run ends only when it cannot go on, and never idles in silence."""

import json
import math

import pytest
import torch
from support import compiled, fault_of
from torch import nn

import guarded
from guarded.files.runlog import writing
from guarded.testing import held_back

GOOD, BAD = torch.ones(2, 4), torch.full((2, 4), math.nan)


def set_up(backend=None, **options):
    model = nn.Linear(4, 1)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 0.01), **options)
    forward = compiled(model, **(backend or {}))

    def step(x):
        optimizer.zero_grad()
        forward(x).square().mean().backward()
        optimizer.step()

    return model, forward, optimizer, step


def evaluate(forward):
    with torch.no_grad():
        forward(BAD)
    guarded.check()


def test_a_fault_that_skips_no_step_is_logged_for_as_long_as_the_optimizer_lives(delivery, caplog):
    _, forward, optimizer, step = set_up()
    for _ in range(40):
        evaluate(forward)
    assert caplog.messages[0].startswith("No step was skipped for this: NaN came in with the input")
    assert (len(caplog.messages), optimizer.last_fault) == (10, None)
    del optimizer, step
    assert fault_of(lambda: evaluate(forward)).phase == "input"


@pytest.mark.parametrize("asked", [{"backend": {"on_fault": "raise"}}, {"on_fault": "raise"}])
def test_it_is_raised_on_request(asked, delivery):
    _, forward, _optimizer, _ = set_up(**asked)
    assert fault_of(lambda: evaluate(forward)).phase == "input"


def test_a_loop_that_leaves_out_bad_batches_itself_goes_on(delivery):
    _, forward, optimizer, _ = set_up()
    for x in (GOOD, BAD, GOOD):
        optimizer.zero_grad()
        if (loss := guarded.probe_loss(forward(x).mean())).isfinite():
            loss.backward()
            optimizer.step()
    guarded.check()
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (2, 0)


def blow_up(model):
    model.weight.data.fill_(3e38)


def test_check_refuses_weights_on_which_three_steps_have_failed(delivery):
    model, _, _optimizer, step = set_up()
    blow_up(model)
    for _ in range(2):
        step(GOOD)
        guarded.check()
    step(GOOD)
    for _ in range(2):
        assert "keep the earlier checkpoint" in str(fault_of(guarded.check))
    model.reset_parameters()
    step(GOOD)
    guarded.check()


@pytest.mark.parametrize("cause", ["data", "no limit", "loss scale"])
def test_check_passes_if_the_weights_are_not_to_blame(cause, delivery):
    model, forward, optimizer, step = set_up(max_skips=None if cause == "no limit" else 10)
    scaler = torch.amp.GradScaler("cpu", 3e38)
    if cause == "no limit":
        blow_up(model)
    for _ in range(4):
        if cause == "loss scale":
            optimizer.zero_grad()
            scaler.scale(forward(GOOD * 100).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            step(BAD if cause == "data" else GOOD)
    guarded.check()
    assert optimizer.stats.skipped_in_a_row == 4


def run(optimizer, bad_steps):
    (weight,) = optimizer.param_groups[0]["params"]
    with held_back(2) as clock:
        for is_bad in bad_steps:
            weight.grad = torch.tensor([math.nan if is_bad else 1.0])
            optimizer.step()
            clock.tick()
        guarded.check()


def of_one_weight(**options):
    return guarded.protect(torch.optim.SGD([nn.Parameter(torch.zeros(1))]), **options)


def test_a_run_that_skips_most_steps_gets_an_alert_and_then_ends(tmp_path):
    optimizer = of_one_weight(run_log=tmp_path / "run.jsonl", health_every=None)
    fault = fault_of(lambda: run(optimizer, [step % 3 for step in range(1000)]))
    (alert,) = optimizer.alerts
    assert (alert.measure, alert.step, alert.value) == ("skip_rate", 76, 0.51)
    assert fault.step == 176
    assert "most steps have been skipped for 100 steps" in str(fault)
    writing.flush_all()
    lines = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    assert [line["alert"]["measure"] for line in lines if "alert" in line] == ["skip_rate"]


@pytest.mark.parametrize(
    ("bad_steps", "max_skips", "alerts"),
    [
        ([step % 2 == 0 for step in range(400)], 10, 0),
        ([step % 10 != 9 for step in range(400)], None, 1),
        ([10 < step < 300 for step in range(500)], 300, 1),
        ([step % 300 < 70 and step % 10 != 9 for step in range(600)], 10, 2),
    ],
    ids=["half", "no limit", "a burst that is allowed", "it recovers"],
)
def test_other_runs_go_on(bad_steps, max_skips, alerts):
    optimizer = of_one_weight(max_skips=max_skips)
    run(optimizer, bad_steps)
    assert (optimizer.stats.skipped, len(optimizer.alerts)) == (sum(bad_steps), alerts)


class TwoPhases(torch.optim.SGD):
    def first_step(self):
        self.param_groups[0]["params"][0].data.fill_(math.nan)

    def finish(self):
        self.step()

    def get_step(self):
        return 7


@pytest.mark.parametrize("name", ["first_step", "finish"])
def test_an_optimizers_own_steps_are_refused(name):
    weight = nn.Parameter(torch.zeros(1))
    optimizer, weight.grad = guarded.protect(TwoPhases([weight])), torch.tensor([math.nan])
    with pytest.raises(TypeError, match=rf"TwoPhases\.{name} .* optimizer\.step\(closure\)"):
        getattr(optimizer, name)()
    assert (weight.item(), optimizer.get_step()) == (0, 7)
