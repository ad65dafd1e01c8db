"""Each route of an optimizer's step on the pretend device, for which nothing can be compiled."""

import contextlib
import copy
import functools
import math
import warnings

import pretend_cuda
import pytest
import torch
from torch import nn, optim
from uncompiled import uncompiled_updates

import guarded

pytestmark = pytest.mark.filterwarnings("error:guarded.protect")


class Signum(optim.Optimizer):
    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["mean"] = torch.zeros_like(weight)
                weight.sub_(state["mean"].lerp_(weight.grad, 0.1).sign(), alpha=group["lr"])


TORCHS = {
    "AdamW": optim.AdamW,
    "AdamW fused": functools.partial(optim.AdamW, fused=True),
    "AdamW foreach": functools.partial(optim.AdamW, foreach=True),
    "Adam one by one": functools.partial(optim.Adam, foreach=False, amsgrad=True),
    "SGD": functools.partial(optim.SGD, momentum=0.9),
    "SGD foreach": functools.partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    "Adagrad": functools.partial(optim.Adagrad, lr_decay=0.5),
    "RMSprop capturable": functools.partial(optim.RMSprop, capturable=True),
    **{
        name: getattr(optim, name)
        for name in ("Adadelta", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop")
    },
}
NEVER_WAIT = TORCHS | {"Signum": Signum}


@pytest.fixture(autouse=True)
def uncompiled():
    with uncompiled_updates():
        yield


def weights(count=2, device="cuda"):
    torch.manual_seed(1)
    made = [nn.Parameter(torch.randn(3, 2 + index).to(device)) for index in range(count)]
    for weight in made:
        weight.grad = torch.zeros_like(weight)
    return made


def feed(parameters, seed, bad=False):
    torch.manual_seed(seed)
    for parameter in parameters:
        parameter.grad.copy_(torch.randn(parameter.shape))
    if bad:
        parameters[-1].grad[0, 0].fill_(math.nan)


def bare_step(optimizer, parameters, seed):
    feed(parameters, seed)
    nn.utils.clip_grad_norm_(parameters, 1.0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This instance was constructed with capturable")
        optimizer.step()


def waits_in(gpu, action):
    before = len(gpu.waits)
    action()
    found = gpu.waits[before:]
    gpu.tick()
    return found


def assert_alike(ours, optimizer, theirs, bare):
    """The devices of the saved state are compared too."""
    tolerance = 1e-2 if isinstance(bare, optim.Muon) else 2e-5  # it computes in bfloat16
    saved, expected = optimizer.state_dict(), bare.state_dict()
    assert saved["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(
        (ours, saved["state"]), (theirs, expected["state"]), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("name", NEVER_WAIT)
def test_a_scheduled_run_never_waits_skips_a_bad_step_and_equals_the_bare_one(pretend, name):
    ours, theirs = weights(), weights()
    optimizer, bare = guarded.protect(NEVER_WAIT[name](ours), 1.0), NEVER_WAIT[name](theirs)
    for step, rate in enumerate([0.01, 0.0, 0.02, 0.01, 0.0, 0.005, 0.01, 0.01]):
        optimizer.param_groups[0]["lr"] = bare.param_groups[0]["lr"] = rate
        if step == 5:
            before = copy.deepcopy((ours, optimizer.state_dict()["state"]))
            feed(ours, 0, bad=True)
            assert waits_in(pretend, optimizer.step) == []
            after = ours, optimizer.state_dict()["state"]
            torch.testing.assert_close(after, before, rtol=0, atol=0)
            guarded.check()  # blame reads tensors
        feed(ours, step)
        waits = waits_in(pretend, optimizer.step)
        assert waits == [] or step < (2 if name == "Signum" else 1)
        bare_step(bare, theirs, step)
    guarded.check()
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (9, 1)
    assert_alike(ours, optimizer, theirs, bare)


@pytest.mark.parametrize(
    ("name", "warm_up", "reloads"),
    [
        *((name, 1, False) for name in TORCHS),
        *((name, 1, True) for name in ("AdamW", "AdamW fused", "Adagrad", "NAdam")),
        ("Signum", 2, False),
    ],
)
def test_a_captured_step_replays_skips_and_is_saved(pretend, name, warm_up, reloads):
    ours, theirs = weights(), weights()
    optimizer, bare = guarded.protect(NEVER_WAIT[name](ours), 1.0), NEVER_WAIT[name](theirs)
    for step in range(warm_up):
        feed(ours, step)
        optimizer.step()
        bare_step(bare, theirs, step)
    guarded.check()
    if reloads:
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = bare.param_groups[0]["lr"] = 0.003
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for step in range(4):
        feed(ours, step, bad=step == 1)
        graph.replay()
        if step != 1:
            bare_step(bare, theirs, step)
    guarded.check()
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (warm_up + 4, 1)
    assert_alike(ours, optimizer, theirs, bare)


@pytest.mark.parametrize("kind", [optim.RMSprop, optim.NAdam, optim.ASGD, Signum])
def test_replays_follow_a_learning_rate_on_the_device(pretend, kind):
    ours, theirs, rate = weights(), weights(), torch.tensor(0.01, device="cuda")
    optimizer, bare = guarded.protect(kind(ours, lr=0.01), 1.0), kind(theirs, lr=0.01)
    for step in range(2):
        feed(ours, step)
        optimizer.step()
        bare_step(bare, theirs, step)
        optimizer.param_groups[0]["lr"] = rate
    guarded.check()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for step, value in enumerate((0.1, 0.0, 0.05)):
        rate.fill_(value)
        bare.param_groups[0]["lr"] = value
        feed(ours, step)
        graph.replay()
        bare_step(bare, theirs, step)
    guarded.check()
    torch.testing.assert_close(ours, theirs)


def test_a_capture_with_options_that_have_not_been_compiled_is_refused_and_can_be_mended(pretend):
    optimizer = guarded.protect(optim.RMSprop(weights()), 1.0)
    optimizer.step()
    guarded.check()
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(RuntimeError, match="Warm up"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    optimizer.step()
    guarded.check()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


def test_an_optimizer_that_waits_says_so_and_cannot_be_captured(pretend):
    optimizer = guarded.protect(optim.Adafactor(weights()), 1.0)
    with pytest.warns(RuntimeWarning, match="the host waits"):
        optimizer.step()
    guarded.check()
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(graph):
        optimizer.step()


@pytest.mark.parametrize("kind", [optim.Adamax, optim.NAdam, optim.Adagrad, optim.AdamW])
@pytest.mark.parametrize("cause", ["a neighbour", "new state", "a patched step", "saving"])
def test_a_step_that_waits_does_not_wait_for_each_weight(pretend, kind, cause):
    def waits(count):
        *many, last = weights(count)
        members = [kind(many), optim.Adafactor([last])] if cause == "a neighbour" else []
        optimizer = guarded.protect(members or kind([*many, last]))
        gradient, last.grad = last.grad, last.grad if members else None
        for _ in range(3):
            waits_in(pretend, optimizer.step)
        last.grad = gradient
        if cause == "a patched step":
            optimizer.optimizer.step = optimizer.optimizer.step
        found = waits_in(pretend, optimizer.state_dict if cause == "saving" else optimizer.step)
        guarded.check()
        return len(found)

    warnings.filterwarnings("ignore", "guarded.protect: the host waits .*device$")
    assert waits(6) == waits(3)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam])
def test_state_that_is_loaded_past_the_wrapper_goes_to_the_device_too(pretend, kind):
    ours, theirs = weights(), weights()
    optimizer, bare = guarded.protect(kind(ours), 1.0), kind(theirs)
    for step in range(5):
        if step == 3:
            optimizer.optimizer.load_state_dict(copy.deepcopy(bare.state_dict()))
        feed(ours, step)
        assert waits_in(pretend, optimizer.step) == [] or step == 0
        bare_step(bare, theirs, step)
    assert_alike(ours, optimizer, theirs, bare)


def test_weights_on_two_devices_are_skipped_together(pretend):
    ours, theirs = ([*weights(1, "cuda:0"), *weights(1, "cuda:1")] for _ in range(2))
    optimizer, bare = guarded.protect(optim.NAdam(ours), 1.0), optim.NAdam(theirs)
    for step in range(4):
        feed(ours, step, bad=step == 2)
        optimizer.step()
        if step != 2:
            bare_step(bare, theirs, step)
    assert_alike(ours, optimizer, theirs, bare)


@pytest.mark.parametrize("name", ["AdamW", "AdamW fused", "SGD", "RMSprop"])
def test_a_device_with_no_fast_path_waits_and_hands_no_flag_to_a_kernel(name):
    handed = []
    with pretend_cuda.machine("mps"), contextlib.ExitStack() as stack:
        stack.enter_context(pytest.warns(RuntimeWarning, match="the host waits"))
        ours, theirs = weights(device="mps"), weights(device="mps")
        optimizer, bare = guarded.protect(TORCHS[name](ours), 1.0), TORCHS[name](theirs)
        optimizer.register_step_pre_hook(
            lambda given, *_: handed.append(vars(given).keys() & {"found_inf", "grad_scale"})
        )
        for step in range(4):
            feed(ours, step, bad=step == 2)
            optimizer.step()
            if step != 2:
                bare_step(bare, theirs, step)
        assert_alike(ours, optimizer, theirs, bare)
        guarded.check()
    assert handed == [set()] * 3
