"""Memory stays flat, whether or not anybody reads the verdicts."""

import collections
import contextlib
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from support import compiled, fault_of
from torch import nn

import guarded
from guarded.records.memory import Kept
from guarded.records.record import Record, Step
from guarded.records.verdict import Readings, Verdict
from guarded.runtime import pending
from guarded.testing import held_back

GOOD, BAD = torch.ones(3), -torch.ones(3)


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x):
        y = x * self.weight
        torch._dynamo.graph_break()
        return torch.sqrt(y)


def training(model):
    model.zero_grad()
    model(GOOD).sum().backward()


def faulty(model):
    model.zero_grad()
    model(BAD).sum().backward()


def evaluating(model):
    with torch.no_grad():
        model(GOOD)


def without_backward(model):
    model(GOOD)


@contextlib.contextmanager
def no_collection():
    """Records must go by their reference counts: a collection can be a long way off."""
    gc.freeze()  # which also hides from `records` what was there before
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.unfreeze()


def records():
    kinds = (Record, Step, Readings, Verdict, Kept, torch.Tensor)
    return collections.Counter(kind for kind in map(type, gc.get_objects()) if kind in kinds)


@pytest.mark.parametrize("delay", [None, 3, 10**9], ids=["at_once", "late", "never"])
@pytest.mark.parametrize("step", [training, faulty, evaluating, without_backward])
def test_records_do_not_pile_up(monkeypatch, step, delay):
    monkeypatch.setattr(pending, "BACKLOG", 5)
    model = compiled(
        Root(), on_fault=lambda fault: None, replay_bytes=0 if step is faulty else None
    )
    counts = []
    step(model)
    with held_back(delay) if delay else contextlib.nullcontext() as clock, no_collection():
        for _ in range(2):
            for _ in range(12):
                step(model)
                if clock:
                    clock.tick()
            counts.append(records())
    assert counts[0] == counts[1]


def test_a_graph_that_comes_to_hang_on_its_own_input_is_freed():
    exp, x = compiled(lambda x: x.exp()), torch.ones(3, requires_grad=True) * 1
    exp(x)
    x += exp(x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_a_loss_that_is_kept_holds_no_input(delivery):
    model, x = compiled(Root()), torch.ones(3)
    model(GOOD).sum().backward()
    loss, alive = model(x).sum(), weakref.ref(x)
    del x
    loss.backward()
    guarded.check()
    assert alive() is None


@pytest.mark.parametrize("had_fault", [False, True])
def test_a_deleted_model_is_freed(delivery, had_fault):
    model = Root()
    function = compiled(model)
    training(function)
    if had_fault:
        with contextlib.suppress(guarded.NonFiniteError):
            faulty(function)
            guarded.check()
    guarded.check()
    alive = [weakref.ref(model), weakref.ref(model.weight)]
    del model, function
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_a_fault_beyond_the_backlog_is_not_lost(monkeypatch):
    monkeypatch.setattr(pending, "BACKLOG", 8)
    model = compiled(Root())

    def run():
        faulty(model)
        for _ in range(20):
            training(model)

    with held_back(10**9):
        assert fault_of(run).step == 0


def test_a_fault_that_never_met_a_safe_point_is_printed_at_exit():
    script = (
        "import torch\n"
        "options = {'guarded.inner': 'aot_eager'}\n"
        "loss = torch.compile(lambda x: x.log().sum(), backend='guarded', options=options)\n"
        "loss(-torch.ones(2, requires_grad=True))\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "still pending: NaN born in the forward pass of `log`" in done.stderr
