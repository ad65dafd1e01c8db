import contextlib
import copy
import gc
import io
import json
import logging
import math
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from support import compiled, fault_of, logged_by, source_of
from torch import nn

import guarded
from guarded.runtime import norms
from guarded.testing import held_back


class Net(nn.Module):
    def __init__(self, batch_norm=False):
        super().__init__()
        torch.manual_seed(1)
        self.first = nn.Linear(4, 8)
        self.norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
        self.last = nn.Linear(8, 1)

    def forward(self, x, floor):
        y = self.last(self.norm(self.first(x)).tanh())
        return torch.sqrt(y.square() * floor).mean()


def batch(seed, floor=1.0):
    """A floor of -1 is a fault in the forward, and 0 one in the backward."""
    x = torch.randn(6, 4, generator=torch.Generator().manual_seed(seed))
    return x, torch.tensor(floor)


def protected(batch_norm=False, **options):
    model = Net(batch_norm)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    return model, compiled(model), guarded.protect(optimizer, **{"max_norm": 0.1, **options})


def train(forward, optimizer, *micro_batches, clock=None):
    optimizer.zero_grad()
    for inputs in micro_batches:
        forward(*inputs).backward()
    optimizer.step()
    if clock:
        clock.tick()


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.fixture(params=[0, 3], ids=["at once", "late"])
def clock(request):
    with held_back(request.param) if request.param else contextlib.nullcontext() as clock:
        yield clock


@pytest.mark.parametrize(("floor", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_bad_micro_batch_is_skipped_and_blamed(floor, phase, clock, caplog):
    model, forward, optimizer = protected()
    clean, clean_forward, clean_optimizer = protected()
    for step in range(6):
        good = batch(step), batch(step + 100), batch(step + 200)
        if step == 2:
            train(forward, optimizer, good[0], batch(0, floor), good[2], clock=clock)
        train(forward, optimizer, *good, clock=clock)
        train(clean_forward, clean_optimizer, *good)
    assert clock is None or clock.waits == 2  # each optimizer's first step
    guarded.check()
    assert_same(model, clean)
    fault = optimizer.last_fault
    assert (fault.phase, fault.op, fault.step, fault.microbatch) == (phase, "sqrt", 2, 1)
    assert "torch.sqrt" in source_of(fault)
    assert (optimizer.stats.skipped, clean_optimizer.stats.skipped) == (1, 0)
    assert ["torch.sqrt" in record.getMessage() for record in caplog.records] == [True]


def test_a_bad_loss_skips_though_its_gradients_are_finite(clock):
    model = nn.Linear(2, 1)
    before = copy.deepcopy(model)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), lr=1))
    inside = compiled(lambda x, c: model(x).sum() + c)
    outside = compiled(model)
    for forward in (
        inside,
        lambda x, c: guarded.probe_loss(outside(x).sum() + c),
        lambda x, c: guarded.probe_loss((model(x).sum() + c).reshape(1, 1)),
    ):
        optimizer.zero_grad()
        loss = forward(torch.ones(2), torch.tensor(math.inf))
        optimizer.zero_grad()  # as Lightning does
        loss.backward()
        with (
            pytest.warns(RuntimeWarning)
            if loss.grad_fn.name().startswith("View")
            else contextlib.nullcontext()
        ):
            optimizer.step()
        guarded.check()
        assert optimizer.last_fault.kind == "inf"
    assert optimizer.stats.skipped == 3
    assert_same(model, before)


def test_raise_comes_with_clean_weights_and_training_goes_on(clock):
    model, forward, optimizer = protected(on_fault="raise")
    train(forward, optimizer, batch(0), clock=clock)
    before = copy.deepcopy(model)

    def go_on():
        for step in range(1, 10):
            train(forward, optimizer, batch(step, -1.0 if step == 1 else 1.0), clock=clock)

    assert fault_of(go_on).step == 1
    assert_same(model, before)
    guarded.check()
    assert optimizer.stats.skipped == (4 if clock else 1)
    train(forward, optimizer, batch(0))
    guarded.check()
    assert not torch.equal(model.first.weight, before.first.weight)


def test_raises_after_too_many_in_a_row_and_does_not_flood(caplog):
    weight = nn.Parameter(torch.ones(2))
    optimizer = guarded.protect(torch.optim.SGD([("w", weight)]), max_skips=200)
    for bad in [math.nan] * 150 + [1.0] + [math.nan] * 200:
        weight.grad = torch.full((2,), bad)
        optimizer.step()
    assert 3 < len(caplog.records) < 16
    fault = fault_of(optimizer.step)
    assert (fault.phase, fault.tensor, fault.step) == ("outside", "w", 351)
    assert "201 bad steps in a row" in str(fault)


def test_batch_norm_statistics_stay_clean(clock):
    model = Net(batch_norm=True)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    clean = Net(batch_norm=True)
    clean(*batch(7))
    model.load_state_dict(clean.state_dict())
    forward, bare = compiled(model), torch.optim.SGD(clean.parameters())
    for step in range(3):
        train(forward, optimizer, (torch.full((6, 4), math.nan), torch.tensor(1.0)), clock=clock)
        train(forward, optimizer, batch(step), clock=clock)
        train(clean, bare, batch(step))
    guarded.check()
    torch.testing.assert_close(model.state_dict(), clean.state_dict())
    assert optimizer.last_fault.phase == "input"
    assert_same(pickle.loads(pickle.dumps(model)), model)


def test_faults_of_evaluation_and_of_other_models_skip_nobody(clock, caplog):
    _, forward, optimizer = protected()
    other = compiled(Net())

    def evaluate():
        with torch.no_grad():
            forward(*batch(0, -1.0))

    for outsider in (
        evaluate,
        lambda: other(*batch(0, 0.0)).backward(),
        lambda: forward(*batch(0, -1.0)),
    ):
        optimizer.zero_grad()
        forward(*batch(1)).backward()
        assert "`sqrt`" in logged_by(outsider, caplog)
        optimizer.step()
    guarded.check()
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (3, 0)


@pytest.mark.parametrize("clear", ["optimizer", "model"])
def test_generator_and_critic_do_not_disturb_each_other(clear, clock):
    maker, critic = nn.Linear(4, 4), Net()
    make, judge = compiled(maker), compiled(critic)
    of_maker, of_critic = (
        guarded.protect(torch.optim.SGD(m.parameters())) for m in (maker, critic)
    )
    for floor in (1.0, 0.0, 1.0):
        (of_maker if clear == "optimizer" else maker).zero_grad()
        judge(make(batch(0)[0]), torch.tensor(floor)).backward()
        of_maker.step()
        (of_critic if clear == "optimizer" else critic).zero_grad()
        judge(make(batch(1)[0]).detach(), torch.tensor(1.0)).backward()
        of_critic.step()
    guarded.check()
    assert (of_maker.stats.skipped, of_critic.stats.skipped) == (1, 0)


def test_two_optimizers_of_one_model_skip_together(clock):
    a, b = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2))
    optimizers = [guarded.protect(torch.optim.SGD([p], lr=1)) for p in (a, b)]
    compiled(lambda: (a.sqrt() + b).sum())().backward()
    for optimizer in optimizers:
        optimizer.step()
    guarded.check()
    assert (a.tolist(), b.tolist()) == ([0, 0], [1, 1])
    assert [optimizer.last_fault.op for optimizer in optimizers] == ["sqrt", "sqrt"]


def test_gradients_that_the_user_repairs_are_applied(clock):
    model, forward, optimizer = protected()
    forward(*batch(0, 0.0)).backward()
    for parameter in model.parameters():
        parameter.grad.nan_to_num_(0, 0, 0)
    optimizer.step()
    guarded.check()
    assert optimizer.stats.skipped == 0


def test_a_fault_that_is_thrown_away_unstepped_is_not_lost(caplog):
    _, forward, optimizer = protected()
    forward(*batch(0, 0.0)).backward()
    assert "`sqrt`" in logged_by(optimizer.zero_grad, caplog)


def test_huge_gradients_are_clipped_not_skipped():
    weight = nn.Parameter(torch.zeros(4))
    optimizer = guarded.protect(torch.optim.SGD([weight], lr=1), 1.0)
    weight.grad = torch.full((4,), 3e38)
    optimizer.step()
    assert optimizer.stats.norm == pytest.approx(6e38)
    torch.testing.assert_close(weight.data, torch.full((4,), -0.5))


class TestLossScaling:
    @staticmethod
    def run(forward, optimizer, scaler, floors, unscale=False, clip=None):
        for step, floor in enumerate(floors):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = forward(*batch(step, floor))
            scaler.scale(loss).backward()
            if unscale:
                scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
            scaler.step(optimizer)
            scaler.update()

    @pytest.mark.parametrize("unscale", [False, True])
    @pytest.mark.parametrize("fused", [False, True])
    def test_overflow_is_counted_but_is_no_fault(self, fused, unscale, clock, caplog):
        model, stock = Net(), Net()
        scaler, stock_scaler = (torch.amp.GradScaler("cpu", 2.0**55) for _ in range(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=fused)
        optimizer = guarded.protect(optimizer, 0.1, on_fault="raise", scaler=scaler)
        self.run(compiled(model), optimizer, scaler, [1.0] * 48, unscale)
        bare = torch.optim.SGD(stock.parameters(), 0.1, 0.9)
        self.run(
            torch.compile(stock, backend="aot_eager"), bare, stock_scaler, [1.0] * 48, True, 0.1
        )
        guarded.check()
        assert (
            scaler.get_scale() == stock_scaler.get_scale() == 2.0 ** (55 - optimizer.stats.skipped)
        )
        assert 30 < optimizer.stats.skipped < 46
        torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-4)
        assert not caplog.records

    @pytest.mark.parametrize(("floor", "step"), [(-1.0, 0), (0.0, 30)])
    def test_what_no_scale_cures_is_a_fault(self, floor, step, clock):
        _, forward, optimizer = protected(on_fault="raise")
        scaler = torch.amp.GradScaler("cpu")
        fault = fault_of(lambda: self.run(forward, optimizer, scaler, [floor] * 33))
        assert (fault.op, fault.step) == ("sqrt", step)

    def test_a_disabled_scaler_excuses_nothing(self):
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        _, forward, optimizer = protected(on_fault="raise", scaler=scaler)
        assert fault_of(lambda: self.run(forward, optimizer, scaler, [0.0])).step == 0


class TestReuse:
    @pytest.fixture
    def fresh(self, monkeypatch):
        """How many gradients each step read."""
        counts, real = [], norms.norms_of
        monkeypatch.setattr(norms, "norms_of", lambda t, *a: counts.append(len(t)) or real(t, *a))
        return counts

    def test_reads_no_gradient(self, fresh, clock):
        model, forward, optimizer = protected(reuse_norm=True)
        other, other_forward, other_optimizer = protected()
        for step, floor in enumerate([1.0, 1.0, 0.0, 1.0, 1.0]):
            train(forward, optimizer, batch(step, floor))
            train(other_forward, other_optimizer, batch(step, floor))
        assert fresh == [0, 4] * 5
        torch.testing.assert_close(model.state_dict(), other.state_dict())

    @pytest.mark.parametrize(
        "change", ["in place", "replaced", "accumulated", "eager term", "hook"]
    )
    def test_falls_back_where_it_can_tell(self, change, fresh):
        model, forward, optimizer = protected(reuse_norm=True, max_norm=None)
        weight = model.first.weight
        if change == "hook":
            weight.register_hook(lambda gradient: gradient.mul_(50))
        for _ in range(5):
            optimizer.zero_grad()
            loss = forward(*batch(0))
            (loss + weight.square().sum() if change == "eager term" else loss).backward()
            if change == "in place":
                weight.grad.mul_(50)
            elif change == "replaced":
                weight.grad = weight.grad * 50
            elif change == "accumulated":
                forward(*batch(1)).backward()
            expected = nn.utils.get_total_norm([p.grad for p in model.parameters()])
            optimizer.step()
            assert optimizer.stats.norm == pytest.approx(expected.item(), rel=1e-5)
        assert fresh == [4 if change == "accumulated" else 1] * 5


class TestAsAnOptimizer:
    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("scheduled", ["protected", "bare"])
    def test_scheduler_advances_through_skips(self, scheduled):
        weight = nn.Parameter(torch.zeros(1))
        bare = torch.optim.SGD([weight], lr=1.0)
        optimizer = guarded.protect(bare)
        target = bare if scheduled == "bare" else optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(target, 0.5)
        for gradient in (math.nan, 1.0):
            weight.grad = torch.tensor([gradient])
            optimizer.step()
            scheduler.step()
        assert weight.item() == -0.5

    def test_closure_hooks_and_new_groups(self):
        model = Net()
        optimizer = guarded.protect(torch.optim.SGD(model.first.parameters()))
        calls, forward = [], compiled(model)
        optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

        def closure():
            calls.append("closure")
            model.zero_grad()
            loss = forward(*batch(0))
            loss.backward()
            return loss

        with torch.no_grad():
            assert optimizer.step(closure).shape == ()
        optimizer.add_param_group({"params": model.last.parameters()})
        closure()
        model.last.bias.grad.fill_(math.nan)
        optimizer.step()
        assert calls == ["closure", "hook", "closure"]
        assert optimizer.last_fault.tensor == "last.bias"

    def test_state_dict_goes_to_the_bare_optimizer_and_back(self):
        model, forward, optimizer = protected()
        for floor in (1.0, 0.0, 0.0):
            train(forward, optimizer, batch(0, floor))
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        bare = torch.optim.AdamW(model.parameters())
        bare.load_state_dict(saved)
        for state, counts in [(saved, (3, 2, 2)), (bare.state_dict(), (1, 0, 0))]:
            resumed = protected()[2]
            resumed.load_state_dict(state)
            for stats in (resumed.stats, resumed.device_stats):
                assert (stats.steps, stats.skipped, stats.skipped_in_a_row) == counts
            torch.testing.assert_close(resumed.state_dict()["state"], saved["state"])
            assert resumed.param_groups is resumed.optimizer.param_groups

    def test_state_of_format_1_opens(self):
        saved = json.loads((Path(__file__).parent / "state_v1.json").read_text())
        optimizer = guarded.protect(torch.optim.SGD([nn.Parameter(torch.ones(1))]))
        optimizer.load_state_dict(saved)
        assert optimizer.state_dict()["guarded"] == saved["guarded"]
        assert (optimizer.stats.steps, optimizer.stats.skipped) == (120, 3)
        for counts, named in [({"version": 2}, "upgrade"), ({"version": 1}, "damaged")]:
            with pytest.raises(ValueError, match=named):
                optimizer.load_state_dict({**saved, "guarded": counts})

    def test_copies_and_is_freed(self):
        model, forward, optimizer = protected()
        train(forward, optimizer, batch(0, 0.0))
        twin = copy.deepcopy(optimizer)
        assert (twin.stats.skipped, twin.max_norm) == (1, 0.1)
        assert twin.param_groups[0]["params"][0] is not model.first.weight
        reference = weakref.ref(optimizer)
        del optimizer, twin
        gc.collect()
        assert reference() is None
        assert fault_of(lambda: forward(*batch(0, 0.0)).backward()).op == "sqrt"


def test_stats_never_wait():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = guarded.protect(torch.optim.SGD([weight]), 1.0)
    with held_back(2) as clock:
        for step in range(1, 5):
            weight.grad = torch.tensor([3.0, 4.0]) * step
            optimizer.step()
            clock.tick()
            assert optimizer.stats.norm == pytest.approx(5 * (step - 1))
            assert optimizer.device_stats.clip.item() == pytest.approx(1 / (5 * step))
    assert clock.waits == 0


def test_warns_when_the_guarded_graphs_stop_running():
    model, forward, optimizer = protected()
    train(forward, optimizer, batch(0))
    with torch._dynamo.config.patch(recompile_limit=1), pytest.warns(RuntimeWarning, match="limit"):
        train(forward, optimizer, (torch.ones(3, 6, 4), torch.tensor(0.0)))
    assert optimizer.stats.skipped == 1
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_run_log_holds_losses_modules_and_faults(tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    model = Net()
    forward = compiled(lambda *inputs: -model(*inputs))
    path = tmp_path / "run.jsonl"
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model, run_log=path)
    loss = -model(*batch(0)).item()
    train(forward, optimizer, batch(0))
    train(forward, optimizer, batch(0, 0.0))
    optimizer._stepper.ledger._run_log.flush()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert next(line["loss"] for line in lines if "loss" in line) == pytest.approx(loss, rel=1e-4)
    assert ["first", "last"] in [line.get("names") for line in lines]
    assert "sqrt" in json.dumps(lines[-1])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_norm": 0}, ValueError),
        ({"max_norm": "1"}, ValueError),
        ({"max_norm": math.nan}, ValueError),
        ({"on_fault": "warn"}, ValueError),
        ({"norm_type": 0}, ValueError),
        ({"max_skips": -1}, ValueError),
        ({"model": "net"}, TypeError),
        ({"scaler": 1024}, TypeError),
        ({"process_group": "world"}, TypeError),
    ],
)
def test_bad_input_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        guarded.protect(torch.optim.SGD(Net().parameters()), **options)
