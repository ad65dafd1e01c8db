import math

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from guarded.passes import add_grad_norm, add_probes


def norm_of(*tensors):
    return math.sqrt(sum(t.to(torch.complex128).abs().square().sum().item() for t in tensors))


def linear_graph(dtype=torch.float32, **options):
    """Its gradient is its second argument."""
    gradient = torch.func.grad(lambda w, x: (w * x).sum().real)
    return make_fx(gradient, **options)(*(torch.ones(3, dtype=dtype) for _ in range(2)))


def test_the_total_of_a_model_with_its_loss_left_out():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    weights, x = {n: p.detach() for n, p in model.named_parameters()}, torch.randn(5, 4)

    def loss(weights, x):
        y = torch.func.functional_call(model, weights, x)
        return y.square().mean() + 100, y

    step = torch.func.grad_and_value(loss, has_aux=True)
    gm = add_grad_norm(make_fx(step)(weights, x)).graph_module
    *results, norm = gm(weights, x)
    torch.testing.assert_close(tuple(results), step(weights, x))
    assert norm.shape == ()
    assert norm.item() == pytest.approx(norm_of(*results[0].values()), rel=1e-12)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
def test_the_norm_is_right_where_squares_overflow(dtype):
    gm, large = add_grad_norm(linear_graph(dtype)).graph_module, torch.finfo(dtype).max / 4
    x = torch.tensor([large, -large, 0], dtype=dtype)
    assert gm(torch.zeros_like(x), x)[1].item() == pytest.approx(large * math.sqrt(2), rel=1e-6)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_gradient_shows(value):
    gm = add_grad_norm(linear_graph()).graph_module
    assert str(gm(torch.ones(3), torch.tensor([1, value, 1]))[1].item()) == str(value)


def test_dynamic_shapes_and_compilation():
    gm = add_grad_norm(linear_graph(tracing_mode="symbolic")).graph_module
    compiled = torch.compile(gm, backend="aot_eager", fullgraph=True, dynamic=True)
    for size in (4, 9, 0):
        assert compiled(torch.ones(size), torch.ones(size))[1].item() == pytest.approx(
            math.sqrt(size)
        )


def test_a_gradient_that_two_weights_share_counts_twice():
    gradient = torch.func.grad(lambda a, b: (a + b).square().sum(), argnums=(0, 1))
    gm = add_grad_norm(make_fx(gradient)(torch.ones(2), torch.ones(2))).graph_module
    assert gm(torch.ones(2), torch.ones(2))[-1].item() == pytest.approx(8)


def test_the_gradients_can_be_named():
    gm = torch.fx.symbolic_trace(lambda x: (x * 3, x * 100, x * 4))
    assert add_grad_norm(gm, outputs=[0, -1, 2]).graph_module(torch.ones(1))[
        -1
    ].item() == pytest.approx(5)


def test_it_is_safe_to_apply_twice_and_after_the_probes():
    gm = add_probes(linear_graph()).graph_module
    assert add_grad_norm(gm).modified
    assert not add_grad_norm(gm).modified
    _, _, norm = gm(torch.ones(3), torch.tensor([3.0, 4.0, 0.0]))
    assert norm.item() == pytest.approx(5)


def test_bad_input_changes_nothing():
    gm = make_fx(lambda x: x * torch.ones_like(x.sum()))(torch.ones(2))
    code = gm.code
    with pytest.raises(ValueError, match="no output comes from autograd"):
        add_grad_norm(gm)
    with pytest.raises(ValueError, match="among 1 outputs"):
        add_grad_norm(gm, outputs=[1])
    with pytest.raises(TypeError, match="trace it first"):
        add_grad_norm(torch.sin)
    gm.recompile()
    assert gm.code == code
