"""Readings on several streams and on a second GPU. The pretend device refuses an unordered read."""

import math

import pytest
import torch
from pretended_run import Run
from support import compiled, fault_of
from torch import nn

import guarded


@pytest.fixture
def side(pretend):
    yield torch.cuda.Stream()
    assert pretend.freed_early == []


def blocks():
    model = nn.Sequential(*(Tanh(4, 4) for _ in range(2))).cuda()
    for block in model:
        block.compile(backend=guarded.backend(inner="aot_eager"))
    return model


class Tanh(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("make", [blocks, lambda: guarded.probe_loss], ids=["blocks", "loss"])
def test_readings_are_copied_on_their_own_stream_and_hold_up_no_other(pretend, side, make):
    forward, main = make(), torch.cuda.current_stream()
    bad = torch.full((1, 4 if make is blocks else 1), math.nan, device="cuda")
    side.wait_stream(main)
    pretend.waits.clear()
    with torch.no_grad(), torch.cuda.stream(side):
        forward(bad)
    guarded.poll()
    assert (pretend.waits, side in main.after) == ([], False)
    assert fault_of(lambda: None).kind == "nan"


@pytest.mark.parametrize("protects", [False, True])
def test_a_loss_that_no_one_waits_for_is_read_with_its_backward(pretend, side, protects):
    run = Run(pretend, protect=protects).warm_up()
    loss = run.forward(run.x, run.weight)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        guarded.probe_loss(loss + math.inf)
    loss.record_stream(side)
    loss.backward()
    run.optimizer.step()
    assert pretend.waits == []
    if protects:
        guarded.check()
    assert (run.optimizer.last_fault if protects else fault_of(lambda: None)).kind == "inf"


def test_a_step_takes_the_readings_and_samples_of_a_forward_on_another_stream(pretend, side):
    run, main = Run(pretend, health_every=1).warm_up(), torch.cuda.current_stream()

    def step():
        run.optimizer.zero_grad()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            run.forward(run.x, run.weight).backward()
        main.wait_stream(side)
        run.optimizer.step()

    run.train(1, 1, 1, step=step)
    assert pretend.waits == []
    # The gradients are the user's to announce.
    pretend.freed_early[:] = [at for at in pretend.freed_early if "verdict" in at]
    assert pretend.freed_early == []
    guarded.check()
    assert any(name.startswith("activation") for name in run.optimizer.metrics())


def test_steps_go_on_after_a_fault_was_raised_on_another_stream(pretend, side):
    run = Run(pretend, on_fault="raise").warm_up().train(-1)
    with torch.cuda.stream(side):
        fault_of(lambda: None)
    run.train(1)
    guarded.check()
    assert (run.optimizer.stats.steps, run.optimizer.stats.skipped) == (5, 1)
    pretend.freed_early.clear()  # blame has read on that stream, and has waited for it


def test_a_run_on_the_second_gpu_wakes_no_other(pretend):
    run = Run(pretend, "cuda:1", spikes=True).warm_up().train(1, -1, 1)
    guarded.probe_loss(torch.ones((), device="cuda:1"))
    guarded.check()
    assert (run.optimizer.stats.skipped, pretend.contexts) == (1, {1})


def test_a_model_on_two_gpus_is_skipped_as_one(pretend):
    first, second = nn.Linear(2, 2).to("cuda:0"), nn.Linear(2, 1).to("cuda:1")
    weights = [*first.parameters(), *second.parameters()]
    optimizer = guarded.protect(torch.optim.SGD(weights, lr=0.1), 1.0)
    forwards = compiled(first), compiled(second)
    for value in (1.0, math.nan, 1.0):
        optimizer.zero_grad()
        hidden = forwards[0](torch.full((2,), value, device="cuda:0"))
        forwards[1](hidden.to("cuda:1")).backward()
        optimizer.step()
    guarded.check()
    assert optimizer.stats.skipped == 1
    assert all(weight.isfinite().all() for weight in weights)
