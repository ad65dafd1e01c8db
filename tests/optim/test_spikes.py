"""The spike rule, on gradients whose norms the test sets."""

import copy
import io
import json
import logging
import math
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import guarded
from guarded.testing import held_back


def noisy(count, level=1.0, spread=0.1, seed=0):
    draw = random.Random(seed)
    return [level * math.exp(draw.gauss(0, spread)) for _ in range(count)]


class Run:
    def __init__(self, spikes=True, make=torch.optim.SGD, **options):
        self.weight = nn.Parameter(torch.zeros(2, 2))
        self.optimizer = guarded.protect(make([self.weight]), spikes=spikes, **options)

    def step(self, norm):
        self.weight.grad = torch.full((2, 2), norm / 2)
        self.optimizer.step()

    def skipped(self, norms):
        """The places of the steps that were skipped."""
        counts = [int(self.optimizer.device_stats.skipped)]
        for norm in norms:
            self.step(norm)
            counts.append(int(self.optimizer.device_stats.skipped))
        guarded.check()
        return [i for i in range(len(norms)) if counts[i + 1] > counts[i]]


def planted(norms, spikes):
    return [norm * spikes.get(step, 1) for step, norm in enumerate(norms)]


def test_it_is_off_by_default():
    run = Run(spikes=False)
    assert run.skipped([*noisy(50), 1e6]) == []
    assert "spikes" not in run.optimizer.state_dict()["guarded"]


def test_a_huge_spike_hides_no_later_one(delivery):
    spikes = {32: 20, 40: 1e12, 41: 10, 47: 5, 60: 1e3, 61: 1e3, 62: 1e3, 70: 8, 150: 5}
    assert Run().skipped(planted(noisy(160), spikes)) == list(spikes)


HEALTHY = {
    "steady": [1.0] * 100,
    "noisy": noisy(1000, spread=0.5),
    "wild start": [1e-3, 50.0, 0.1, 1e3, *noisy(100)],
    "rising": [n * (1 + step) for step, n in enumerate(noisy(200))],
    "growing": [n * 1.1**step for step, n in enumerate(noisy(200))],
    "falling": [n * 0.9**step for step, n in enumerate(noisy(200))],
    "two tasks in turn": [n * (1, 10)[step % 2] for step, n in enumerate(noisy(200))],
    "one task of four": [n * (1, 1, 1, 10)[step % 4] for step, n in enumerate(noisy(200))],
    "no gradient at first": [0.0] * 60 + noisy(60),
    "no gradient now and then": [n * (step % 3 == 0) for step, n in enumerate(noisy(200))],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_skips_nothing(name):
    assert Run().skipped(HEALTHY[name]) == []


@pytest.mark.parametrize("start", range(64, 72))
def test_a_new_level_is_accepted_and_then_guarded(start):
    spikes = {start + step: 20 for step in (14, 40, 64, 72)}
    norms = planted([*noisy(start), *noisy(90, 30.0, seed=1)], spikes)
    assert Run().skipped(norms) == [*range(start, start + 4), *spikes]


@pytest.mark.parametrize("options", [{"on_fault": "raise"}, {"max_skips": 0}])
def test_a_spike_never_stalls_or_ends_a_run(options, delivery):
    run = Run(**options)
    assert run.skipped([*noisy(40), *(3.0**step for step in range(2, 30))]) == [40, 41, 42, 43]
    assert run.optimizer.last_fault.kind == "spike"


def test_steps_that_are_not_finite_leave_the_limit_as_it_is():
    norms = [*noisy(40), *[math.inf] * 9, 50.0, *[math.nan] * 9, 50.0, 1.0]
    run = Run(max_skips=None)
    assert run.skipped(norms) == list(range(40, 60))
    assert run.optimizer.last_fault.kind == "spike"


def test_options():
    spikes = {12: 50, 20: 3, 30: 50, 31: 50}
    options = guarded.Spikes(window=16, min_ratio=4, patience=1)
    assert Run(options).skipped(planted(noisy(40), spikes)) == [12, 30]
    assert Run(guarded.Spikes(threshold=60)).skipped([*noisy(40), 20.0, 1e6]) == [41]
    assert Run(guarded.Spikes(warmup=43)).skipped([*noisy(42), 50.0, 50.0]) == [43]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("window", value) for value in (0, 3, 2.5, True, 10**9)],
        *[("threshold", value) for value in (0, -1, math.nan, math.inf, "6")],
        *[("min_ratio", 1), ("patience", 0), ("warmup", -1)],
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        guarded.Spikes(**{name: value})


@pytest.mark.parametrize("value", [6.0, 1, "yes", guarded.Spikes, {"window": 3}])
def test_spikes_takes_nothing_else(value):
    with pytest.raises(TypeError, match="spikes must be"):
        Run(value)


@pytest.mark.filterwarnings("ignore:guarded.protect")
@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        lambda weights: torch.optim.AdamW(weights, fused=True),
        torch.optim.RMSprop,
        torch.optim.Muon,
        torch.optim.Adafactor,
        lambda weights: torch.optim.Adam(weights, eps=0),
        lambda weights: [
            torch.optim.NAdam(weights),
            torch.optim.SGD([nn.Parameter(torch.ones(1))]),
        ],
    ],
    ids=["AdamW", "fused", "RMSprop", "Muon", "Adafactor", "checked", "several"],
)
def test_a_spike_leaves_weights_and_state_as_they_were(make, delivery):
    run = Run(make=make, max_norm=1.0)
    run.skipped(noisy(33))
    before = copy.deepcopy([run.weight.data, run.optimizer.state_dict()["state"]])
    assert run.skipped([100.0]) == [0]
    after = [run.weight.data, run.optimizer.state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_only_the_first_evaluation_of_a_step_can_be_a_spike():
    run = Run(guarded.Spikes(window=8), lambda w: torch.optim.LBFGS(w, max_iter=3, max_eval=9))

    def step(*norms):
        left = list(norms)

        def closure():
            run.weight.grad = torch.randn(2, 2).sign() * (left.pop(0) if left else 1.0)
            return torch.rand(())

        run.optimizer.step(closure)
        return run.optimizer.stats.skipped

    assert [step(1.0, 1e3) for _ in range(12)] == [0] * 12
    before = run.weight.detach().clone()
    assert step(1e3) == 1
    assert torch.equal(run.weight, before)


@pytest.mark.parametrize("unscales", [False, True])
def test_loss_scaling_sets_nothing_off(unscales, delivery, caplog):
    run, scaler = Run(), torch.amp.GradScaler("cpu", 1e30, 16.0, 1 / 4096, growth_interval=5)
    for norm in planted(noisy(100), {90: 10, 91: 10}):
        run.optimizer.zero_grad()
        scaler.scale(run.weight.sum() * norm).backward()
        if unscales:
            scaler.unscale_(run.optimizer)
        scaler.step(run.optimizer)
        scaler.update()
    guarded.check()
    assert run.optimizer.last_fault.kind == "spike"
    assert [int(line.split()[2][:-1]) for line in caplog.messages] in ([90, 91], [91], [90])
    assert 1 < run.optimizer.stats.skipped < 8  # overflows too


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


def test_it_never_waits_and_adds_few_operators():
    counts = {}
    for spikes in (False, True):
        with held_back(2) as clock:
            run, counts[spikes] = Run(spikes, max_norm=1.0), []
            for norm in planted(noisy(48), {35: 100}):
                with Operators() as operators:
                    run.step(norm)
                counts[spikes].append(operators.count)
                clock.tick()
            assert clock.waits == 0
            assert run.optimizer.stats.skipped == spikes
    added = sorted(on - off for off, on in zip(counts[False][40:], counts[True][40:], strict=True))
    assert added[:7] == [7] * 7
    assert added[7] <= 95  # the step that renews the limit


def test_deterministic_mode_and_another_default_dtype():
    torch.use_deterministic_algorithms(True)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert Run(guarded.Spikes(window=1000)).skipped([*noisy(700), 5.0]) == [700]
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_default_dtype(torch.float32)


def through_a_file(old, new):
    file = io.BytesIO()
    torch.save(old.optimizer.state_dict(), file)
    new.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def through_json(old, new):
    text = json.dumps(old.optimizer.state_dict(), allow_nan=False)
    new.optimizer.load_state_dict(json.loads(text))


def through_a_pickle(old, new):
    vars(new).update(pickle.loads(pickle.dumps(vars(old))))


@pytest.mark.parametrize("resume", [through_a_file, through_json, through_a_pickle])
@pytest.mark.parametrize("at", [5, 40, 43, 48])
def test_a_resumed_run_decides_as_the_whole_one(resume, at, delivery):
    norms = [*noisy(20), math.nan, *noisy(20), *noisy(30, 9.0)]
    whole, old, new = Run(), Run(), Run()
    skipped = old.skipped(norms[:at])
    resume(old, new)
    skipped += [at + step for step in new.skipped(norms[at:])]
    assert skipped == whole.skipped(norms) == [20, 41, 42, 43, 44]
    assert new.optimizer.state_dict() == whole.optimizer.state_dict()


@pytest.mark.parametrize("other", [False, guarded.Spikes(window=40), guarded.Spikes(window=999)])
def test_a_state_loads_under_other_options(other):
    old, new, newer = Run(), Run(other), Run()
    old.skipped(noisy(50))
    through_a_file(old, new)
    assert new.skipped([50.0, *noisy(20), 50.0]) == ([0, 21] if other else [])
    through_a_file(new, newer)
    assert newer.skipped([50.0, *noisy(40), 50.0]) == ([0, 41] if other else [41])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("had_spikes", [True, False])
def test_a_distributed_checkpoint(had_spikes, tmp_path):
    old, new = Run(had_spikes), Run()
    old.skipped(noisy(43))
    dcp.save({"optimizer": old.optimizer.state_dict()}, checkpoint_id=tmp_path)
    state = {"optimizer": new.optimizer.state_dict()}
    if not had_spikes:
        del state["optimizer"]["guarded"]["spikes"]
    dcp.load(state, checkpoint_id=tmp_path)
    new.optimizer.load_state_dict(state["optimizer"])
    assert new.optimizer.stats.steps == 43
    assert new.skipped([50.0, *noisy(40), 50.0]) == ([0, 41] if had_spikes else [41])


@pytest.mark.parametrize("damage", [None, {}, {"norms": ["1"]}, {"limit": math.nan}, {"since": -1}])
def test_a_damaged_history_is_refused_and_nothing_is_lost(damage):
    run = Run()
    run.skipped(noisy(40))
    state, before = run.optimizer.state_dict(), run.optimizer.state_dict()
    state["guarded"]["spikes"] = damage and {**state["guarded"]["spikes"], **damage}
    with pytest.raises(ValueError, match=r"history of spikes .* is damaged"):
        run.optimizer.load_state_dict(state)
    assert run.optimizer.state_dict() == before


def test_the_report(delivery, caplog):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(4)))
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model, spikes=True)
    for norms in [*[(4.0, 3.0, 0.1, 1e-9)] * 32, (4.0, 120.0, 50.0, 1e-5)]:
        for weight, norm in zip(model.parameters(), norms, strict=True):
            weight.grad = torch.full((1, 1), norm)
        with caplog.at_level(logging.WARNING, "guarded"):
            optimizer.step()
    guarded.check()
    fault = optimizer.last_fault
    assert (fault.kind, fault.step, fault.module, fault.samples) == ("spike", 32, "2", ())
    assert str(fault).splitlines() == [
        "Gradient spike, step 32",
        "  module   2",
        "  norm     130, which is 26 times the usual 5; the limit was 10",
        "  grew     2: 500 times, from 0.1 to 50",
        "           1: 40 times, from 3 to 120",
    ]
    assert caplog.messages == [f"Skipped step 32: {fault}"]


def test_a_norm_is_judged_as_it_was_before_the_scripts_own_clipping():
    run = Run(max_norm=0.5)
    for norm in [*noisy(40, 4.0), 100.0, 4.0]:
        before = run.weight.detach().clone()
        vars(run.optimizer)["clipped_by"] = torch.tensor(norm)
        run.step(1.0)
    stats = run.optimizer.stats
    assert (stats.skipped, run.optimizer.last_fault.step) == (1, 40)
    assert (stats.norm, stats.clip) == pytest.approx((4.0, 0.125), rel=1e-4)
    assert (run.weight - before).norm().item() == pytest.approx(0.5e-3, rel=1e-3)


def test_a_huge_spike_is_skipped_where_most_steps_have_no_gradient():
    norms = [norm * (step % 6 == 0) for step, norm in enumerate(noisy(400, spread=0.7))]
    assert Run().skipped(planted(norms, {300: 1e4})) == [300]


@pytest.mark.parametrize("clips", [True, False])
def test_a_clip_before_the_step_is_said_to_hide_spikes(clips, recwarn):
    weights = [nn.Parameter(torch.zeros(4)) for _ in range(2)]
    optimizer = guarded.protect(torch.optim.SGD(weights), spikes=True)
    for _ in range(40):
        for weight in weights:
            weight.grad = torch.randn(4) * 10
        nn.utils.clip_grad_norm_(weights, 1.0 if clips else 1e9)
        optimizer.step()
    assert sum("hides every spike" in str(warning.message) for warning in recwarn) == clips


def test_the_modules_that_grew_are_measured_in_the_norm_of_the_step():
    model = nn.Sequential(nn.Linear(2, 2))
    bare = torch.optim.SGD(model.parameters())
    optimizer = guarded.protect(bare, norm_type="inf", model=model, spikes=True)
    for size in [1.0] * 40 + [500.0]:
        for weight in model.parameters():
            weight.grad = torch.full_like(weight, size)
        optimizer.step()
    assert dict(optimizer.last_fault.details)["grew"] == "0: 500 times, from 1 to 500"
