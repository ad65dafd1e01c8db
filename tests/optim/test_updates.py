"""Every dense optimizer of torch, with the verdict at once, held back, and on a GPU."""

import contextlib
import copy
import math
import warnings

import pytest
import torch
from torch import nn, optim

import guarded
from guarded.testing import held_back

NEVER_WAIT = {
    "AdamW": optim.AdamW,
    "AdamW fused": lambda p: optim.AdamW(p, fused=True),
    "Adam amsgrad": lambda p: optim.Adam(p, amsgrad=True, foreach=False),
    "SGD": optim.SGD,
    "Adagrad": optim.Adagrad,
    "SGD momentum": lambda p: optim.SGD(p, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "SGD fused": lambda p: optim.SGD(p, momentum=0.9, fused=True),
    **{
        name: getattr(optim, name)
        for name in ("Adadelta", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop")
    },
}


class Homemade(optim.SGD):
    def step(self, closure=None):
        self.state["calls"] = self.state.get("calls", 0) + 1
        return super().step(closure)


WAIT = {"Adafactor": optim.Adafactor, "third party": Homemade}
ALL = NEVER_WAIT | WAIT
MODES = ["at once", "late", pytest.param("cuda", marks=pytest.mark.gpu)]


def weights(mode):
    torch.manual_seed(1)
    device = "cuda" if mode == "cuda" else "cpu"
    return [nn.Parameter(torch.randn(shape, device=device)) for shape in [(4, 3), (2, 5)]]


def feed(parameters, seed, bad=None):
    torch.manual_seed(seed)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter) * (0.1 if seed % 2 else 3)
    if bad is not None:
        parameters[1].grad[0, 0].fill_(bad)


def delivery(mode):
    return held_back(1000) if mode == "late" else contextlib.nullcontext()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:guarded.protect")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ALL)
def test_fifty_steps_match_torch_and_bad_ones_leave_no_trace(name, mode):
    stock, clean, mixed = (weights(mode) for _ in range(3))
    bare = ALL[name](stock)
    healthy, exposed = (guarded.protect(ALL[name](p), 1.0) for p in (clean, mixed))
    with delivery(mode):
        for step in range(50):
            if step % 10 == 0:
                before = copy.deepcopy((mixed, exposed.state_dict()["state"]))
                feed(mixed, step, math.nan if step % 20 else math.inf)
                exposed.step()
                assert_same((mixed, exposed.state_dict()["state"]), before)
            for parameters in (stock, clean, mixed):
                feed(parameters, step)
            nn.utils.clip_grad_norm_(stock, 1.0)
            for optimizer in (bare, healthy, exposed):
                optimizer.step()
        guarded.check()
    tolerance = 2e-3 if name == "Muon" else 2e-5  # Muon computes in bfloat16
    torch.testing.assert_close(clean, stock, rtol=tolerance, atol=tolerance)
    assert_same(mixed, clean)
    assert (healthy.stats.skipped, exposed.stats.skipped, exposed.stats.steps) == (0, 5, 55)
    assert exposed.state_dict()["param_groups"] == bare.state_dict()["param_groups"]


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("name", ALL)
def test_waits_only_where_it_says_so(name, mode):
    parameters = weights(mode)
    optimizer = guarded.protect(ALL[name](parameters), 1.0)
    feed(parameters, 0)
    with warnings.catch_warnings(record=True) as caught, delivery(mode) as clock:
        warnings.simplefilter("always")
        optimizer.step()  # creates the state
        waits = clock and clock.waits
        with contextlib.ExitStack() as stack:
            if mode == "cuda" and name in NEVER_WAIT:
                torch.cuda.set_sync_debug_mode("error")
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
            for _ in range(3):
                optimizer.step()
                assert optimizer.stats.steps <= 4
                assert optimizer.device_stats.norm.shape == ()
        if clock:
            assert waits == (name not in ("SGD", "Adagrad"))
            assert clock.waits - waits == (3 if name in WAIT else 0)
    assert sum("host waits" in str(warning.message) for warning in caught) == (name in WAIT)


@pytest.mark.filterwarnings("ignore:guarded.protect")
@pytest.mark.parametrize("mode", MODES)
def test_lbfgs_takes_back_a_step_whose_later_evaluation_is_bad(mode):
    ours, theirs = weights(mode), weights(mode)
    protected, bare = guarded.protect(optim.LBFGS(ours, 0.1, 4)), optim.LBFGS(theirs, 0.1, 4)

    def closure(optimizer, parameters, factors):
        def evaluate():
            optimizer.zero_grad()
            loss = sum(p.pow(4).sum() for p in parameters) * next(factors, 1)
            loss.backward()
            return loss

        return evaluate

    with delivery(mode):
        for _ in range(3):
            protected.step(closure(protected, ours, iter([1, 1, math.nan])))
            protected.step(closure(protected, ours, iter([])))
            bare.step(closure(bare, theirs, iter([])))
        guarded.check()
    assert_same(ours, theirs)
    assert (protected.stats.steps, protected.stats.skipped) == (6, 3)


@pytest.mark.filterwarnings("ignore:guarded.protect")
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.SGD])
def test_sparse_gradients(kind, mode):
    table = nn.Embedding(5, 2, sparse=True)
    twin = copy.deepcopy(table)
    protected, bare = guarded.protect(kind(table.parameters())), kind(twin.parameters())
    with delivery(mode):
        for model, optimizer, factors in [
            (table, protected, [1, math.nan, 1]),
            (twin, bare, [1, 1]),
        ]:
            for factor in factors:
                optimizer.zero_grad()
                (model(torch.tensor([1, 1, 3])).sum() * factor).backward()
                optimizer.step()
    assert_same(table.weight, twin.weight)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_on_the_bare_optimizer_makes_no_step_wait():
    weight = torch.nn.Parameter(torch.ones(2))
    bare = torch.optim.AdamW([weight])
    scheduler = torch.optim.lr_scheduler.LinearLR(bare)
    optimizer, waits = guarded.protect(bare), []
    with guarded.testing.held_back(2) as clock:
        for _ in range(4):
            weight.grad = torch.ones(2)
            optimizer.step()
            scheduler.step()
            clock.tick()
            waits.append(clock.waits)
    assert waits == [1] * 4  # the first step creates the state
