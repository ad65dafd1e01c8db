"""The routes of an optimizer's step on a real device, where Triton compiles the traced ones."""

import copy
import functools
import math
import warnings

import pytest
import torch
from torch import nn, optim

import guarded

pytestmark = pytest.mark.gpu

KINDS = {
    "AdamW": optim.AdamW,
    "AdamW fused": functools.partial(optim.AdamW, fused=True),
    "AdamW one by one": functools.partial(optim.AdamW, foreach=False),
    "Adagrad": functools.partial(optim.Adagrad, lr_decay=0.5),
    **{name: getattr(optim, name) for name in ("ASGD", "NAdam", "RMSprop", "Rprop")},
}


class Pair:
    """A protected optimizer and a bare one, with more weights than one launch takes."""

    def __init__(self, make, count=20, dtype=torch.float32):
        shapes = [(1,), (3000, 7), *((3, size) for size in range(1, count - 1))]
        self.ours = [nn.Parameter(torch.randn(s, dtype=dtype, device="cuda")) for s in shapes]
        self.theirs = copy.deepcopy(self.ours)
        for weight in (*self.ours, *self.theirs):
            weight.grad = torch.zeros_like(weight)
        self.optimizer, self.bare = guarded.protect(make(self.ours), 1.0), make(self.theirs)

    def step(self, action=None, bad=False):
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            theirs.grad.copy_(ours.grad.normal_())
        if bad:
            self.ours[0].grad.fill_(math.nan)
        else:
            guarded.clip_grad_norm_(self.theirs, 1.0)
            self.bare.step()
        (action or self.optimizer.step)()

    def assert_alike(self, tolerance=1e-4):
        guarded.check()
        ours = self.ours, self.optimizer.state_dict()["state"]
        theirs = self.theirs, self.bare.state_dict()["state"]
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def waits_in(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("error:guarded.protect")
@pytest.mark.parametrize("name", KINDS)
def test_a_schedule_through_zero_makes_no_wait_and_equals_the_bare_one(name):
    pair, waits = Pair(KINDS[name]), []
    pair.step()
    for rate in (0.01, 0.0, 0.02):
        pair.optimizer.param_groups[0]["lr"] = pair.bare.param_groups[0]["lr"] = rate
        pair.step(lambda: waits.append(waits_in(pair.optimizer.step)))
    assert waits == [0, 0, 0]
    pair.assert_alike()


@pytest.mark.filterwarnings("error:guarded.protect")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compiled_step_skips_bit_for_bit(dtype):
    pair = Pair(optim.NAdam, dtype=dtype)
    pair.step()
    pair.step()
    before = copy.deepcopy((pair.ours, pair.optimizer.state_dict()["state"]))
    pair.step(bad=True)
    after = pair.ours, pair.optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    pair.assert_alike(tolerance=1e-4 if dtype is torch.float32 else 3e-2)


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_a_step_is_captured_after_one_warm_up_and_can_be_saved(name, reloads):
    pair = Pair(KINDS[name])
    pair.step()
    guarded.check()
    if reloads:
        pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pair.optimizer.step()
    for bad in (False, True, False):
        pair.step(graph.replay, bad)
    pair.assert_alike()
    assert (pair.optimizer.stats.steps, pair.optimizer.stats.skipped) == (4, 1)


@pytest.mark.filterwarnings("ignore:guarded.protect")
def test_beside_an_optimizer_that_waits_no_count_is_read_for_each_weight():
    *many, table = (nn.Parameter(torch.ones(4, 4, device="cuda")) for _ in range(50))
    optimizer = guarded.protect([optim.Adamax(many), optim.Adafactor([table])])
    for weight in (*many, table):
        weight.grad = torch.ones_like(weight)
    for _ in range(3):
        optimizer.step()
    assert waits_in(optimizer.step) < 10
