"""What counts as a fault without gradients, also when another error comes first."""

import traceback

import pytest
import torch
from support import INNERS, compiled, fault_of, source_of
from torch import nn

import guarded

NEGATIVE = torch.tensor([-1.0, 2.0])
FROM_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="see Versions in docs/limits.md")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("replay_bytes", [None, 0])
def test_an_inf_that_was_born_by_overflow(replay_bytes, delivery):
    head, hidden = nn.Linear(4, 6).half(), torch.full((1, 4), 100.0).half()
    nn.init.constant_(head.weight, 200.0)
    fault = fault_of(lambda: compiled(head, replay_bytes=replay_bytes)(hidden))
    assert (fault.phase, fault.kind, fault.exact) == ("forward", "inf", replay_bytes is None)


@pytest.mark.parametrize("replay_bytes", [None, 0])
@pytest.mark.parametrize(
    "mask",
    [
        lambda x: x.masked_fill(x < 0, -torch.inf),
        lambda x: x + (x > 0).to(x.dtype).log(),
        lambda x: torch.where(x < 0, torch.inf, x) * 2,
        lambda x: x * 100 + (x < 0).to(x.dtype) * torch.finfo(x.dtype).min,
    ],
)
def test_an_inf_that_is_a_mask(mask, replay_bytes):
    assert compiled(mask, replay_bytes=replay_bytes)(NEGATIVE.half()).isinf().any()
    guarded.check()


@pytest.mark.parametrize("inner", INNERS)
@pytest.mark.parametrize("eagerly", [False, True])
def test_the_error_of_a_sampler_carries_the_report(inner, eagerly):
    head, hidden = nn.Linear(4, 6), torch.full((1, 4), 1e30)
    nn.init.constant_(head.weight, 1e30)
    pick = torch.compiler.disable(torch.multinomial) if eagerly else torch.multinomial
    with pytest.raises(RuntimeError, match="probability tensor") as caught:
        compiled(lambda h: pick(head(h).float().softmax(-1), 1), inner)(hidden)
    text = "".join(traceback.format_exception_only(caught.value))
    assert text.count("Inf born in the forward pass of") == 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Inductor drops the cast to float16")
@pytest.mark.parametrize("inner", INNERS)
def test_float16_logits_that_overflow_before_a_sampler(inner):
    """Inductor fuses so small a product with its softmax, where it stays finite."""
    head = nn.Linear(4, 6).half()
    nn.init.constant_(head.weight, 200.0)
    sample = compiled(lambda h: torch.multinomial(head(h).float().softmax(-1), 1), inner)
    sample(torch.ones(1, 4).half())
    with pytest.raises((RuntimeError, guarded.NonFiniteError)) as caught:
        sample(torch.full((1, 4), 100.0).half())
    text = "".join(traceback.format_exception_only(caught.value))
    assert "Inf born in the forward pass of `addmm`" in text


def test_a_nan_that_sampling_by_the_cumulative_sum_hides(delivery):
    def sample(x):
        weights = x.sqrt()
        return torch.searchsorted(weights.cumsum(-1), torch.rand(1) * weights.sum())

    function = compiled(sample)
    function(NEGATIVE.abs())
    assert source_of(fault_of(lambda: function(NEGATIVE))) == "weights = x.sqrt()"


def test_another_error_of_a_healthy_graph_carries_none():
    with pytest.raises((IndexError, RuntimeError)) as caught:
        compiled(lambda x, i: x.log().gather(0, i))(torch.ones(2), torch.tensor([5]))
    assert "guarded" not in "".join(traceback.format_exception_only(caught.value))


def test_check_in_a_handler_adds_the_report():
    with torch.enable_grad():
        mean = compiled(lambda x: x.log() * 2)(NEGATIVE.clone().requires_grad_())
    try:
        torch.distributions.Normal(mean, 1.0, validate_args=True)
    except ValueError as error:
        guarded.check()
        text = "".join(traceback.format_exception_only(error))
    assert "born in the forward pass of `log`" in text


@FROM_2_13
@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y.mean().item(),
        lambda y: {"score": float(y.sum())},
        lambda y: y.tolist(),
        lambda y: y.numpy(),
        lambda y: torch.compiler.disable(torch.Tensor.numpy)(y),
    ],
    ids=["item", "float", "list", "array", "eager array"],
)
def test_a_nan_that_is_returned_as_a_number_or_an_array(convert, delivery):
    def score(x):
        logged = x.log()
        return convert(logged)

    function = compiled(score)
    function(NEGATIVE.abs())
    fault = fault_of(lambda: function(NEGATIVE))
    assert (fault.op, source_of(fault)) == ("log", "logged = x.log()")


def test_a_ratio_of_counts_is_no_fault_as_a_number_either():
    def recall(x):
        return ((x > 5).sum() / (x > 4).sum()).item()

    assert compiled(recall)(NEGATIVE) != compiled(recall)(NEGATIVE)
    guarded.check()


@torch.library.custom_op("guarded_tests::flaky", mutates_args=())
def flaky(x: torch.Tensor) -> torch.Tensor:
    return x * factors.pop()


flaky.register_fake(torch.empty_like)
factors = []


def test_a_nan_that_does_not_come_back_is_transient():
    factors[:] = [1.0] * 8 + [torch.nan]
    why = dict(fault_of(lambda: compiled(lambda x: flaky(x) + 1)(NEGATIVE)).details)["why"]
    assert "transient" in why
    assert "compiler" not in why


def test_operands_from_an_overwritten_buffer_are_not_shown_as_the_inputs():
    class Decay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.full((2,), -5.0))

        def forward(self, x):
            y = (self.level * x.abs()).log()
            self.level -= 1
            return y

    labels = dict(fault_of(lambda: compiled(Decay())(NEGATIVE)).details)
    assert "inputs" not in labels
    assert "later weights or buffers" in labels["replayed"]


def test_a_figure_that_a_whole_step_returns_beside_its_loss_is_only_logged(delivery):
    weight = nn.Parameter(torch.ones(2))

    def step(x):
        loss = (weight * x).sum()
        loss.backward()
        return loss.detach(), x.log().mean(), x.sqrt().sum().item()

    with torch.enable_grad():
        assert compiled(step)(NEGATIVE)[1].isnan()
    guarded.check()


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: y.argmax(-1) + 1,
        lambda y: y.argmax().item(),
        pytest.param(lambda y: (y.clamp(0, 1) * 255).numpy().astype("uint8"), marks=FROM_2_13),
    ],
    ids=["shifted", "token", "image"],
)
def test_a_nan_that_integers_hide(hide):
    assert fault_of(lambda: compiled(lambda x: hide(x.log()))(NEGATIVE)).op == "log"


@pytest.mark.parametrize(
    "guard",
    [
        compiled,
        guarded.detect_anomaly(),
        lambda function: guarded.instrument(torch.fx.symbolic_trace(function)),
    ],
    ids=["backend", "detect_anomaly", "instrument"],
)
def test_every_front_end_tells_an_overflow_from_a_mask(guard):
    guard(lambda x: x.masked_fill(x < 0, -torch.inf) + 1)(NEGATIVE)
    guard(lambda x: x.relu().log())(NEGATIVE)
    assert fault_of(lambda: guard(lambda x: (x * 100).exp() / 2)(NEGATIVE)).op == "exp"


def written_into(dtype, value):
    canvas = torch.zeros(2, *value.shape, dtype=dtype)
    canvas[0] = value
    return canvas


HIDING = {
    "token in a buffer": lambda y: written_into(torch.long, y.argmax(-1)),
    "tile of an image": lambda y: written_into(torch.uint8, y * 255),
    "quantised": lambda y: (y.clamp(0, 1) * 255).byte().float() / 255,
    "one hot": lambda y: nn.functional.one_hot(y.argmax(-1), 2),
    "codebook": lambda y: torch.eye(2)[y.argmin(-1, keepdim=True)],
    "accuracy": lambda y: (y.argmax(-1, keepdim=True) == 1).float().mean(),
    "inverse of the cdf": lambda y: (y.softmax(-1).cumsum(-1) < torch.rand(1)).sum(-1),
    "threshold": lambda y: (y.sigmoid() > 0.5).to(torch.uint8) * 255,
}


@pytest.mark.parametrize("inner", INNERS)
def test_a_nan_that_integers_hide_on_the_way_to_a_result(inner):
    for name, hide in HIDING.items():
        torch.compiler.reset()
        function = compiled(lambda x, hide=hide: hide(x.log()), inner)
        function(NEGATIVE.abs())
        assert fault_of(lambda function=function: function(NEGATIVE)).op == "log", name


@pytest.mark.parametrize(
    "drop",
    [
        lambda y: (y > 0).sum(),
        lambda y: y.long().index_put([y.isnan()], torch.tensor(-100)),
        lambda y: (y.long() == 0).float().mean(),
        lambda y: torch.where(y.isnan(), 0, y.long()).float(),
        lambda y: (y.long() * ~y.isnan()).sum(),
    ],
)
def test_a_nan_that_is_left_out_on_purpose_is_not_hidden(drop):
    assert compiled(lambda x: drop(x.log()))(NEGATIVE).isfinite().all()
    guarded.check()


@FROM_2_13
@pytest.mark.parametrize("inner", INNERS)
def test_the_figures_beside_the_loss_of_an_evaluation_are_only_logged(inner, delivery):
    def evaluate(scores, labels):
        each = nn.functional.cross_entropy(scores, labels, reduction="none")
        loss = nn.functional.cross_entropy(scores, labels)
        absent = labels == 1
        return {
            "rare": (each * absent).sum() / absent.sum(),
            "loss": loss,
            "ppl": (loss * 1e3).exp(),
        }

    function, scores = compiled(evaluate, inner), torch.zeros(2, 2)
    figures = function(scores, torch.tensor([0, 0]))
    assert (figures["rare"].isnan(), figures["ppl"].isinf()) == (True, True)
    guarded.check()
    assert fault_of(lambda: function(scores, torch.tensor([-100, -100]))).op == "nll_loss"


@FROM_2_13
def test_a_loss_that_a_whole_step_returns_as_a_number(delivery):
    model = nn.Linear(2, 2)

    def step(labels):
        loss = nn.functional.cross_entropy(model(torch.ones(1, 2)), labels)
        loss.backward()
        return loss.item()

    with torch.enable_grad():
        assert fault_of(lambda: compiled(step)(torch.tensor([-100]))).op == "nll_loss"


def test_an_index_that_was_a_nan_carries_the_report():
    table = nn.Embedding(9, 2)
    with pytest.raises(IndexError) as caught:
        compiled(lambda x: table(x.log().clamp(0, 8).long()))(NEGATIVE)
    assert "forward pass of `log`" in "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize(
    "gather",
    [
        lambda own, error: {"error": error, "loss": own},
        lambda own, error: (own, error),
        lambda own, error: (error, torch.stack([own, error]).sum()),
    ],
)
def test_a_hand_written_loss_of_an_evaluation_is_no_figure(gather):
    function = compiled(lambda x: gather(x.log().mean(), nn.functional.mse_loss(x, 2 * x)))
    assert fault_of(lambda: function(NEGATIVE)).op == "log"
