"""Gradients that matter, and the end of a whole backward as a safe point."""

import pytest
import torch
from support import compiled, fault_of, source_of
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import guarded
from guarded.runtime import norms
from guarded.testing import held_back

GOOD, ZERO = torch.ones(3), torch.zeros(3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x, scale):
        return torch.sqrt(x * self.weight * scale) + 1


class Stack(nn.Module):
    def __init__(self, call=lambda block, *args: block(*args), **options):
        super().__init__()
        self.call, self.blocks = call, nn.ModuleList(Block() for _ in range(3))
        for block in self.blocks:
            block.compile(backend=guarded.backend(inner="aot_eager", **options))

    def forward(self, x, bad=None):
        for index, block in enumerate(self.blocks):
            x = self.call(block, x, ZERO if index == bad else GOOD)
        return x.sum()


def test_a_bad_gradient_under_an_eager_loss_is_a_fault(delivery):
    block = compiled(Block())
    fault = fault_of(lambda: block(GOOD, ZERO).sum().backward())
    assert (fault.phase, fault.op, fault.exact) == ("backward", "sqrt", True)


def test_nothing_is_raised_until_the_whole_backward_is_over():
    model, order = Stack(), []
    x = torch.ones(3, requires_grad=True)

    def last_hook(_):
        guarded.check()  # no safe point
        torch.autograd.Variable._execution_engine.queue_callback(lambda: order.append("callback"))

    x.register_hook(last_hook)
    with pytest.raises(guarded.NonFiniteError):
        model(x, bad=2).backward()
    assert order == ["callback"]
    assert all(p.grad is not None for p in model.parameters())


def test_a_gradient_that_is_masked_before_any_leaf_is_no_fault(delivery):
    weight = torch.ones(3, requires_grad=True)
    hidden = weight * 0
    hidden.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    compiled(lambda x: x.sqrt())(hidden).sum().backward()
    guarded.check()
    assert weight.grad.isfinite().all()


def test_a_gradient_that_reaches_a_leaf_through_eager_code_is_a_fault(delivery):
    table = nn.Embedding(2, 3)
    root = compiled(lambda x: (x * 0).sqrt())
    fault = fault_of(lambda: root(table(torch.tensor([1]))).sum().backward())
    assert (fault.phase, fault.op) == ("backward", "sqrt")


def test_leaves_behind_an_eager_residual_stream_are_probed_once(monkeypatch):
    leaf, probed = torch.ones(3, requires_grad=True), []
    real = norms.norms_of
    monkeypatch.setattr(
        norms, "norms_of", lambda some, *rest: probed.extend(some) or real(some, *rest)
    )
    block, x = compiled(lambda x: x.sin()), leaf * 2
    with held_back(1):
        for _ in range(5):
            x = x + block(x)
        x.sum().backward()
    assert len(probed) == 1


def test_autograd_grad_is_guarded(delivery):
    x = torch.zeros(3, requires_grad=True)
    loss = compiled(lambda x: x.sqrt().sum())(x)
    assert fault_of(lambda: torch.autograd.grad(loss, x)).op == "sqrt"


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpointed_block_is_blamed_at_the_end_of_the_outer_backward(
    delivery, reentrant, nested
):
    def call(block, *args):
        if nested:
            return checkpoint(
                lambda *a: checkpoint(block, *a, use_reentrant=reentrant),
                *args,
                use_reentrant=reentrant,
            )
        return checkpoint(block, *args, use_reentrant=reentrant)

    model, x = Stack(call), torch.ones(3, requires_grad=True)
    guarded.register(model)
    model(x).backward()
    guarded.check()
    model.zero_grad()
    fault = fault_of(lambda: model(x, bad=1).backward())
    assert (fault.phase, fault.module, fault.step, fault.exact) == ("backward", "blocks.1", 1, True)
    assert all(p.grad is not None for p in model.parameters())
    guarded.check()


def test_reentrant_checkpoints_under_a_plain_function_are_one_step():
    block, x = compiled(Block()), torch.ones(3, requires_grad=True)
    for scale in (GOOD, GOOD, ZERO):
        x = checkpoint(block, x, scale, use_reentrant=True)
    assert fault_of(lambda: x.sum().backward()).step == 0


def test_the_second_backward_of_a_retained_graph_is_blamed_exactly(delivery):
    weight = torch.ones(3, requires_grad=True)
    function = compiled(lambda x: (x * weight).exp())
    result = function(torch.full((3,), 80.0))
    result.backward(GOOD * 1e-30, retain_graph=True)
    guarded.check()
    fault = fault_of(lambda: result.backward(GOOD * 1e30))
    assert (fault.phase, fault.op, fault.exact) == ("backward", "exp", True)


def test_of_several_forwards_before_one_backward_the_bad_one_is_blamed(delivery):
    model = nn.ModuleList([Block(), Block()])
    guarded.register(model)
    first, second = map(compiled, model)
    fault = fault_of(lambda: (first(GOOD, ZERO) + second(GOOD, GOOD)).sum().backward())
    assert (fault.module, fault.exact) == ("0", True)
    guarded.check()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_backward_that_fails_loses_no_fault_and_training_goes_on(delivery, error):
    def fail(_):
        raise error

    model, x = Stack(), torch.ones(3, requires_grad=True)
    hook = x.register_hook(fail)
    with pytest.raises(error):
        model(x, bad=2).backward()
    hook.remove()
    assert fault_of(lambda: None).module == "blocks.2"
    model.zero_grad()
    model(x).backward()
    guarded.check()
    assert fault_of(lambda: model(x, bad=0).backward()).module == "blocks.0"


def test_a_compiled_training_step_is_guarded_and_compiles_nothing_of_ours(delivery):
    def run(backend, scales):
        torch.compiler.reset()
        counters.clear()
        block = Block()

        @torch.compile(backend=backend)
        def step(scale):
            block.weight.grad = None
            loss = block(torch.ones(3), scale).sum()
            loss.backward()
            return loss.detach()

        for scale in scales:
            step(scale)
        return dict(counters["frames"]), counters["stats"]["unique_graphs"]

    ours = guarded.backend(inner="aot_eager")
    assert run(ours, [GOOD] * 2) == run("aot_eager", [GOOD] * 2)
    fault = fault_of(lambda: run(ours, [GOOD, ZERO]))
    assert (fault.phase, fault.exact) == ("backward", True)
    assert "torch.sqrt" in source_of(fault)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("rerun", [False, True])
def test_a_forward_fault_is_not_blamed_on_the_input_of_a_later_checkpoint(
    delivery, reentrant, rerun
):
    def call(block, x, scale):
        return checkpoint(block, x, 2 * scale - 1, use_reentrant=reentrant)

    model, x = Stack(call, rerun=rerun), torch.ones(3, requires_grad=True)
    fault = fault_of(lambda: model(x, bad=1).backward())
    assert (fault.phase, fault.module, fault.op, fault.exact) == (
        "forward",
        "blocks.1",
        "sqrt",
        True,
    )
