"""A loss is what a backward uses, and the one in `metrics()` is the one that was trained on."""

import math

import pytest
import torch
from support import compiled, fault_of
from torch import nn
from torch.utils.checkpoint import checkpoint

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


def infinite_if(is_bad, out):
    """A loss whose gradients stay finite."""
    return (out - (math.inf if is_bad else 0.0)).abs().mean()


def has_moved(model, optimizer):
    before = model.weight.clone()
    optimizer.step()
    guarded.check()
    return not torch.equal(before, model.weight)


def trained(model):
    return compiled(model), guarded.protect(torch.optim.SGD(model.parameters(), 0.1))


def test_a_probed_loss_is_in_each_backward_through_its_graph(delivery, caplog):
    forward, optimizer = trained(model := nn.Linear(4, 4))
    for is_bad in (False, True, False):
        loss = guarded.probe_loss(infinite_if(is_bad, forward(torch.ones(4))))
        torch.autograd.grad(loss, model.weight, retain_graph=True)
        optimizer.zero_grad()
        loss.backward()
        assert has_moved(model, optimizer) != is_bad
    assert [message[:14] for message in caplog.messages] == ["Skipped step 1"]


def test_a_bad_loss_skips_its_optimizer_though_another_has_gone_back_first(delivery):
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 4)
    (make, of_maker), (judge, of_critic) = trained(maker), trained(critic)
    for is_bad in (False, True, False):
        scores = judge(made := make(torch.ones(4)))
        first = guarded.probe_loss(scores.mean())
        second = guarded.probe_loss(infinite_if(is_bad, made) - scores.mean())
        of_critic.zero_grad(), of_maker.zero_grad()
        first.backward(inputs=[*critic.parameters()], retain_graph=True)
        second.backward(inputs=[*maker.parameters()])
        of_critic.step()
        assert has_moved(maker, of_maker) != is_bad


@pytest.mark.parametrize("is_after_the_step", [False, True])
def test_a_loss_that_is_probed_late_never_skips_the_next_step(is_after_the_step, delivery, caplog):
    forward, optimizer = trained(model := nn.Linear(4, 4))
    for is_bad in (False, True, False):
        optimizer.zero_grad()
        (loss := infinite_if(is_bad, forward(torch.ones(4)))).backward()
        if is_after_the_step:
            assert has_moved(model, optimizer)
        guarded.probe_loss(loss)
        if not is_after_the_step:
            assert has_moved(model, optimizer) != is_bad
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_loss_inside_a_checkpoint_skips_its_step(use_reentrant, delivery):
    class WithLoss(nn.Linear):
        def forward(self, x, target):
            return (super().forward(x) - target).abs().mean()

    forward, optimizer = trained(model := WithLoss(4, 4))
    for target in (0.0, math.inf, 0.0):
        optimizer.zero_grad()
        given = torch.ones(4, requires_grad=True), torch.tensor(target)
        checkpoint(forward, *given, use_reentrant=use_reentrant).backward()
        assert has_moved(model, optimizer) == (target == 0)
