"""`guarded.benchmark` on a user's model."""

import copy
import functools
import gc
import random
import threading
import time

import pytest
import torch
from support import compiled, fault_of
from torch import nn

import guarded

EAGER = guarded.backend(inner="aot_eager")
benchmark = functools.partial(guarded.benchmark, backend=EAGER, seconds=0, quiet=True)


class Net(nn.Module):
    """Its forward changes weights, buffers and its input, and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(4, 8), nn.BatchNorm1d(8)
        self.drop, self.head = nn.Dropout(), nn.Linear(8, 3)
        self.average = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, x, ids=None):
        self.average.add_(1)
        x = x.mul_(0.9) if ids is None else x + self.embed(ids)
        return self.head(self.drop(self.norm(x)))


def snapshot(model, *more):
    gradients = [p.grad for p in model.parameters()]
    return copy.deepcopy([model.state_dict(), gradients, torch.get_rng_state(), *more])


def test_with_no_options_it_compares_with_inductor_and_shows_progress(capsys):
    found = guarded.benchmark(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(4), seconds=0)
    assert 0 < found.interval[0] <= found.ratio <= found.interval[1]
    assert found.pairs == 6
    assert set(found.coverage.probed) == {"", "0", "1"}
    for cost in (found.plain, found.guarded):
        assert cost.compile_seconds > cost.step_ms / 1e3 > 0
        assert cost.peak_bytes >= 4 * (2 * 20 + 4)  # the weights, their gradients and the input
    for words in ("plain inductor", f"{found.ratio:.3f}", "95%", "memory", "compile", "3 modules"):
        assert words in str(found)
    out, err = capsys.readouterr()
    assert out == ""
    assert err.index("compiling, guarded") < err.index("compiling, plain") < err.index("timing")


@pytest.mark.filterwarnings("error:guarded")
@pytest.mark.parametrize(
    ("optimizer", "wrap"), [(None, compiled), (torch.optim.AdamW, lambda m: m)]
)
def test_the_model_the_inputs_and_the_random_stream_stay_as_they_were(optimizer, wrap, capsys):
    model, x = Net(), torch.randn(5, 8)
    model(x).sum().backward()  # the embedding gets no gradient
    before, gradient = snapshot(model, x), model.head.weight.grad
    found = benchmark(wrap(model), x, optimizer=optimizer)
    torch.testing.assert_close(snapshot(model, x), before, rtol=0, atol=0)
    assert model.head.weight.grad is gradient
    assert ("AdamW" in found.setting) == (optimizer is not None)
    assert "guarded:" not in capsys.readouterr().err
    assert gc.get_freeze_count() == 0


def test_also_after_an_interrupt():
    model, calls = Net(), iter(range(5))

    def loss(output):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return output.sum()

    x = torch.randn(5, 8)
    before = snapshot(model, x)
    with pytest.raises(KeyboardInterrupt):
        benchmark(model, x, loss=loss)
    torch.testing.assert_close(snapshot(model, x), before, rtol=0, atol=0)


def test_a_run_that_is_under_way_goes_on_as_if_nothing_had_happened():
    model = Net()
    function, optimizer = compiled(model), guarded.protect(torch.optim.AdamW(model.parameters()))
    log = compiled(torch.log, on_fault="raise")
    function(torch.randn(5, 8)).sum().backward()
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for _ in range(2):
            layer = nn.Sequential(nn.Linear(2, 2))
            benchmark(layer, torch.ones(2))
        benchmark(model, torch.randn(5, 8))
    optimizer.step()
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (1, 0)
    assert fault_of(lambda: log(-torch.ones(2))).step == 1


def test_it_leaves_room_under_the_recompile_limit():
    benchmark(Net(), torch.randn(3, 8))
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        compiled(Net())(torch.randn(5, 8))


def test_the_ratio_is_that_of_the_guarded_side_over_the_plain_one():
    def slow_when_guarded(gm, example_inputs):
        is_guarded = "canary" in gm.code
        return lambda *inputs: (time.sleep(0.05 * is_guarded), gm(*inputs))[1]

    backend = guarded.backend(inner=slow_when_guarded)
    found = benchmark(Net().eval(), torch.randn(5, 8), backend=backend)
    assert found.guarded.step_ms >= 50
    assert found.ratio > 1
    assert "without gradients" in found.setting


def test_keyword_inputs_and_inputs_with_a_history():
    source = torch.randn(5, 8, requires_grad=True)
    found = benchmark(Net(), source * 2, ids=torch.zeros(5, dtype=torch.long))
    assert "embed" in found.coverage.probed
    assert source.grad is None


@pytest.mark.parametrize(
    "shape", [lambda y: {"loss": y.sum(), "logits": y}, lambda y: (y, [y.argmax(), y * 2]), sum]
)
def test_a_loss_is_found_in_any_output(shape):
    class Shaped(nn.Linear):
        def forward(self, x):
            return shape(super().forward(x))

    assert "backward" in benchmark(Shaped(2, 2), torch.ones(2)).setting


def test_coverage_is_that_of_this_model_alone():
    other = nn.ModuleDict({"other": nn.Linear(2, 2)})
    compiled(other["other"])(torch.ones(2))
    model = Net()
    model.head = torch.compiler.disable(model.head)
    seen = benchmark(model, torch.randn(5, 8)).coverage
    assert "head" in seen.eager
    assert "norm" in seen.probed


def test_a_model_with_a_fault_gets_its_report_and_no_ratio():
    with pytest.raises(guarded.NonFiniteError, match="input"):
        benchmark(Net(), torch.full((5, 8), torch.nan))


def test_a_model_that_compiles_to_nothing_gets_no_ratio():
    class Uncompiled(nn.Linear):
        forward = torch.compiler.disable(nn.Linear.forward)

    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="no part of"):
        benchmark(Uncompiled(2, 2), torch.ones(2))


def with_attribute(name, value):
    model = Net()
    setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.tanh, {}, "needs a torch.nn.Module"),
        (Net(), {"seconds": float("nan")}, "seconds must be"),
        (Net(), {"backend": "inductor"}, r"guarded.backend\(...\)"),
        (Net(), {"loss": 1.0}, "loss must be a function"),
        (Net(), {"optimizer": torch.optim.SGD(Net().parameters())}, "as torch.optim.AdamW does"),
        (Net().eval(), {"optimizer": torch.optim.SGD}, "training mode"),
        (Net(), {"secs": 1}, "unexpected keyword argument 'secs'"),
        (Net().to("meta"), {}, "not on meta"),
        (with_attribute("lock", threading.Lock()), {}, "works on a copy"),
        (with_attribute("forward", lambda x: x), {}, "before you compile"),
    ],
)
def test_bad_input_is_refused_before_anything_is_compiled(model, options, message, capsys):
    with pytest.raises((TypeError, ValueError), match=message):
        benchmark(model, torch.randn(5, 8), quiet=False, **options)
    assert "compil" not in capsys.readouterr().err.replace("uncompiled", "")


def test_functions_that_lead_to_the_original_leave_it_as_it_was():
    class Closed(Net):
        def forward(self, x):
            return self.block(x) * self.head.bias.sum()

    model = Closed()
    model.block = lambda x: model.norm(x)
    model.head.weight.grad = torch.ones(3, 8)
    model.register_buffer("positions", torch.arange(4).expand(2, 4))
    before, state = snapshot(model), random.getstate()
    benchmark(
        model, torch.ones(2, 8), loss=lambda y: y.sum() + model.head.weight.sum() * random.random()
    )
    with pytest.raises(ValueError, match="parameters that it is given"):
        benchmark(model, torch.ones(2, 8), optimizer=lambda _: torch.optim.SGD(model.parameters()))
    torch.testing.assert_close(snapshot(model), before)
    assert random.getstate() == state


def test_an_input_that_the_model_scales_in_place_does_not_grow_from_step_to_step():
    class Scales(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(1e10))

    assert benchmark(Scales(2, 2), torch.ones(2)).ratio > 0
