"""Every row of a report is true, and only what matters is reported."""

import subprocess
import sys

import pytest
import torch
from support import INNERS, compiled, fault_of, source_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import guarded


class Exp(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        scores = x * self.gain
        return torch.exp(scores).softmax(0)


@pytest.mark.parametrize("name", ["price (usd)", "a,b", "men's", "a[0]", "a\\b", "both \" and '"])
@pytest.mark.parametrize("has_weights", [False, True])
def test_a_module_name_is_whole_and_can_be_ignored(name, has_weights):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            gain = nn.Parameter(torch.tensor(1e3)) if has_weights else 1e3
            self.heads = nn.ModuleDict({name: nn.Sequential(Exp(gain))})

        def forward(self, x):
            return self.heads[name](x)

    with torch.no_grad():
        assert fault_of(lambda: compiled(Net())(torch.ones(2))).module == f"heads.{name}.0"
        compiled(Net(), ignore=f"heads.{name}")(torch.ones(2))


def test_without_gradients_the_inputs_are_those_of_the_layer_at_fault():
    model = compiled(nn.Sequential(Exp(1.0), Exp(1.0), Exp(1000.0)))
    fault = fault_of(lambda: model(torch.ones(4)))
    rows = [text for label, text in fault.details if label == "inputs"]
    assert rows == ["scores: float32[4], min 250, max 250"]


@pytest.mark.parametrize("inner", INNERS)
def test_blame_passes_through_a_checkpointed_dropout(inner):
    def block(x):
        logs = x.log()
        return x + nn.functional.dropout(logs, 0.1)

    loss = compiled(lambda x: checkpoint(block, x, use_reentrant=False).sum(), inner)
    fault = fault_of(lambda: loss(torch.full((64,), -1.0, requires_grad=True)).backward())
    assert (source_of(fault), fault.exact) == ("logs = x.log()", True)


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: (y.clamp(0, 1) * 255).round().to(torch.uint8).permute(1, 0),
        lambda y: y.argmax(1),
        lambda y: y.max(1).indices.int(),
        lambda y: torch.cat([y.topk(1).indices, y.new_zeros(2, 1, dtype=torch.long)], 1),
    ],
    ids=["uint8", "argmax", "max", "topk"],
)
def test_a_nan_that_integers_would_hide_is_a_fault_and_a_mask_is_not(hide, delivery):
    function = compiled(lambda x: hide(x.log()))
    function(torch.eye(2))
    guarded.check()
    fault = fault_of(lambda: function(-torch.ones(2, 2)))
    assert (fault.op, fault.exact) == ("log", True)


def test_a_test_for_nan_and_a_nan_that_is_replaced_first_are_no_faults(delivery):
    found = compiled(lambda x: (x.log().isnan().long(), x.log().nan_to_num().long()))(
        -torch.ones(2)
    )
    guarded.check()
    assert [value.tolist() for value in found] == [[1, 1], [0, 0]]


def test_a_ratio_of_counts_is_no_fault_but_a_mean_over_nothing_is(delivery):
    nothing = torch.zeros(3, dtype=torch.bool)
    assert compiled(lambda a, b: (a & b).sum() / (a | b).float().sum())(nothing, nothing).isnan()
    guarded.check()
    mean = compiled(lambda x, used: (x * used).sum() / used.sum())
    assert fault_of(lambda: mean(torch.ones(3), nothing)).op == "div"


def test_an_output_that_is_only_logged_gets_the_advice_to_detach_it():
    weight = torch.ones(2, requires_grad=True)
    both = compiled(lambda used: (weight.sum(), (weight * used).sum() / used.sum()))
    assert "detach it" in str(fault_of(lambda: both(torch.zeros(2))[0].backward()))
    alone = compiled(lambda used: (weight * used).sum() / used.sum())
    assert "detach it" not in str(fault_of(lambda: alone(torch.zeros(2)).backward()))


def test_a_nan_that_only_the_compiled_code_makes_points_at_the_compiler():
    def sharpen(x, gain):  # the maximum is subtracted from a product that is rounded otherwise
        return (x.view(-1, 2).sin().t()[0] * gain).softmax(0)

    batch = torch.randn(10, 5), torch.tensor([1e14])
    if torch.compile(sharpen)(*batch).isfinite().all():
        pytest.skip("this Inductor computes it as eager code does")
    why = dict(fault_of(lambda: compiled(sharpen, "inductor")(*batch)).details)["why"]
    assert "suspect the compiler" in why
    assert "transient" not in why


@pytest.mark.parametrize("value", [1.0, -2.0])
def test_when_another_error_ends_the_program_a_nan_before_it_is_reported(value):
    script = (
        "import torch, guarded\n"
        "layer = torch.nn.Linear(2, 2)\n"
        "backend = guarded.backend(inner='aot_eager')\n"
        "encode = torch.compile(lambda x: layer(x.log1p()), backend=backend)\n"
        f"torch.distributions.Normal(encode(torch.full((2,), {value})), -1.0, validate_args=True)\n"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ValueError" in errors
    assert ("born in the forward pass of `log1p`" in errors) == (value < 0)


def test_a_derivative_is_named_for_its_operator_when_only_the_backward_runs_that():
    first, last = nn.Linear(4, 4), nn.Linear(4, 4)

    def loss(x, gain):
        hidden = first(x)
        size = torch.sqrt((hidden.square() + 1) * gain)
        return last(hidden.tanh() + 0 * size).sum()  # Inductor drops the product from the forward

    loss = compiled(loss, "inductor", replay_bytes=0)
    assert fault_of(lambda: loss(torch.ones(2, 4), torch.tensor(-1.0)).backward()).op == "sqrt"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="see Versions in docs/limits.md")
@pytest.mark.parametrize("figure", [lambda y: y.sum() / y.sum(), lambda y: y.square().sum().sqrt()])
def test_a_figure_that_spoils_the_gradients_is_called_unused_only_if_it_is(figure):
    weight, logged = nn.Parameter(torch.ones(2)), []

    @compiled
    def loss_of(x):
        logged.append(figure(weight * x))
        return weight.sum()

    unused = fault_of(lambda: loss_of(torch.zeros(2)).backward())
    assert "unused" in dict(unused.details)["why"]
    used = fault_of(lambda: (loss_of(torch.zeros(2)) + logged[-1]).backward())
    assert "unused" not in dict(used.details).get("why", "")


def test_a_variance_that_overflows_is_not_said_to_have_one_element():
    fault = fault_of(lambda: compiled(lambda x: x.var())(torch.tensor([0.0, 6e4]).half()))
    assert "float16" in dict(fault.details)["why"]
