"""What was learnt of a graph in one call is not taken for true of a different call."""

import gc
import math

import pytest
import torch
from support import compiled, fault_of
from torch import nn

import guarded
from guarded.runtime import core

needs_results = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="see Versions in docs/limits.md"
)


class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x).tanh()


def batch(value=0.5):
    return torch.full((2, 4), 0.25).index_fill(0, torch.tensor([1]), value)


def protected(model):
    return guarded.protect(torch.optim.SGD(model.parameters(), 0.01))


def skips_of(optimizer, losses):
    """The number of skipped steps after each of these."""
    counts = []
    for loss in losses:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        guarded.check()
        counts.append(optimizer.stats.skipped)
    return counts


def test_a_block_that_was_trained_alone_is_later_found_in_its_model(delivery):
    model = nn.Sequential(compiled(Block()), nn.BatchNorm1d(4))
    optimizer = protected(model)
    alone = [lambda: model[0](batch()).sum()] * 2
    inside = [lambda value=value: model(batch(value)).sum() for value in (0.5, math.nan)]
    assert skips_of(optimizer, alone + inside) == [0, 0, 0, 1]
    assert optimizer.last_fault.module == "0"
    assert model[1].running_mean.isfinite().all()


@needs_results
def test_the_loss_of_a_function_that_is_not_traced_is_probed_whatever_it_returned_before(delivery):
    class Looping(nn.ModuleList):
        def forward(self, x, target=None):
            for block in self:
                x = block(x)
                torch._dynamo.graph_break()
            return x if target is None else (x - target).abs().mean()

    call = compiled(model := Looping([Block()]))
    losses = [lambda: call(batch()).sum()] * 2 + [lambda: call(batch(), batch(math.inf))]
    assert skips_of(protected(model), losses) == [0, 0, 1]


@needs_results
@pytest.mark.filterwarnings("ignore:guarded. a compiled function ran eagerly")
def test_a_model_is_later_found_inside_a_compiled_loss(delivery):
    call = compiled(model := Block())

    @compiled
    def loss_of(targets):
        total = 0
        for target in targets:
            torch._dynamo.graph_break()
            total = total + (call(batch()) - target).abs().mean()
        return total

    losses = [lambda: call(batch()).sum()] * 2 + [lambda: loss_of([batch(math.inf)])]
    assert skips_of(protected(model), losses) == [0, 0, 1]


@needs_results
def test_a_tensor_that_the_model_stores_is_no_result(delivery):
    class Storing(Block):
        def forward(self, x, weights):
            out = super().forward(x)
            self.figure = (out * weights).sum() / weights.sum()
            return out

    call = compiled(Storing())
    for _ in range(3):
        call(batch(), batch()).sum().backward()
    assert call(batch(), torch.zeros(2, 4)).isfinite().all()
    guarded.check()


def test_modules_that_share_all_their_state_are_told_apart(delivery):
    class Shifted(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.register_buffer("shift", shift)

        def forward(self, x):
            return (x + self.shift).sqrt()

    class Model(nn.ModuleList):
        def forward(self, x, between):
            return self[1](self[0](x) + between).sum()

    shift, x = torch.ones(4), batch().requires_grad_()
    model = Model([compiled(Shifted(shift)), compiled(Shifted(shift))])
    for _ in range(2):
        model(x, batch()).backward()
    assert fault_of(lambda: model(x, batch(-9)).backward()).module == "1"


def test_a_slice_that_is_made_in_each_step_leaves_nothing_behind():
    model = nn.Sequential(*(compiled(Block()) for _ in range(3)))
    skips_of(protected(model), [lambda: model[:2](batch()).sum()] * 30)
    gc.collect()
    assert len(core.runtime.bindings) < 10


@pytest.mark.parametrize("protects", [False, True])
def test_a_dropped_forward_with_a_graph_break_is_let_go(protects, delivery):
    class Broken(Block):
        def forward(self, x):
            hidden = super().forward(x)
            torch._dynamo.graph_break()
            return hidden.exp().sum()

    call = compiled(model := Broken())
    _optimizer = protected(model) if protects else None
    for _ in range(10):
        call(batch())
    assert len(core.runtime.forwards) <= 1


@needs_results
def test_an_evaluation_that_is_known_has_the_same_final_results(delivery):
    class Scored(Block):
        def forward(self, x, counts):
            out = super().forward(x)
            return {"loss": nn.functional.mse_loss(out, x), "figure": out.mean() * counts.log()}

    call = compiled(Scored())
    with torch.no_grad():
        for _ in range(3):
            assert call(batch(), -torch.ones(()))["figure"].isnan()
            guarded.check()
        assert fault_of(lambda: call(batch(math.nan), torch.ones(()))).tensor == "x"
