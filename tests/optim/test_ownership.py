"""Which backwards are part of a step."""

import contextlib
import copy
import gc
import math
import sys
import threading
import warnings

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
        assert len(optimizer._stepper.ledger.open_step.claims) <= 20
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


@pytest.mark.parametrize("bad", BAD)
def test_one_gradient_that_is_set_to_none_throws_no_backward_away(bad):
    model, loss_of, optimizer, thrown_away = build()
    for frozen in model.parameters():
        optimizer.zero_grad()
        loss_of(*BAD[bad]).backward()
        frozen.grad = None
        optimizer.step()
    guarded.check()
    assert (optimizer.stats.skipped, thrown_away) == (2, [])


def test_a_backward_for_the_inputs_of_one_optimizer_does_not_skip_the_other():
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    of_maker, of_critic = (
        guarded.protect(torch.optim.SGD(m.parameters())) for m in (maker, critic)
    )
    loss_of = compiled(lambda x: critic(maker(x)).sum())
    loss_of(BAD["gradient"][0]).backward(inputs=list(maker.parameters()))
    of_maker.step()
    loss_of(GOOD[0]).backward(inputs=list(critic.parameters()))
    of_critic.step()
    guarded.check()
    assert (of_maker.stats.skipped, of_critic.stats.skipped) == (1, 0)


def test_gradients_that_are_gathered_by_hand_are_part_of_the_step():
    model, loss_of, optimizer, thrown_away = build()
    parts = [
        torch.autograd.grad(loss_of(*batch), model.weight)[0] for batch in (BAD["loss alone"], GOOD)
    ]
    model.weight.grad = sum(parts)
    optimizer.step()
    guarded.check()
    assert (optimizer.stats.skipped, thrown_away) == (1, [])


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_optimizer_that_does_not_step_holds_few_entries(clock, set_to_none):
    model = nn.Linear(4, 1)
    loss_of = compiled(lambda x, term: model(x).sum() + term)
    busy, idle = (guarded.protect(torch.optim.SGD([p])) for p in model.parameters())
    for _ in range(50):
        busy.zero_grad(set_to_none)
        loss_of(*GOOD).backward()
        busy.step()
        if clock:
            clock.tick()
    assert len(idle._stepper.ledger.open_step.claims) <= 10


def test_buffers_that_a_checkpoint_updates_again_skip_the_step():
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    forward, optimizer = compiled(block), guarded.protect(torch.optim.SGD(block.parameters()))
    for scale in (1.0, math.nan, 1.0):
        optimizer.zero_grad()
        checkpoint(
            forward, torch.randn(8, 4) * scale, use_reentrant=False
        ).square().sum().backward()
        optimizer.step()
    guarded.check()
    assert optimizer.stats.skipped == 1
    assert block[1].running_mean.isfinite().all()


def test_a_protected_optimizer_that_never_steps_hides_no_fault_from_a_bare_one():
    model, faults = nn.Linear(4, 1), []
    loss_of = compiled(lambda x: model(x).sum(), on_fault=faults.append)
    idle, bare = guarded.protect(torch.optim.SGD([model.bias])), torch.optim.SGD([model.weight])
    loss_of(BAD["gradient"][0]).backward()
    guarded.check()
    assert faults == []  # the protected step may still come
    bare.step()
    guarded.check()
    assert (len(faults), idle.stats.steps) == (1, 0)


@pytest.mark.parametrize("clears", ["model", "optimizer"])
def test_the_loss_of_an_eager_model_goes_with_its_gradients(clears, caplog):
    model = nn.Linear(4, 1)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 0.1))
    guarded.probe_loss(model(GOOD[0]) + math.inf).backward()
    (model if clears == "model" else optimizer).zero_grad()
    guarded.check()
    assert "No step was skipped for this: Inf" in caplog.text
    guarded.probe_loss(model(GOOD[0])).backward()
    optimizer.step()
    loss = guarded.probe_loss(model(GOOD[0]) + math.inf)
    optimizer.zero_grad()  # before the backward, so it still counts
    loss.backward()
    optimizer.step()
    guarded.check()
    assert (optimizer.stats.skipped, optimizer.last_fault.step) == (1, 1)


@pytest.mark.filterwarnings("ignore:guarded.protect")
@pytest.mark.parametrize("bad", [math.nan, 1e25], ids=["gradients too", "statistics alone"])
def test_a_step_inside_a_compiled_call_takes_the_buffers_of_that_call(bad, clock):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 0.1), model=model)

    @compiled
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for number in range(7):
        step(torch.randn(3, 4) * (bad if number == 2 else 1))
        clock and clock.tick()
    guarded.check()
    assert (optimizer.stats.skipped, optimizer.last_fault.step) == (1, 2)
    assert model[0].running_var.isfinite().all()


def test_the_last_skip_of_a_dropped_optimizer_is_not_raised_in_the_next_run(clock, caplog):
    model = nn.Linear(4, 1)
    optimizer, forward = guarded.protect(torch.optim.SGD(model.parameters())), compiled(model)
    for x in (GOOD[0], BAD["gradient"][0]):
        forward(x).backward()
        optimizer.step()
    del optimizer
    gc.collect()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        guarded.check()
    assert "came in with the input" in caplog.text + "".join(str(w.message) for w in said)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_buffer_that_the_forward_replaces_is_mended(bad):
    class Centre(nn.Linear):
        def forward(self, x):
            self.mean = 0.5 * self.mean + 0.5 * x
            return super().forward(x - self.mean)

    model = Centre(4, 1)
    model.register_buffer("mean", torch.zeros(4))
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    forward = compiled(model)
    for x in (GOOD[0], GOOD[0] * bad, GOOD[0]):
        optimizer.zero_grad()
        forward(x).backward()
        optimizer.step()
    guarded.check()
    assert (optimizer.stats.skipped, model.mean.tolist()) == (1, [0.75] * 4)


@pytest.mark.parametrize(
    "assigned", [torch.ones(2).to_sparse(), torch.ones(1).expand(2)], ids=["sparse", "expanded"]
)
def test_a_buffer_that_cannot_be_copied_stays_as_it_is(assigned):
    model = nn.Linear(4, 1)
    model.register_buffer("given", torch.zeros_like(assigned))
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    model.given = tensor = copy.copy(assigned)
    before = assigned.to_dense().clone()
    model(BAD["gradient"][0]).backward()
    optimizer.step()
    assert model.given is tensor
    assert torch.equal(tensor.to_dense(), before)
