import math

import pytest
import torch
from torch import nn

import guarded

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ORDERS = [2, 1, 0, 0.5, 3, 40, -1, math.inf, -math.inf, "inf"]


def holding(*gradients):
    parameters = [
        nn.Parameter(torch.zeros(g.shape, dtype=g.dtype, device=g.device)) for g in gradients
    ]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    return parameters


def exact(gradients, p=2):
    dense = [g.to_dense().cpu() for g in gradients if g.numel()]
    wide = [g.to(torch.complex128 if g.is_complex() else torch.float64) for g in dense]
    norms = [torch.linalg.vector_norm(g, float(p)) for g in wide]
    return torch.linalg.vector_norm(torch.stack(norms), float(p)).item()


def assorted(device):
    return [
        torch.randn(70, 111, device=device),
        torch.randn(3, 8, 20, 20, device=device).to(memory_format=torch.channels_last),
        torch.randn(0, 3, device=device),
        torch.randn((), device=device),
        torch.randn(5000, device=device).bfloat16(),
        torch.randn(9, device=device).half(),
        torch.randn(4).double(),
        torch.randn(6, dtype=torch.complex64, device=device),
        torch.sparse_coo_tensor([[0, 2, 0]], [[1.0], [2.0], [3.0]], (4, 1), device=device),
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("p", ORDERS)
def test_every_order_and_kind_of_gradient(p, device):
    for gradients in (assorted(device), assorted(device)[:-1]):
        parameters = [*holding(*gradients), nn.Parameter(torch.ones(2))]
        norm = guarded.grad_norm(iter(parameters), p)
        assert norm.shape == ()
        assert norm.item() == pytest.approx(exact(gradients, p), rel=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_clips_every_kind_of_gradient(device):
    gradients = assorted(device)
    parameters = holding(*gradients)
    factor = 2 / exact(gradients)
    guarded.clip_grad_norm_(parameters, torch.tensor([[2.0]]))
    for parameter, before in zip(parameters, gradients, strict=True):
        torch.testing.assert_close(parameter.grad.to_dense(), before.to_dense() * factor)


@pytest.mark.parametrize("max_norm", [0.1, 1e3, math.inf])
@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_matches_torch(max_norm, p):
    gradients = [torch.randn(5, 7), torch.randn(3)]
    ours, theirs = holding(*gradients), holding(*gradients)
    torch.testing.assert_close(
        guarded.clip_grad_norm_(ours, max_norm, p, False, None),
        nn.utils.clip_grad_norm_(theirs, max_norm, p, False, None),
    )
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [torch.randn, lambda n: torch.full((n,), 0.1)])
def test_38_million_elements(make, device):
    parameter = nn.Parameter(torch.empty(38_000_001, device=device))
    parameter.grad = make(38_000_001).to(device)
    squares = sum(part.double().square().sum().item() for part in parameter.grad.split(2**20))
    assert guarded.grad_norm(parameter).item() == pytest.approx(math.sqrt(squares), rel=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("p", [2, 3, 40])
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1e25, torch.float32), (1e-25, torch.float32), (6e4, torch.half), (1e200, torch.float64)],
)
def test_extreme_gradients(size, dtype, p, device):
    parameters = holding(*[torch.full((5000,), size, dtype=dtype, device=device)] * 2)
    norm = guarded.clip_grad_norm_(parameters, 1.0, p)
    assert norm.item() == pytest.approx(size * 10_000 ** (1 / p), rel=1e-5, abs=0)
    if size > 1e5:
        assert guarded.grad_norm(parameters, p).item() == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("p", [2, 1, math.inf])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_bad_gradient_does_not_spread(bad, p):
    parameters = holding(torch.tensor([bad, 1.0]), torch.full((3,), 50.0))
    assert not guarded.clip_grad_norm_(parameters, 1.0, p).isfinite()
    assert parameters[0].grad[1] == 1
    assert parameters[1].grad.tolist() == [50.0] * 3
    with pytest.raises(RuntimeError, match="non-finite"):
        guarded.clip_grad_norm_(parameters, 1.0, p, error_if_nonfinite=True)


def test_no_gradients():
    assert guarded.clip_grad_norm_([nn.Parameter(torch.ones(2))], 1.0, -1).tolist() == 0
    with pytest.warns(UserWarning, match="empty generator"):
        guarded.grad_norm(p for p in ())


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ((nn.Linear(1, 1), 1.0), TypeError, "parameters()"),
        (([{"params": []}], 1.0), TypeError, "dict"),
        (([], -1.0), ValueError, "max_norm"),
        (([], torch.ones(2)), ValueError, r"\[2\]"),
        (([], 1.0, "two"), ValueError, "norm_type"),
    ],
)
def test_bad_input(arguments, error, named):
    with pytest.raises(error, match=named):
        guarded.clip_grad_norm_(*arguments)


@pytest.mark.parametrize(("p", "backend"), [(2, "inductor"), *((p, "aot_eager") for p in ORDERS)])
def test_inside_one_compiled_graph(p, backend):
    gradients = [1e25 * torch.randn(9, 5), torch.randn(4).bfloat16(), torch.randn(0)]
    model = nn.ParameterList([*holding(*gradients), nn.Parameter(torch.ones(1))])
    eager = holding(*gradients)

    @torch.compile(fullgraph=True, backend=backend)
    def clip():
        norm = guarded.grad_norm(model.parameters(), p)
        return norm, guarded.clip_grad_norm_(model.parameters(), 0.5, p, error_if_nonfinite=True)

    expected = guarded.clip_grad_norm_(eager, 0.5, p)
    torch.testing.assert_close(clip(), (expected, expected))
    torch.testing.assert_close([q.grad for q in model][:3], [q.grad for q in eager])


@pytest.mark.parametrize("p", [2, 1, 3, math.inf])
def test_lazy_device_is_never_read(p):
    import torch._lazy.metrics
    import torch._lazy.ts_backend

    if not hasattr(torch._lazy, "started"):
        torch._lazy.started = torch._lazy.ts_backend.init()  # a second call is an error
    gradients = [torch.randn(4, 3), 1e25 * torch.randn(5)]
    parameters = holding(*(gradient.to("lazy") for gradient in gradients))
    torch._lazy.metrics.reset()
    norm = guarded.grad_norm(parameters, p)
    guarded.clip_grad_norm_(parameters, norm.reshape(1) / 2, p)
    scalar = guarded.as_scalar(norm.reshape(1, 1))
    guarded.probe_loss(norm.reshape(1))
    assert [name for name in torch._lazy.metrics.counter_names() if "aten::" in name] == []
    assert scalar.item() == pytest.approx(exact(gradients, p), rel=1e-6)
    assert "aten::_local_scalar_dense" in torch._lazy.metrics.counter_names()
    torch.testing.assert_close(parameters[1].grad.cpu(), gradients[1] / 2)
    guarded.check()


@pytest.mark.parametrize("size", [64, 100_000])
def test_the_test_clock_does_not_change_how_a_norm_is_taken(size):
    def operators():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            guarded.grad_norm(parameters)
        return [event.name for event in profile.events()]

    parameters = holding(torch.randn(size), torch.randn(8))
    at_once = operators()
    with guarded.testing.held_back(2):
        assert operators() == at_once
    assert ("aten::_foreach_norm" in at_once) == (size == 64)
