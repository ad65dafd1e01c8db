"""A whole step in one graph, whose replays run none of our Python.

Without a GPU the step's operators are recorded, and run again on the same memory.
"""

import contextlib
import copy
import math

import pytest
import torch
from support import compiled, fault_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import guarded
from guarded.testing import held_back


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read"
        result = op(*args, **(kwargs or {}))
        if op.namespace != "profiler" and not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if old is not None and old is not new:
                    old.data.copy_(new)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x, floor):
        return torch.sqrt(self.layer(x).square() * floor).mean()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), Head()

    def forward(self, x, floor):
        return self.head(self.body(x), floor)


class Loop:
    """Steps 0 to 2 warm up, and step 3 is the first of the graph."""

    def __init__(self, device, clock, protect=True, **options):
        self.device, self.clock = device, clock
        self.model = Net().to(device)
        self.x, self.floor = torch.randn(6, 4, device=device), torch.ones((), device=device)
        self.optimizer = None
        if protect:
            cuda = device == "cuda"
            bare = torch.optim.AdamW(self.model.parameters(), fused=True, capturable=cuda)
            self.optimizer = guarded.protect(bare, 1.0, model=self.model, **options)
        self.forward = compiled(self.model, **({} if protect else options))
        with (
            torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()
        ):
            for _ in range(3):
                self.step()
            guarded.check()
        self.model.zero_grad()

    def step(self):
        self.model.zero_grad()
        self.forward(self.x, self.floor).backward()
        if self.optimizer is not None:
            self.optimizer.step()

    def capture(self):
        if self.device == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.step()
            self.graph.replay()
        else:
            self.clock.capturing = True
            with Recording() as self.graph:
                self.step()
            self.clock.capturing = False
        return self

    def run(self, *floors):
        for floor in floors:
            self.floor.fill_(floor)
            self.graph.replay()
            self.clock.tick()

    def let_arrive(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.clock.tick()

    def state(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()["state"]))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def loop(request):
    with held_back(1) as clock:
        yield lambda **options: Loop(request.param, clock, **options)


@pytest.mark.parametrize(("floor", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_bad_replay_is_skipped_and_reported_long_after(loop, floor, phase):
    train = loop().capture()
    train.run(1.0, 1.0)
    before = train.state()
    train.run(floor)
    torch.testing.assert_close(train.state(), before, rtol=0, atol=0)
    train.run(*[1.0] * 200)
    assert not torch.equal(train.model.head.layer.weight, before[0]["head.layer.weight"])
    guarded.check()
    fault, stats = train.optimizer.last_fault, train.optimizer.stats
    assert (fault.step, fault.phase, fault.module, fault.op) == (6, phase, "head", "sqrt")
    assert not fault.exact
    assert (stats.steps, stats.skipped, stats.skipped_in_a_row) == (207, 1, 0)


def test_replays_train_as_steps_do(loop):
    captured = loop().capture()
    torch.manual_seed(0)
    stepped = loop()
    captured.run(1.0, 1.0)
    captured.step()
    captured.run(1.0)
    for _ in range(5):
        stepped.step()
    guarded.check()
    torch.testing.assert_close(captured.state(), stepped.state())
    assert captured.optimizer.stats.steps == 8


def test_poll_and_stats_report_without_a_wait(loop):
    train = loop().capture()
    waits = train.clock.waits
    train.run(1.0, -1.0, 1.0)
    for _ in range(2):
        assert train.optimizer.stats.skipped in (0, 1)
        train.let_arrive()
    assert (train.optimizer.stats.steps, train.optimizer.stats.skipped) == (7, 1)
    guarded.poll()
    assert train.optimizer.last_fault.step == 5
    assert train.clock.waits == waits


def test_raise_holds_the_replays_until_it_is_out(loop):
    train = loop(on_fault="raise").capture()
    before = train.state()
    train.run(-1.0, 1.0, 1.0)
    assert fault_of(lambda: None).step == 4
    torch.testing.assert_close(train.state(), before, rtol=0, atol=0)
    guarded.check()
    train.run(1.0)
    guarded.check()
    assert (train.optimizer.stats.skipped, train.optimizer.stats.steps) == (3, 8)
    assert not torch.equal(train.model.head.layer.weight, before[0]["head.layer.weight"])


def test_more_bad_replays_than_the_tape_holds_are_counted_and_the_first_is_reported(loop):
    train = loop(on_fault="raise").capture()
    train.run(*[-1.0, 1.0] * 50)
    assert fault_of(lambda: None).step == 4
    assert train.optimizer.device_stats.skipped == 100


def test_too_many_bad_replays_in_a_row_raise(loop):
    train = loop(max_skips=30).capture()
    train.run(*[math.nan] * 40)
    assert "40 bad steps in a row" in str(fault_of(lambda: None))


def test_the_guard_alone_reports_each_bad_replay_once(loop):
    faults = []
    train = loop(protect=False, on_fault=faults.append).capture()
    train.run(1.0, -1.0, *[1.0] * 50, 0.0, 1.0)
    guarded.check()
    guarded.check()
    found = [(fault.step, fault.phase, fault.module) for fault in faults]
    assert found == [(5, "forward", "head"), (56, "backward", "head")]


def test_a_step_of_a_new_shape_is_refused_with_the_cure():
    with held_back(1) as clock:
        train = Loop("cpu", clock)
        clock.capturing = True
        for _ in range(2):
            train.forward(train.x, train.floor).backward()
        with pytest.raises(RuntimeError, match="run the same step"):
            train.optimizer.step()
        with pytest.raises(RuntimeError, match="outside the capture"):
            guarded.check()
        clock.capturing = False
