"""A layer that drifts is named well before it overflows, and nothing else is."""

import logging
import math
import pickle
import random

import pytest
import torch
from runtime.test_capture import Recording
from small_gpt import GPT, step
from support import compiled
from torch import nn

import guarded
from guarded.health.alerts import Series, limit_of
from guarded.passes.gauges import Measure
from guarded.testing import held_back

HALF, EXP = (Measure.HEADROOM, torch.float16), (Measure.EXP_INPUT, torch.float32)


def drift(model, forward, weight, rate, dtype=None, **options):
    """Scale a weight up in each step. Returns the optimizer, the step in which the host first had
    an alert, and the first step whose forward overflowed."""
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), lr=1e-3), 1.0, **options)
    told = None
    with held_back(2) as clock:
        for number in range(400):
            weight.data *= rate
            loss = step(forward, optimizer, dtype=dtype)
            clock.tick()
            if not loss.isfinite():
                assert clock.waits == 0
                return optimizer, told, number
            told = told or (number if optimizer.alerts else None)
    raise AssertionError("it never overflowed")


@pytest.mark.parametrize("rate", [1.1, 1.6])
def test_a_layer_that_drifts_in_float16_is_named_first_and_once(rate, caplog):
    model = GPT("masked")
    weight = model.blocks[0].up.weight
    optimizer, told, end = drift(model, compiled(model), weight, rate, torch.float16)
    first = optimizer.alerts[0]
    assert (first.module, first.measure) == ("blocks.0.up", "headroom")
    assert first.step < told <= end - 8
    assert {alert.module for alert in optimizer.alerts} <= {"blocks.0.up", "blocks.0.down"}
    assert [r.getMessage() for r in caplog.records].count(str(first)) == 1
    assert {r.levelno for r in caplog.records} == {logging.WARNING}
    rows = dict(first.details)
    assert float(rows["trend"].partition("%")[0].split()[-1]) == pytest.approx(
        100 * (rate - 1), 0.3
    )
    assert "bfloat16" in rows["cure"]
    assert "small_gpt.py" in rows["source"]
    assert pickle.loads(pickle.dumps(first)) == first


@pytest.mark.parametrize(
    ("dtype", "rate"), [(None, 1.08), (torch.bfloat16, 1.04), (torch.float16, 1.02)]
)
def test_a_handwritten_exp_is_named_in_any_dtype(dtype, rate):
    model = GPT("exp", "exp")
    for block in model.blocks:  # one graph for both
        block.compile(backend=guarded.backend(inner="aot_eager"))
    optimizer, told, end = drift(model, model, model.blocks[1].attention.qkv.weight, rate, dtype)
    assert told <= end - 8
    assert {alert.module for alert in optimizer.alerts} == {"blocks.1.attention"}
    assert "subtract the maximum" in str(optimizer.alerts[0])


@pytest.mark.parametrize("kind", [lambda n: nn.Linear(n, n, bias=False), nn.LayerNorm])
def test_the_layer_where_it_begins_comes_before_the_one_that_would_overflow(kind):
    model = nn.Sequential(nn.Linear(16, 16), kind(16), nn.Linear(16, 16, bias=False)).half()
    model[2].weight.data *= 300
    forward = compiled(model)

    def loss_of(_):
        return forward(torch.randn(32, 16).half()).float().abs().mean() / 1e4

    optimizer, told, end = drift(model, loss_of, model[1].weight, 1.1)
    assert [alert.module for alert in optimizer.alerts] == ["1", "2"]
    assert told <= end - 8


def test_growing_logits_are_named_where_no_exp_can_overflow():
    model = GPT("fused")
    forward = compiled(model)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 1e-3), 1.0, health_every=4)
    for _ in range(60):
        model.blocks[0].attention.qkv.weight.data *= 1.08
        step(forward, optimizer)
    [alert] = optimizer.alerts
    assert (alert.module, alert.measure) == ("blocks.0.attention", "attention_logit")
    assert "QK-norm" in str(alert)


def test_an_ignored_module_gives_no_alert():
    model = GPT("exp")
    forward = compiled(model, ignore="blocks.0.attention")
    assert drift(model, forward, model.blocks[0].attention.qkv.weight, 1.1)[0].alerts == []


def test_a_model_that_learns_gets_none_although_its_activations_grow():
    model = GPT("exp", "fused")
    forward = compiled(model)
    optimizer = guarded.protect(torch.optim.AdamW(model.parameters(), lr=5e-3), 1.0)
    step(forward, optimizer)
    first = optimizer.metrics()
    for _ in range(200):
        step(forward, optimizer)
    last = optimizer.metrics()
    assert last["loss"] < 0.7 * first["loss"]
    assert last["activation/blocks.1.down"] > 2 * first["activation/blocks.1.down"]
    assert optimizer.alerts == []


def first_alarm(kind, values):
    series = Series(limit_of(*kind))
    for number, value in enumerate(values):
        series.add(number, value)
        if series.danger():
            return number
    return None


def noisy(values, spread, seed=0):
    draws = random.Random(seed)
    return [value * draws.lognormvariate(0, spread) for value in values]


QUIET = {
    "large from the start": (HALF, noisy([30_000] * 3000, 0.1)),
    "large and very noisy": (HALF, noisy([2000] * 5000, 0.5)),
    "one outlier now and then": (HALF, [60_000 if i % 97 == 50 else 900 for i in range(500)]),
    "a jump to a new level": (HALF, noisy([10] * 50 + [8000] * 200, 0.05)),
    "fast growth that ends far off": (HALF, noisy([min(1.15**i, 400) for i in range(300)], 0.05)),
    # The next two follow real runs: a VAE's summed loss, and a softplus in a convolutional net.
    "a burst in the first steps": (
        HALF,
        [45, 53, 44, 43, 129, 116, 157, 131, 381, 490, 536, 518, 398, 530, 400, 401, 394, 435],
    ),
    "a net that starts to learn": (
        EXP,
        noisy([1.6] * 26 + [min(1.6 * 1.11**i, 16) for i in range(100)], 0.03),
    ),
    "logits that level off": (EXP, noisy([35 - 34 * 0.99**i for i in range(5000)], 0.1)),
    "fp8 with delayed scaling": (
        (Measure.HEADROOM, torch.float8_e4m3fn),
        noisy([3] + [448] * 3000, 0.15),
    ),
}


@pytest.mark.parametrize("case", QUIET)
def test_what_is_not_on_its_way_to_the_limit(case):
    assert first_alarm(*QUIET[case]) is None


DRIFTS = {
    "doubling": (HALF, [2.0**i for i in range(-4, 18)]),
    **{
        f"times {r}": (HALF, [3 * r**i for i in range(4000 // n)])
        for r, n in [(1.003, 1), (1.2, 50)]
    },
    "linear": (HALF, [100 + 400 * i for i in range(300)]),
    "exp, linear": (EXP, [2 + 2.5 * i for i in range(60)]),
    "exp, slow": (EXP, [2 + 0.05 * i for i in range(2500)]),
    "exp, geometric": (EXP, [1.1**i for i in range(60)]),
    "exp in float16": ((Measure.EXP_INPUT, torch.float16), [1 + 0.2 * i for i in range(80)]),
}


@pytest.mark.parametrize("case", DRIFTS)
def test_a_noisy_drift_is_seen_eight_steps_ahead(case):
    kind, clean = DRIFTS[case]
    for seed in range(8):
        values = noisy(clean, 0.05, seed)
        end = next(i for i, value in enumerate(values) if value > limit_of(*kind).value)
        assert (first_alarm(kind, values) or math.inf) <= end - 8


def of_modules(optimizer):
    """Where a weight is made to grow, the loss does too."""
    return [alert for alert in optimizer.alerts if alert.measure != "loss"]


def test_a_captured_step_gives_alerts_when_it_is_polled():
    gain, x = nn.Parameter(torch.ones(4)), torch.rand(8, 4)
    forward = compiled(lambda x: (x * gain).exp().log1p().mean())
    optimizer = guarded.protect(torch.optim.SGD([gain], lr=0.0), health_every=10)
    with held_back(1) as clock:
        for _ in range(3):
            step(forward, optimizer, x)
        guarded.check()
        assert "weight_norm/group0" in optimizer.metrics()
        clock.capturing = True
        with Recording() as graph:
            step(forward, optimizer, x)
        clock.capturing, waits = False, clock.waits
        while not of_modules(optimizer):
            gain.data *= 1.05
            assert (x * gain).max() * 1.05**8 < 88.7
            graph.replay()
            clock.tick()
            guarded.poll()
        metrics = optimizer.metrics()
        assert clock.waits == waits
    assert metrics["exp_input/root"] == pytest.approx(of_modules(optimizer)[0].value)
    assert "weight_norm/group0" not in metrics  # no replay measures it, so it would be stale


class Through(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8, bias=False)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x)).float().mean()


def grow(function, dtype=torch.float32, rate=1.05, steps=300):
    model = Through(function).to(dtype)
    forward, optimizer = compiled(model), guarded.protect(torch.optim.SGD(model.parameters(), 0.0))
    for _ in range(steps):
        model.weight.data *= rate
        optimizer.zero_grad()
        forward(torch.randn(64, 8, dtype=dtype)).backward()
        optimizer.step()
        if optimizer.last_fault:
            break
    return optimizer


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda z: z.exp2().log1p(), torch.float32),
        (lambda z: (10**z).log1p(), torch.float32),
        (lambda z: z.var(-1).log(), torch.float16),
    ],
    ids=["exp2", "a power of 10", "variance"],
)
def test_other_operators_that_drift_to_an_overflow(function, dtype):
    optimizer = grow(function, dtype)
    assert of_modules(optimizer)[0].step <= optimizer.last_fault.step - 8


def test_an_exponential_that_is_clamped_has_no_limit_to_reach():
    optimizer = grow(lambda z: z.clamp(-20, 20).exp().log1p(), rate=1.15, steps=60)
    assert (of_modules(optimizer), optimizer.last_fault) == ([], None)


@pytest.mark.parametrize(("rate", "is_danger"), [(1.001, True), (1.0, False)])
def test_a_run_that_resumes_near_a_limit(rate, is_danger):
    series, draw, told = Series(limit_of(*EXP)), random.Random(0), False
    for number in range(240):  # the rising one first overflows at about step 290
        series.add(number, 62 * rate**number * draw.gauss(1, 0.03))
        told |= series.danger() is not None
    assert told == is_danger
