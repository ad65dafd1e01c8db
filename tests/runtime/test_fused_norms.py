import pytest
import torch
from support import compiled
from torch import nn

import guarded


def norms_of(model):
    return {name: p.grad.double().norm() for name, p in model.named_parameters()}


def assert_norms(expected):
    torch.testing.assert_close(guarded.backward_norms(), expected, rtol=1e-6, atol=0)


class Tied(nn.Module):
    def __init__(self, between=lambda: None):
        super().__init__()
        self.between = between
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        x = self.first(x).tanh()
        self.between()
        return self.second(x).square().sum()


def step(model, function=None):
    model.zero_grad()
    (model if function is None else function)(torch.randn(2, 4)).backward()


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("between", [lambda: None, torch._dynamo.graph_break])
def test_the_norms_are_those_of_the_gradients_also_of_tied_weights(delivery, between, steps):
    model = Tied(between)
    function = compiled(model)
    for _ in range(steps):
        step(model, function)
    assert_norms(norms_of(model))
    assert all(norm.dim() == 0 for norm in guarded.backward_norms().values())


@pytest.mark.parametrize("steps", [1, 5])
def test_a_weight_that_eager_code_also_uses_has_its_whole_norm(steps):
    model = Tied()
    second = model.second
    model.second = compiled(second)
    for _ in range(steps):
        step(model)
    weight, bias = (p.grad.double().norm() for p in second.parameters())
    assert_norms({"first.weight": weight, "second.bias": bias})


def test_blocks_that_share_a_graph_have_their_own_names():
    model = nn.Sequential(*[Tied() for _ in range(2)])
    model.forward = lambda x: model[0](x) + model[1](x)
    for block in model:
        block.compile(backend=guarded.backend(inner="aot_eager"))
    step(model)
    assert_norms(norms_of(model))


@pytest.mark.parametrize("steps", [1, 5])
def test_the_norms_are_of_the_last_backward_alone(steps):
    model, x = Tied(), torch.randn(2, 4)
    function = compiled(model)
    function(x).backward()
    expected = norms_of(model)
    for _ in range(steps):
        function(x).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    assert_norms(expected)


def test_a_sum_from_two_graphs_that_has_been_changed_since_is_refused():
    model = Tied(torch._dynamo.graph_break)
    step(model, compiled(model))
    model.first.weight.grad.mul_(2)
    with pytest.raises(RuntimeError, match=r"first\.weight.*several graphs"):
        guarded.backward_norms()


def test_huge_finite_gradients_have_a_finite_norm():
    model = nn.Linear(4, 1, bias=False)
    compiled(model)(torch.full((4,), 1e25)).backward()
    assert guarded.backward_norms()["weight"].item() == pytest.approx(2e25)


def test_a_sparse_gradient_with_a_repeated_index_has_its_norm():
    model = nn.Embedding(4, 1, sparse=True)
    compiled(model)(torch.tensor([1, 1])).sum().backward()
    assert guarded.backward_norms()["weight"].item() == pytest.approx(2)


def test_an_input_that_requires_grad_is_no_parameter():
    model = nn.Linear(4, 1)
    compiled(model)(torch.ones(4, requires_grad=True)).backward()
    assert set(guarded.backward_norms()) == {"weight", "bias"}


def test_before_any_backward_there_is_an_error():
    with pytest.raises(RuntimeError, match="no backward"):
        guarded.backward_norms()
