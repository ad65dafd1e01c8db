"""With late verdicts a step is compiled and equals the bare one, or else it waits."""

import copy
import functools
import itertools
import math
import random
import time
import warnings

import pytest
import torch
from torch import nn, optim
from uncompiled import uncompiled_updates

import guarded
from guarded.compiler import updating
from guarded.testing import held_back

SETTINGS = {"scale": 1.0}
CALLS = []
STEPS = 0


@pytest.fixture
def compiler():
    with uncompiled_updates() as counter:
        yield counter


class Lion(optim.Optimizer):
    """With `rate` and `update` for subclasses to spoil."""

    boost = 1.0

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.99), "weight_decay": 0.1})
        self.frozen, self.count, self.history = set(), 0, []

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight not in self.frozen:
                    if not (state := self.state[weight]):
                        state["mean"] = torch.zeros_like(weight)
                    rate = group["lr"] * self.boost * SETTINGS["scale"] * self.rate(weight)
                    self.update(weight, state, rate, group)

    def rate(self, weight):
        return getattr(weight, "scale", 1)

    def update(self, weight, state, rate, group):
        (first, second), mean = group["betas"], state["mean"]
        weight.data.mul_(1 - rate * group["weight_decay"])
        weight.add_(mean.clone().mul_(first).add(weight.grad, alpha=1 - first).sign_(), alpha=-rate)
        mean.mul_(second).add_(weight.grad, alpha=1 - second)


def variant(**methods):
    return type("Variant", (Lion,), methods)


def train(make, protect, shapes=((4, 3), (5,), (2, 3, 2)), dtype=None, between=None, steps=6):
    """Step 3 is bad, and a bare optimizer leaves it out. Gives the weights, state and waits."""
    torch.manual_seed(0)
    random.seed(0)
    weights = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    bare, source = make(weights), torch.Generator().manual_seed(0)
    optimizer = guarded.protect(bare, 1.0) if protect else bare
    with held_back(1000) as clock:
        for step in range(steps):
            for weight in weights:
                weight.grad = torch.randn(weight.shape, dtype=dtype, generator=source)
            if between:
                between(step, bare, weights)
            if step == 3:
                weights[0].grad.fill_(math.nan)
            if not protect:
                guarded.clip_grad_norm_(weights, 1.0)
            if protect or step != 3:
                optimizer.step()
        waits = clock.waits
        guarded.check()
    return weights, optimizer.state_dict()["state"], waits


def compare(make, tolerance=1e-5, **how):
    """The waits of the protected run, and what it said."""
    *theirs, _ = train(make, False, **how)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        *ours, waits = train(make, True, **how)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    return waits, [text for found in caught if "guarded" in (text := str(found.message))]


def test_an_optimizer_from_another_package_waits_only_in_its_first_step():
    assert compare(Lion) == (1, [])


def test_a_comparison_in_half_precision_rounds_its_number():
    make = functools.partial(optim.Rprop, etas=(0.3, 1.2))
    assert compare(make, tolerance=1e-3, dtype=torch.bfloat16, steps=20) == (1, [])


def test_a_compensated_sum_keeps_its_rounding_errors():
    def update(self, weight, state, rate, group):
        lost, before = state["mean"].sub_(weight.grad, alpha=rate / 100), weight.clone()
        lost.add_(before.sub_(weight.add_(lost)))

    waits, _ = compare(variant(update=update), dtype=torch.bfloat16, steps=20)
    assert waits == (1 if updating.ROUNDS_INTERMEDIATES else 20)


def test_weights_of_any_size_and_number_share_compiled_code():
    shapes = [(3,), (0, 2), (1,), (1, 1), (70, 9), (2, 3, 4, 5), (17,), (8,), (1025,)]
    assert compare(optim.NAdam, shapes=shapes) == (1, [])


def test_the_compiled_step_allocates_nothing_as_large_as_a_weight():
    weight = nn.Parameter(torch.ones(2**16))
    optimizer, weight.grad = guarded.protect(optim.NAdam([weight]), 1.0), torch.ones(2**16)
    with held_back(1000):
        optimizer.step()
        optimizer.step()
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < weight.nbytes / 2


def test_a_compiled_step_adds_no_graph_and_draws_no_random_number():
    weight = nn.Parameter(torch.ones(3))
    optimizer, weight.grad = guarded.protect(optim.Adadelta([weight])), torch.ones(3)
    before = torch.get_rng_state(), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with held_back(1000):
        optimizer.step()
        optimizer.step()
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before[1]


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(optim.AdamW, foreach=True),
        functools.partial(optim.RMSprop, momentum=0.9, weight_decay=0.1),
        functools.partial(optim.NAdam, weight_decay=0.1),
        Lion,
    ],
)
@pytest.mark.filterwarnings("ignore:.*lr_scheduler")
def test_schedules_and_missing_gradients_compile_nothing_more(compiler, make):
    def between(step, optimizer, weights):
        if step == 0:
            schedulers[:] = [optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=30)]
        schedulers[0].step()
        optimizer.param_groups[0]["weight_decay"] *= 0.9
        for index, weight in enumerate(weights):
            if step and index and step >> index & 1:
                weight.grad = None

    schedulers, shapes = [], [(size,) for size in range(1, 6)]
    assert compare(make, shapes=shapes, between=between, steps=20) == (1, [])
    assert compiler.call_count == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda value, optimizer, _: setattr(optimizer, "boost", value),
        lambda value, optimizer, _: setattr(type(optimizer), "boost", value),
        lambda value, optimizer, weights: value > 1 and optimizer.frozen.add(weights[1]),
        lambda value, _, weights: setattr(weights[2], "scale", value),
        lambda value, *_: SETTINGS.update(scale=value),
    ],
    ids=["attribute", "class attribute", "set of weights", "attribute of a weight", "global"],
)
def test_what_the_user_changes_later_is_followed(compiler, monkeypatch, change):
    monkeypatch.setitem(SETTINGS, "scale", 1.0)

    def between(step, optimizer, weights):
        change(1.0 if step < 4 else 7.0, optimizer, weights)

    assert compare(variant(), between=between) == (1, [])


def over_lists(self):
    for group in self.param_groups:
        weights = [weight.data for weight in group["params"]]
        gradients = [weight.grad for weight in group["params"]]
        sizes = torch._foreach_add(torch._foreach_abs(gradients), [0.1, 0.2, 0.3])
        torch._foreach_addcdiv_(weights, gradients, sizes, -group["lr"])


def with_trust_ratio(self, weight, state, rate, group):
    update = state["mean"].lerp_(weight.grad, 0.5).view(-1)
    weight.sub_(rate * (weight.norm() / update.norm().clamp(min=1e-3)) * update.view_as(weight))


@pytest.mark.parametrize("methods", [{"step": over_lists}, {"update": with_trust_ratio}])
def test_foreach_operators_reductions_and_views_are_traced(compiler, methods):
    assert compare(variant(**methods)) == (1, [])


def counts_in_an_attribute(self, weight):
    self.count += 1
    return 1 / self.count


def counts_in_a_list(self, weight):
    self.history.append(None)
    return 1 / len(self.history)


def counts_in_the_state(self, weight):
    self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
    return 1 / self.state[weight]["count"]


def counts_in_the_class(self, weight):
    type(self).total = getattr(type(self), "total", 0) + 1
    return 1 / self.total


def counts_in_a_global_list(self, weight):
    CALLS.append(None)
    return 1 / len(CALLS)


def counts_in_a_global(self, weight):
    global STEPS
    STEPS += 1
    return 1 / STEPS


def counts_in_a_closure():
    count = 0

    def rate(self, weight):
        nonlocal count
        count += 1
        return 1 / count

    return rate


def counts_in_an_iterator():
    counter = itertools.count(1)
    return lambda self, weight: 1 / next(counter)


def hides_its_read(self, weight):
    try:
        return float(weight.grad.norm())
    except Exception:
        return 1


def replaces_its_state(self, weight, state, rate, group):
    state["mean"] = 0.5 * state["mean"] + weight.grad
    weight.sub_(rate * state["mean"])


def writes_through_a_view(self, weight, state, rate, group):
    weight.view(-1).sub_(weight.grad.view(-1), alpha=rate)


def with_all_norms(self, weight):
    return sum(other.grad.norm() for other in self.param_groups[0]["params"])


def with_a_moving_exponent(self, weight, state, rate, group):
    weight.sub_(weight.grad.abs() ** group["weight_decay"], alpha=rate)


SPOILT = {
    "attribute": (lambda: {"rate": counts_in_an_attribute}, "changes Python state"),
    "list": (lambda: {"rate": counts_in_a_list}, "changes Python state"),
    "state": (lambda: {"rate": counts_in_the_state}, "changes Python state"),
    "class": (lambda: {"rate": counts_in_the_class}, "changes Python state"),
    "global list": (lambda: {"rate": counts_in_a_global_list}, "changes Python state"),
    "global": (lambda: {"rate": counts_in_a_global}, "assigns the global `STEPS`"),
    "closure": (lambda: {"rate": counts_in_a_closure()}, "changes Python state"),
    "iterator": (lambda: {"rate": counts_in_an_iterator()}, "uses `count`"),
    "new state": (lambda: {"update": replaces_its_state}, "changes Python state"),
    "random": (lambda: {"rate": lambda *_: random.random()}, "uses `random`"),
    "noise": (lambda: {"rate": lambda *_: torch.rand(()).item()}, "calls `rand`"),
    "clock": (lambda: {"rate": lambda *_: time.time() > 0}, "uses `time`"),
    "read": (lambda: {"rate": lambda _, w: w.grad.norm().item()}, "reads the value"),
    "branch": (lambda: {"rate": lambda _, w: 1 if w.sum() > 0 else 2}, "reads the value"),
    "caught": (lambda: {"rate": hides_its_read}, "reads the value"),
    "view": (lambda: {"update": writes_through_a_view}, "through a view"),
    "all norms": (lambda: {"rate": with_all_norms}, "different weights"),
}


@pytest.mark.parametrize("name", SPOILT)
def test_a_step_that_cannot_be_traced_waits_says_why_once_and_is_right(compiler, name):
    def make(weights):
        global STEPS
        STEPS = 0
        CALLS.clear()
        return variant(**methods())(weights)

    methods, reason = SPOILT[name]
    waits, (message,) = compare(make)
    assert (waits, compiler.call_count) == (6, 0)
    assert "the host waits" in message
    assert reason in message


def test_a_constant_that_keeps_changing_ends_in_waiting_not_in_endless_compilation(compiler):
    def between(step, optimizer, _):
        optimizer.param_groups[0]["weight_decay"] = 1 + step / 10

    _, (message,) = compare(variant(update=with_a_moving_exponent), between=between, steps=20)
    assert "keep changing" in message
    assert compiler.call_count == 8


def test_tracing_that_fails_in_a_bad_step_skips_it_and_runs_the_hooks_once(compiler):
    def between(step, optimizer, _):
        optimizer.count = int(step >= 3)
        if step == 0:
            calls.clear()
            optimizer.register_step_post_hook(lambda *_: calls.append(None))

    calls, rate = [], lambda self, weight: weight.norm().item() if self.count else 1
    assert compare(variant(rate=rate), between=between)[0] == 4
    assert len(calls) == 6


def test_a_hook_sees_clipped_gradients_and_may_change_the_rate(compiler):
    def hook(optimizer, *_):
        group = optimizer.param_groups[0]
        group["lr"] = group["params"][1].grad.norm().item()

    def between(step, optimizer, _):
        if step == 0:
            optimizer.register_step_pre_hook(hook)

    assert compare(optim.RMSprop, between=between) == (1, [])


def test_gradients_are_left_clipped(compiler):
    ours, theirs = (train(optim.RMSprop, protect)[0] for protect in (True, False))
    torch.testing.assert_close([w.grad for w in ours], [w.grad for w in theirs])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_is_listed_twice_is_stepped_twice(compiler):
    def make(weights):
        return optim.Adamax([*weights, weights[0]])

    ours, theirs = (nn.Parameter(torch.ones(3)) for _ in range(2))
    optimizers = guarded.protect(make([ours])), make([theirs])
    with held_back(1000):
        for _ in range(3):
            ours.grad, theirs.grad = torch.ones(3), torch.ones(3)
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_weights_in_one_memory_wait(compiler):
    def make(weights):
        weights[1].data = weights[0].data
        return optim.RMSprop(weights)

    assert "same memory" in compare(make, shapes=[(3,), (3,)])[1][0]


def test_a_machine_with_no_compiler_waits_and_says_so_once():
    missing = {"cpp.cxx": (None, "/nowhere/c++"), "force_disable_caches": True}
    make = functools.partial(optim.Adamax, maximize=True, weight_decay=0.1)
    with torch._inductor.config.patch(missing):
        waits, (message,) = compare(make, dtype=torch.float64)
    assert waits == 6
    assert "compil" in message.partition("device:")[2]


def test_code_that_was_compiled_wrongly_is_not_used(compiler):
    def clips_twice(step, *_):
        return lambda skip, factor, *rest: step(skip, factor * factor, *rest)

    updating.compiled.side_effect = clips_twice
    assert "other results" in compare(optim.RMSprop)[1][0]


@pytest.mark.parametrize("place", ["rehearsal", "launch"])
def test_ctrl_c_in_a_bad_step_leaves_nothing_changed(compiler, place):
    def interrupt(where):
        if armed and where == place:
            raise KeyboardInterrupt
        return 1

    def interrupted(step, *_):
        return lambda *given: (step(*given), interrupt("launch"))

    armed, compiler.side_effect = [], interrupted
    weights = [nn.Parameter(torch.ones(3)) for _ in range(9)]
    optimizer = guarded.protect(variant(rate=lambda *_: interrupt("rehearsal"))(weights))
    with held_back(1000):
        for weight in weights:
            weight.grad = torch.ones(3)
        optimizer.step()
        optimizer.step()
        before = copy.deepcopy((weights, optimizer.state_dict()["state"]))
        armed.append(weights[0].grad.fill_(math.nan))
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    torch.testing.assert_close((weights, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_a_step_that_reads_its_weight_in_another_order_is_compiled_rightly():
    def update(self, weight, state, rate, group):
        state["mean"].copy_(weight.T)
        weight.sub_(weight.grad.T, alpha=rate)

    assert compare(variant(update=update), shapes=[(20, 20)]) == (1, [])


@pytest.mark.parametrize("through_data", [False, True])
def test_autograd_notices_the_writes_that_it_notices_in_the_bare_step(compiler, through_data):
    def update(self, weight, state, rate, group):
        (weight.data if through_data else weight).sub_(weight.grad, alpha=rate)

    weights, _, waits = train(variant(update=update), True)
    assert waits == 1
    assert (weights[0]._version == 0) if through_data else (weights[0]._version > 1)


def counts_on_the_weight(self, weight):
    figures = vars(weight).setdefault("figures", {"count": 0})
    figures["count"] += 1
    return 1 / figures["count"]


def multiplies_under_autocast(self, weight, state, rate, group):
    with torch.autocast("cpu", torch.bfloat16):
        weight.sub_(weight.grad @ weight.grad, alpha=rate)


def keeps_the_gradient(self, weight, state, rate, group):
    if "last" not in state:
        state["last"] = weight.grad.detach()
        weight.kept = weight.grad
    weight.sub_(state["last"].add_(weight.grad), alpha=rate)


def into_the_kept_gradient(step, optimizer, weights):
    if step:
        weights[0].grad = weights[0].kept.copy_(weights[0].grad)


@pytest.mark.parametrize(
    ("methods", "between", "reason"),
    [
        ({"rate": counts_on_the_weight}, None, "changes Python state"),
        ({"update": multiplies_under_autocast}, None, "under autocast"),
        ({"update": keeps_the_gradient}, into_the_kept_gradient, "in the memory of"),
    ],
)
def test_what_a_rehearsal_would_get_wrong_makes_the_step_wait(compiler, methods, between, reason):
    _, (message,) = compare(variant(**methods), shapes=[(4, 4)], between=between)
    assert reason in message


def test_a_weight_that_keeps_growing_ends_in_waiting(compiler):
    def between(step, optimizer, weights):
        weights[0].grad = None
        weights[0].data = torch.ones(step + 2, 2)
        weights[0].grad = torch.ones(step + 2, 2)

    def normalised(self):
        weight = self.param_groups[0]["params"][0]
        weight.data.sub_(weight.grad / weight.data.norm(), alpha=0.1)

    _, (message,) = compare(variant(step=normalised), shapes=[(2, 2)], between=between, steps=14)
    assert "keep changing" in message
    assert compiler.call_count == 7


def test_state_that_is_cleared_is_made_again_and_the_step_stays_compiled(compiler):
    def between(step, optimizer, _):
        if step == 2:
            optimizer.state.clear()

    assert compare(Lion, between=between) == (2, [])


def test_code_that_was_compiled_with_one_thread_is_right_with_several():
    def between(step, *_):
        torch.set_num_threads(1 if step < 2 else 4)

    before = torch.get_num_threads()
    try:
        make = functools.partial(optim.RMSprop, maximize=True)
        assert compare(make, between=between, steps=40) == (1, [])
    finally:
        torch.set_num_threads(before)
