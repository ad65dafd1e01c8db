"""Whole steps on the pretend device, where the branches that are written for CUDA run."""

import pytest
import torch
from pretended_run import Run, assert_same
from support import fault_of, source_of

import guarded


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"protect": False},
        {"is_compiled": False},
        {"spikes": guarded.Spikes(window=8), "health_every": 2, "on_fault": "raise"},
        {"norm_type": "inf"},
        {"norm_type": 3},
        {"reuse_norm": True},
        {"device": "cuda:1"},
    ],
    ids=str,
)
def test_a_healthy_step_never_waits(pretend, options):
    run = Run(pretend, **options).warm_up()
    before = run.model.head.weight.clone()
    run.train(*[1] * 12)
    guarded.poll()
    assert pretend.waits == []
    assert not torch.equal(before, run.model.head.weight)


def test_figures_come_late_and_are_those_of_a_cpu(pretend):
    on_cpu = Run(pretend, "cpu", health_every=2).warm_up().train(1, 1).optimizer.metrics()
    torch.compiler.reset()
    run = Run(pretend, health_every=2).warm_up().train(1, 1)
    assert run.optimizer.metrics()["step"] == 3
    pretend.tick()
    assert run.optimizer.metrics() == pytest.approx(on_cpu, rel=1e-3)
    assert {"weight_norm/head", "update_ratio/head", "loss"} <= on_cpu.keys()
    assert pretend.waits == []


@pytest.mark.parametrize(("weight", "phase"), [(-1, "forward"), (0, "backward")])
def test_a_skip_leaves_no_trace_before_the_host_knows_of_it(pretend, weight, phase):
    without = Run(pretend).warm_up().train(1).state()
    run = Run(pretend).warm_up().train(weight, 1)
    assert (run.optimizer.last_fault, pretend.waits) == (None, [])
    assert_same(run.state(), without)
    guarded.check()
    fault = run.optimizer.last_fault
    assert (fault.step, fault.phase) == (3, phase)
    assert "torch.sqrt" in source_of(fault)


def test_without_an_optimizer_a_fault_is_raised_once_it_has_arrived(pretend):
    run = Run(pretend, protect=False).warm_up().train(0, 1)
    assert pretend.waits == []
    with pytest.raises(guarded.NonFiniteError, match="sqrt") as caught:
        run.train(1)
    assert caught.value.fault.step == 3


def test_a_spike_is_skipped_on_the_device(pretend):
    run = Run(pretend, spikes=guarded.Spikes(window=8)).warm_up().train(*[1] * 12)
    before = run.state()
    pretend.waits.clear()
    run.train(1e8)
    assert pretend.waits == []
    assert_same(run.state(), before)
    guarded.check()
    assert (run.optimizer.last_fault.kind, run.optimizer.last_fault.step) == ("spike", 15)


def test_an_overflow_is_left_to_the_loss_scaler_with_no_wait(pretend):
    scaler = torch.amp.GradScaler("cuda", init_scale=2.0**10)
    run = Run(pretend, scaler=scaler, on_fault="raise")

    def step():
        run.optimizer.zero_grad()
        scaler.scale(run.forward(run.x, run.weight)).backward()
        scaler.step(run.optimizer)
        scaler.update()

    before = run.train(1, 1, 1, step=step).state()
    scaler.update(2.0**127)
    pretend.waits.clear()
    run.train(1e4, 1e4, step=step)
    assert pretend.waits == []
    assert_same(run.state(), before)
    guarded.check()
    assert (scaler.get_scale(), run.optimizer.stats.skipped) == (2.0**125, 2)
    assert fault_of(lambda: run.train(-1, step=step)).op == "sqrt"


def test_ranks_share_a_verdict_with_no_wait(pretend, two_ranks):
    run = Run(pretend, replicated=True, spikes=True).warm_up().train(1, -1, 1)
    assert (run.optimizer.last_fault, pretend.waits) == (None, [])
    assert run.train(1).optimizer.last_fault.step == 4


def test_ranks_with_weights_on_the_host_wait_only_for_their_verdict(pretend, two_ranks):
    """Their group has no gloo, so they decide on the GPU."""
    with pytest.warns(RuntimeWarning, match="the host waits"):
        run = Run(pretend, "cpu", is_compiled=False, replicated=True, spikes=True).warm_up()
    before = run.state()
    pretend.waits.clear()
    assert len(run.train(-1).gpu.waits) == 1
    assert_same(run.state(), before)


@pytest.mark.parametrize("options", [{}, {"spikes": True}, {"reuse_norm": True}], ids=str)
def test_replays_of_a_captured_step_train_and_skip_as_steps_do(pretend, options):
    stepped = Run(pretend, **options).warm_up().train(1, 2, 3).state()
    run = Run(pretend, **options).warm_up()
    replay = run.capture()
    run.train(1, -1, 2, 3, step=lambda: (replay(), guarded.poll()))
    assert pretend.waits == []
    guarded.check()
    assert_same(run.state(), stepped)
    assert (run.optimizer.last_fault.step, run.optimizer.stats.steps) == (4, 7)
