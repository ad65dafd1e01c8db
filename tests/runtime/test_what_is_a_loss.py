"""A loss is what a backward uses, and the one in `metrics()` is the one that was trained on."""

import math

import pytest
import torch
from support import compiled, fault_of
from torch import nn

import guarded


class Model(nn.Linear):
    def __init__(self, is_eager=False):
        super().__init__(4, 1)
        self.is_eager = is_eager

    def forward(self, x, term, other):
        out = super().forward(x)
        if self.is_eager:
            return figures(out, term, other)
        return {"figure": out.mean() + other, "loss": out.square().mean() + term, "out": out}


@torch.compiler.disable
def figures(out, term, other):
    return {"figure": out.mean() + other, "loss": out.square().mean() + term, "out": out}


def call(forward, term=0.0, other=0.0):
    return forward(torch.ones(2, 4), torch.tensor(term), torch.tensor(other))


def protected(**options):
    model = Model(**options)
    return compiled(model), guarded.protect(torch.optim.SGD(model.parameters(), 0.0))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="see Versions in docs/limits.md")
@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_only_the_number_that_a_backward_uses_skips_a_step(is_eager, bad, delivery, caplog):
    forward, optimizer = protected(is_eager=is_eager)
    for used in ("loss", "out", "loss", "figure"):
        assert optimizer.stats.skipped == 0
        optimizer.zero_grad()
        call(forward, other=bad)[used].sum().backward()
        optimizer.step()
        guarded.check()
    assert (optimizer.stats.skipped, len(caplog.messages)) == (1, 1)


def test_a_logged_figure_is_no_fault_when_two_forwards_share_a_backward(delivery):
    forward = compiled(Model())
    for _ in range(3):
        (call(forward, other=math.nan)["loss"] + call(forward, other=math.nan)["loss"]).backward()
    guarded.check()
    fault = fault_of(lambda: call(forward, term=math.inf)["loss"].backward())
    assert dict(fault.details)["reached"] == "the loss"


def test_a_nan_is_still_told_when_no_backward_comes(delivery):
    assert fault_of(lambda: call(compiled(Model()), term=math.nan)).tensor == "term"


def test_a_whole_step_has_the_loss_that_it_starts_from(delivery):
    model = Model()

    @compiled
    def step(*arguments):
        results = model(*arguments)
        results["loss"].backward()
        return results["figure"]

    call(step, other=math.nan)
    guarded.check()
    assert fault_of(lambda: call(step, term=math.inf)).tensor == "arguments[1]"


@pytest.mark.parametrize(
    ("total", "is_known"),
    [
        (lambda results: results["loss"], True),
        (lambda results: results["loss"] / 4 * torch.tensor(1024.0), True),
        (lambda results: results["loss"] + results["figure"], False),
        (lambda results: results["loss"] + results["out"].abs().mean(), False),
        (lambda results: results["loss"] * results["figure"], False),
        (lambda results: results["out"].mean(), False),
    ],
)
def test_metrics_has_the_loss_that_was_trained_on_or_none(total, is_known, delivery):
    forward, optimizer = protected()
    for _ in range(2):
        total(results := call(forward)).backward()
        optimizer.step()
        guarded.check()
        wanted = pytest.approx(results["loss"].item()) if is_known else None
        assert optimizer.metrics().get("loss") == wanted


def test_a_probed_loss_takes_the_place_of_a_term_of_it():
    forward, optimizer = protected()
    loss = guarded.probe_loss(call(forward)["loss"] + 5)
    loss.backward()
    optimizer.step()
    assert optimizer.metrics()["loss"] == pytest.approx(loss.item())


def test_a_traced_graph_has_the_same_losses(delivery):
    def both(x, term):
        return x.sum() + term, x.square().sum()

    checked, x = guarded.instrument(torch.fx.symbolic_trace(both)), torch.ones(2).requires_grad_()
    checked(x, torch.tensor(math.nan))[1].backward()
    guarded.check()
    assert fault_of(lambda: checked(x, torch.tensor(math.inf))[0].backward()).kind == "inf"
