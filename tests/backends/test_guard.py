"""What torch.compile accepts is accepted: no alarm on good input, and a planted fault is found."""

import pytest
import torch
from support import compiled, fault_of, source_of
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import guarded


@torch.library.custom_op("guarded_tests::root", mutates_args=())
def custom_root(x: torch.Tensor) -> torch.Tensor:
    return x.sqrt()


custom_root.register_fake(torch.empty_like)
custom_root.register_autograd(
    lambda ctx, gradient: gradient / (2 * ctx.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.sqrt()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


# Each takes a positive 4 x 4 tensor. A negative one is a forward fault, zeros a backward fault.
def autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return (x @ torch.ones(4, 4)).sqrt()


def checkpointing(x):
    return checkpoint(lambda x: x.sqrt().sin(), x, use_reentrant=False)


def dropout(x):
    return F.dropout(x.sqrt(), 0.1)


def checkpointed_dropout(x):
    return checkpoint(lambda x: F.dropout(x.sqrt(), 0.1).sin(), x, use_reentrant=False)


def data_dependent_shape(x):
    return x[x < 5].sqrt()


def data_dependent_scalar(x):
    return (x * x.detach().abs().amax().item()).sqrt()


def cond(x):
    return torch.cond(x.sum() < 100, lambda x: x.sqrt(), lambda x: x.cos(), (x,))


def attention(x):
    heads = x.sqrt()[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def custom_operator(x):
    return custom_root(x)


def custom_function(x):
    return Root.apply(x)


def vmap(x):
    return torch.func.vmap(lambda row: row.sqrt())(x)


def complex_numbers(x):
    return torch.view_as_real(torch.complex(x.sqrt(), x))


def in_place(x):
    return (x * 1).sqrt_()


def views(x):
    return x.sqrt().t()[1:].unbind()[0]


FEATURES = [
    checkpointed_dropout,
    *(autocast, checkpointing, dropout, data_dependent_shape, data_dependent_scalar, cond),
    *(attention, custom_operator, custom_function, vmap, complex_numbers, in_place, views),
]


def run(function, value):
    x = torch.full((4, 4), value, requires_grad=True)
    function(x).backward()
    return x.grad


def assert_found(feature, inner):
    def loss(x):
        return feature(x).float().sum()

    function = torch.compile(loss, backend=guarded.backend(inner=inner), fullgraph=True)
    gradient = run(function, 2.0)
    guarded.check()
    if feature not in (dropout, checkpointed_dropout):
        torch.testing.assert_close(gradient, run(loss, 2.0))
    for value, phase in ((-1.0, "forward"), (0.0, "backward")):
        fault = fault_of(lambda: run(function, value))  # noqa: B023
        assert (fault.phase, fault.exact, fault.file) == (phase, True, __file__), fault
        line = source_of(fault).lower()
        assert "sqrt" in line or "root" in line or "gradient /" in line, fault


@pytest.fixture
def captures_data():
    settings = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(settings):
        yield


@pytest.mark.usefixtures("captures_data")
@pytest.mark.parametrize("feature", FEATURES)
def test_a_fault_is_found_and_blamed(feature):
    assert_found(feature, "aot_eager")


@pytest.mark.usefixtures("captures_data")
@pytest.mark.parametrize("feature", [data_dependent_shape, cond, checkpointed_dropout])
def test_a_fault_is_found_and_blamed_under_inductor(feature):
    assert_found(feature, "inductor")


def test_a_while_loop_is_guarded():
    def halve(x):
        start = torch.zeros((), dtype=torch.int64), x
        return torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x.sqrt()), start)[1]

    function = compiled(halve)
    assert torch.equal(function(torch.full((2,), 16.0)), torch.full((2,), 2.0))
    assert "while_loop" in source_of(fault_of(lambda: function(-torch.ones(2))))


def test_flex_attention_is_guarded():
    def attend(x):
        heads = x.sqrt()[None, None]
        return flex_attention(heads, heads, heads, lambda score, b, h, i, j: score + (i - j))

    function, x = compiled(attend), torch.rand(16, 16)
    torch.testing.assert_close(function(x), attend(x))
    assert "x.sqrt()" in source_of(fault_of(lambda: function(-x)))


def test_a_gradient_from_torch_func_is_a_result():
    function = compiled(torch.func.grad(lambda x: (x * 0).sqrt().sum() + x.sum()))
    assert fault_of(lambda: function(torch.ones(2))).exact
    healthy = compiled(torch.func.vmap(torch.func.grad(lambda x: x.sqrt().sum())))
    assert torch.equal(healthy(torch.ones(2, 2)), torch.full((2, 2), 0.5))


@pytest.mark.parametrize(("second", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_each_part_of_a_tensor_subclass_is_probed(second, phase):
    function = compiled(lambda x: x.sqrt().sum())

    def step(second):
        x = TwoTensor(torch.ones(3), torch.full((3,), second)).requires_grad_()
        function(x).backward()

    step(4.0)
    fault = fault_of(lambda: step(second))
    assert (fault.phase, fault.op) == (phase, "sqrt")


def test_a_nested_tensor_is_guarded():
    function = compiled(lambda x: x.sqrt())

    def jagged(value):
        rows = [torch.ones(2, 3), torch.full((3, 3), value)]
        return torch.nested.nested_tensor(rows, layout=torch.jagged)

    function(jagged(1.0))
    assert fault_of(lambda: function(jagged(-1.0))).op == "sqrt"


def test_a_sparse_gradient_is_guarded():
    table = nn.Embedding(4, 3, sparse=True)
    function = compiled(lambda tokens, scale: (table(tokens).abs() * scale).sqrt().sum())
    function(torch.tensor([1, 1]), torch.tensor(1.0)).backward()
    table.zero_grad()
    assert (
        fault_of(lambda: function(torch.tensor([1, 1]), torch.tensor(0.0)).backward()).op == "sqrt"
    )


def test_an_input_that_is_overwritten_after_the_call_hides_no_fault_and_takes_no_blame():
    weight, x = torch.ones(3, requires_grad=True), -torch.ones(3)
    loss = compiled(lambda x: (x + weight * 0).sqrt().sum())(x)
    x.fill_(torch.nan)
    fault = fault_of(loss.backward)
    assert (fault.phase, fault.op) == ("forward", "sqrt")


def test_an_input_that_the_graph_changes_is_changed_once():
    def function(x):
        return x.sub_(2).sqrt()

    x = torch.ones(3)
    assert fault_of(lambda: compiled(function)(x)).op == "sqrt"
    assert torch.equal(x, -torch.ones(3))


def test_the_same_tensor_may_be_given_twice():
    x = torch.zeros(3, requires_grad=True)
    function = compiled(lambda a, b: (a + b).sqrt().sum())
    assert fault_of(lambda: function(x, x).backward()).op == "sqrt"


@pytest.mark.parametrize("x", [torch.arange(3), torch.ones(0), torch.ones(3, device="meta")])
def test_a_graph_with_nothing_to_probe_runs(x):
    assert compiled(lambda x: x + 1)(x).shape == x.shape
    guarded.check()


def test_a_compiled_optimizer_step_is_guarded():
    weight = nn.Parameter(torch.ones(3))
    step = compiled(torch.optim.SGD([weight], lr=0.5).step)
    weight.grad = torch.ones(3)
    step()
    assert torch.equal(weight, torch.full((3,), 0.5))
    weight.grad = torch.full((3,), torch.nan)
    assert fault_of(step).kind == "nan"


def test_frozen_weights_are_guarded():
    model = nn.Sequential(nn.Linear(4, 4), nn.LogSoftmax(1)).eval()
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        function = compiled(model, "inductor")
        function(torch.ones(2, 4))
        assert fault_of(lambda: function(torch.full((2, 4), torch.nan))).kind == "nan"
