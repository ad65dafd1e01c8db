"""Which backwards are part of a step."""

import contextlib
import math
import sys
import threading

import pytest
import torch
from support import compiled
from torch import nn
from torch.utils.checkpoint import checkpoint

import guarded
from guarded.runtime import pending
from guarded.testing import held_back

GOOD = torch.ones(4), torch.tensor(0.0)
BAD = {
    "gradient": (torch.full((4,), math.nan), torch.tensor(0.0)),
    "loss alone": (torch.ones(4), torch.tensor(math.inf)),
}


@pytest.fixture(autouse=True, params=["at_once", "late"])
def clock(request):
    with held_back(2) if request.param == "late" else contextlib.nullcontext() as clock:
        yield clock


def build(**options):
    model, thrown_away = nn.Linear(4, 1), []
    loss_of = compiled(lambda x, term: model(x).sum() + term, on_fault=thrown_away.append)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 0.1), **options)
    return model, loss_of, optimizer, thrown_away


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("after_the_forward", [False, True])
@pytest.mark.parametrize("clears", ["model", "optimizer"])
def test_a_backward_that_was_thrown_away_skips_nothing_and_is_still_reported(
    clears, after_the_forward, set_to_none, bad
):
    model, loss_of, optimizer, thrown_away = build()
    loss_of(*BAD[bad]).backward()
    loss = loss_of(*GOOD) if after_the_forward else None
    (model if clears == "model" else optimizer).zero_grad(set_to_none)
    (loss_of(*GOOD) if loss is None else loss).backward()
    optimizer.step()
    guarded.check()
    assert (optimizer.stats.skipped, len(thrown_away)) == (0, 1)


def test_gradients_that_are_only_scaled_between_micro_batches_are_not_thrown_away():
    model, loss_of, optimizer, thrown_away = build()
    loss_of(*BAD["loss alone"]).backward()
    for parameter in model.parameters():
        parameter.grad.mul_(0.5)
    loss_of(*GOOD).backward()
    optimizer.step()
    guarded.check()
    assert (optimizer.stats.skipped, optimizer.last_fault.microbatch, thrown_away) == (1, 0, [])


def test_clearing_one_part_of_a_model_leaves_the_backward_of_another():
    first, second = nn.Linear(4, 1), nn.Linear(4, 1)
    optimizer = guarded.protect(torch.optim.SGD([*first.parameters(), *second.parameters()]))
    loss_of = compiled(lambda part, x, term: part(x).sum() + term)
    loss_of(first, *BAD["loss alone"]).backward()
    second.zero_grad()
    loss_of(second, *GOOD).backward()
    optimizer.step()
    guarded.check()
    assert optimizer.stats.skipped == 1


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("places", [[2], [30], [59], range(5, 60)])
def test_no_micro_batch_of_a_very_long_step_is_lost(monkeypatch, clock, places, bad):
    monkeypatch.setattr(pending, "BACKLOG", 16)
    _, loss_of, optimizer, thrown_away = build()
    for index in range(60):
        loss_of(*(BAD[bad] if index in places else GOOD)).backward()
        assert len(pending.queue) <= 20
        if clock:
            clock.tick()
    optimizer.step()
    assert clock is None or clock.waits == 0
    guarded.check()
    assert (optimizer.stats.skipped, optimizer.last_fault.microbatch) == (1, places[0])
    assert thrown_away == []


def test_weights_that_only_a_reentrant_checkpoint_reaches_are_protected():
    adapter, head = nn.Linear(4, 4), nn.Linear(4, 1).requires_grad_(False)
    loss_of = compiled(lambda hidden: head(hidden).square().mean())
    optimizer = guarded.protect(torch.optim.SGD(adapter.parameters()))
    for value in (1.0, math.nan, 1.0):
        x = torch.full((2, 4), value, requires_grad=True)
        guarded.probe_loss(loss_of(checkpoint(adapter, x, use_reentrant=True))).backward()
        optimizer.step()
        optimizer.zero_grad()
    guarded.check()
    assert (optimizer.stats.skipped, optimizer.last_fault.step) == (1, 1)


def test_another_thread_may_check_at_any_time():
    _, loss_of, optimizer, thrown_away = build(max_skips=None)
    errors, done, interval = [], threading.Event(), sys.getswitchinterval()

    def check_until_done():
        try:
            while not done.is_set():
                guarded.check()
        except Exception as error:
            errors.append(error)

    loss_of(*GOOD).backward()
    thread = threading.Thread(target=check_until_done)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for step in range(300):
            optimizer.zero_grad()
            loss_of(*(BAD["loss alone"] if step % 50 == 7 else GOOD)).backward()
            optimizer.step()
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    guarded.check()
    assert (errors, thrown_away) == ([], [])
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (300, 6)
