"""A protected optimizer behaves as the one that it wraps, for everyone who holds one."""

import contextlib
import copy
import json
import math
import subprocess
import sys

import pytest
import torch
from support import compiled, fault_of
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import guarded

pytestmark = pytest.mark.filterwarnings("ignore:guarded.protect. the host waits")


def step(optimizer, *values):
    for value in values:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.full_like(parameter, value)
        optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_hooks_run_once_see_the_users_groups_and_never_a_bad_update(kind, delivery):
    weight, seen = nn.Parameter(torch.ones(2)), []
    bare = kind([weight])
    groups, optimizer = copy.deepcopy(bare.state_dict()["param_groups"]), guarded.protect(bare)
    optimizer.register_step_post_hook(
        lambda given, *_: seen.append((given, weight.clone(), given.state_dict()["param_groups"]))
    )
    step(optimizer, 1.0, 1.0, math.nan, 1.0)
    assert len(seen) in (3, 4)  # on a CPU a bad step is not even begun
    assert all(o is bare and w.isfinite().all() and g == groups for o, w, g in seen)


@pytest.mark.parametrize(
    ("options", "fused"), [({}, True), ({"fused": False}, False), ({"foreach": False}, False)]
)
def test_a_default_optimizer_is_fused_and_an_explicit_choice_is_respected(options, fused, delivery):
    optimizer = guarded.protect(torch.optim.AdamW([nn.Parameter(torch.ones(2))], **options), 1.0)
    step(optimizer, 1.0)
    with torch.profiler.profile() as profile:
        step(optimizer, 1.0)
    assert any("_fused_adamw_" in event.key for event in profile.key_averages()) == fused


def test_gradients_and_state_that_lie_otherwise_in_memory_are_not_mixed_up(delivery):
    ours, theirs = (nn.Parameter(torch.ones(2, 3)) for _ in range(2))
    optimizers = guarded.protect(torch.optim.Adam([ours], 0.1)), torch.optim.Adam([theirs], 0.1)
    for turned in (False, False, True, False):
        gradient = torch.randn(3, 2).T if turned else torch.randn(2, 3)
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


class TestScaler:
    def test_an_overflow_that_was_clipped_by_value_is_still_skipped(self, delivery):
        weight, scaler = nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu")
        optimizer = guarded.protect(torch.optim.AdamW([weight]), scaler=scaler)
        scaler.scale((weight * 1e38).sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_([weight], 1.0)
        scaler.step(optimizer)
        guarded.check()
        assert (weight.tolist(), optimizer.stats.skipped, optimizer.last_fault) == ([1, 1], 1, None)

    def test_an_error_leaves_no_scale_behind(self):
        weight, scaler = nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu")
        optimizer = guarded.protect(torch.optim.SGD([weight], 0.1), on_fault="raise")
        for value in (math.nan, 1.0):
            optimizer.zero_grad()
            scaler.scale(guarded.probe_loss((weight * value).sum())).backward()
            with contextlib.suppress(guarded.NonFiniteError):
                scaler.step(optimizer)
            scaler.update()
        torch.testing.assert_close(weight.data, torch.full((2,), 0.9))


class TestSeveral:
    @staticmethod
    def build(**options):
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        members = [torch.optim.Muon([model.weight]), torch.optim.AdamW([model.bias])]
        return model, guarded.protect(members, 1.0, **options)

    def test_one_norm_one_skip_one_schedule_and_one_scaler(self, delivery):
        model, optimizer = self.build()
        forward, scaler, calls = compiled(model), torch.amp.GradScaler("cpu"), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: calls.append(model.bias.isfinite().all()))
        for value in (1.0, math.nan, 1.0):
            before = copy.deepcopy(model.state_dict())
            optimizer.zero_grad()
            scaler.scale(guarded.probe_loss(forward(torch.full((3,), value)).sum())).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            for name, tensor in model.state_dict().items():
                assert torch.equal(tensor, before[name]) == math.isnan(value)
        guarded.check()
        assert (optimizer.stats.skipped, optimizer.stats.norm) == (1, pytest.approx(8**0.5))
        assert [o.param_groups[0]["lr"] for o in optimizer.optimizers] == [1e-3 / 8] * 2
        assert len(calls) >= 2
        assert all(calls)

    @pytest.mark.parametrize("how", ["state_dict", "distributed helpers", "deepcopy"])
    def test_it_resumes(self, how):
        (model, optimizer), (twin, resumed) = self.build(), self.build()
        step(optimizer, 1.0, 2.0)
        optimizer.zero_grad()
        if how == "deepcopy":
            twin, resumed = copy.deepcopy((model, optimizer))
        elif how == "state_dict":
            twin.load_state_dict(model.state_dict())
            resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        else:
            weights, state = copy.deepcopy(get_state_dict(model, optimizer))
            set_state_dict(twin, resumed, model_state_dict=weights, optim_state_dict=state)
        for one in (optimizer, resumed):
            step(one, -3.0)
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)

    def test_bad_input_is_named(self):
        weight = nn.Parameter(torch.ones(2))
        sgd = torch.optim.SGD([weight])
        for members, error, named in [
            ([], TypeError, "an empty list"),
            ([sgd, "adam"], TypeError, "not str"),
            ([sgd, torch.optim.Adam([weight])], ValueError, "in two of these"),
            ([sgd, torch.optim.LBFGS([nn.Parameter(torch.ones(1))])], ValueError, "alone"),
        ]:
            with pytest.raises(error, match=named):
                guarded.protect(members)
        with pytest.raises(ValueError, match="groups of"):
            self.build()[1].load_state_dict(sgd.state_dict())


class Sharp(torch.optim.SGD):
    """Steps by the gradient at a point nearby, as SAM does."""

    rho = 0.0

    def step(self, closure=None):
        [weight] = self.param_groups[0]["params"]
        with torch.no_grad():
            weight += self.rho
        loss = closure()
        with torch.no_grad():
            weight -= self.rho
        super().step()
        return loss


class Deaf(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


@pytest.mark.parametrize(("kind", "expected"), [(Sharp, -0.125), (Deaf, 0.25)])
def test_an_optimizer_from_elsewhere_gets_its_closure_and_its_attributes(kind, expected, delivery):
    weight = nn.Parameter(torch.ones(1))
    optimizer = guarded.protect(kind([weight], lr=0.5))
    optimizer.rho = 0.5
    weight.grad = torch.full((1,), math.nan)  # left from before; the closure clears it
    for factor in (1.0, math.nan, 1.0):

        def closure(factor=factor):
            optimizer.zero_grad()
            (weight.square().sum() * factor / 2).backward()

        optimizer.step(closure)
    guarded.check()
    assert (weight.item(), optimizer.stats.skipped) == (expected, 1)
    assert vars(optimizer.optimizer)["rho"] == 0.5


def test_a_copy_that_never_steps_leaves_the_run_log_alone(tmp_path):
    path = tmp_path / "run.jsonl"
    optimizer = guarded.protect(torch.optim.SGD([nn.Parameter(torch.ones(2))]), run_log=path)
    step(optimizer, 1.0)
    snapshot = copy.deepcopy(optimizer)
    step(optimizer, 1.0, 1.0)
    optimizer._stepper.ledger._run_log.flush()
    kinds = [json.loads(line).get("type") for line in path.read_text().splitlines()]
    assert (kinds.count("step"), snapshot.stats.steps) == (3, 1)


def test_compiling_the_step_says_that_it_runs_eagerly_and_it_still_skips():
    weight = nn.Parameter(torch.ones(2))
    optimizer = guarded.protect(torch.optim.AdamW([weight]), on_fault="raise")
    weight.grad = torch.full((2,), math.nan)
    with pytest.warns(RuntimeWarning, match="does not compile a protected step"):
        fault_of(torch.compile(optimizer.step, backend="aot_eager"))
    assert weight.tolist() == [1, 1]


def test_torchrecs_state_dict_has_no_groups():
    keyed = pytest.importorskip("torchrec.optim.keyed")
    model = nn.Linear(2, 1)
    optimizer = guarded.protect(
        keyed.KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.Adagrad)
    )
    step(optimizer, 1.0, math.nan)
    optimizer.load_state_dict(optimizer.state_dict())
    assert (set(optimizer.state_dict()), optimizer.stats.skipped) == ({"state", "guarded"}, 1)


LAZY = """
import math, torch, torch._lazy, torch._lazy.ts_backend, guarded
from torch._lazy import metrics
torch._lazy.ts_backend.init()

def train(make, protect, values):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).to("lazy")
    optimizer = make(model.parameters())
    optimizer = guarded.protect(optimizer, 100.0) if protect else optimizer
    for value in values:
        metrics.reset()
        optimizer.zero_grad()
        model(torch.full((2, 4), value).to("lazy")).sum().backward()
        optimizer.step()
        torch._lazy.mark_step()
    names = "CachedCompile", "UncachedCompile", "aten::_local_scalar_dense"
    counts = [metrics.counter_value(name) or 0 for name in names]
    guarded.check()
    return counts, [parameter.detach().cpu() for parameter in model.parameters()]

for make in (lambda p: torch.optim.SGD(p, 0.1, 0.9), torch.optim.AdamW):
    stock, ours = train(make, False, [1.0] * 6), train(make, True, [1.0, math.nan] + [1.0] * 5)
    assert sum(ours[0][:2]) <= sum(stock[0][:2]) and ours[0][1:] <= stock[0][1:], (ours, stock)
    torch.testing.assert_close(ours[1], stock[1])
"""


def test_on_a_lazy_device_a_step_is_cut_into_no_more_graphs_than_the_stock_one():
    done = subprocess.run([sys.executable, "-c", LAZY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
