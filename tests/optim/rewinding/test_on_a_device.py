"""Snapshots in pinned memory, and rewinds between the replays of a CUDA graph."""

import contextlib

import pretend_cuda
import pytest
import torch
from rewound import Run, assert_same, headlines
from support import compiled

import guarded


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """None for a real one."""
    with pretend_cuda.machine() if request.param == "pretend" else contextlib.nullcontext() as gpu:
        yield gpu


def on(gpu, **options):
    run = Run(gpu and gpu.tick, device="cuda", **options)
    run.keeps_history = False
    return run


def test_snapshots_make_no_wait_and_take_no_memory_on_the_device(pretend):
    large = torch.ones(2**16, device="cuda")
    run = on(pretend, rewind=guarded.Rewind(every=5, also=[large])).steps(1)
    pretend.waits.clear()
    pretend.largest = 0
    run.steps(30)
    assert (pretend.waits, pretend.freed_early) == ([], [])
    assert pretend.largest < large.nbytes
    large.zero_()
    run.spoil().steps(4)
    assert large.sum().item() == 2**16


def test_an_update_waits_for_the_copy_of_the_state_that_it_writes_over(pretend):
    run = on(pretend).steps(11)
    beside = pretend.streams[-1]
    work = beside, beside.after[beside]
    assert not pretend.is_ordered(work, pretend.stream())
    run.steps(1)
    assert pretend.is_ordered(work, pretend.stream())


def test_state_comes_back_from_the_host(gpu):
    run = on(gpu).steps(21)
    good = run.state()
    run.steps(12)
    torch.cuda.synchronize()
    run.spoil()
    guarded.check()
    assert_same(run.state(), good)


def test_a_rate_on_the_device_is_reported_without_a_wait(pretend):
    rate = torch.tensor(0.25, device="cuda")
    run = on(pretend, make=lambda weights: torch.optim.AdamW(weights, rate, fused=True)).steps(1)
    pretend.waits.clear()
    assert (run.steps(4).optimizer.metrics()["lr"], pretend.waits) == (0.25, [])


class Replayed:
    def __init__(self, gpu, rate):
        self.run = on(gpu, make=lambda w: torch.optim.Adam(w, rate, fused=True), wrap=compiled)
        self.batch, self.graph = list(self.run.batch()), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                self.step()
            guarded.check()
        with torch.cuda.graph(self.graph):
            self.step()

    def step(self):
        self.run.optimizer.zero_grad()
        self.loss = self.run.forward(*self.batch)
        self.loss.backward()
        self.run.optimizer.step()

    def replay(self, count):
        for _ in range(count):
            for static, new in zip(self.batch, self.run.batch(), strict=True):
                static.copy_(new)
            self.graph.replay()
            guarded.poll()
            self.run.tick() if self.run.tick else torch.cuda.synchronize()
        return self.run


def test_a_captured_step_goes_on_after_rewinds_and_obeys_the_factor(gpu, caplog):
    loop = Replayed(gpu, torch.tensor(0.02, device="cuda"))
    loop.replay(100).flip()
    loop.replay(45).spoil()
    run = loop.replay(40)
    guarded.check()
    assert [line.split()[0] for line in headlines(caplog)] == ["Rewound"] * 2
    assert loop.loss.item() < 0.3
    assert run.optimizer.rate_factor == 0.25

    before = run.weight().clone()
    loop.replay(1)
    assert not torch.equal(run.weight(), before)
    run.optimizer.rate_factor = 1e-30
    guarded.poll()
    before = run.weight().clone()
    assert_same(loop.replay(1).weight(), before)


def test_a_captured_rate_that_cannot_be_lowered_is_told(gpu):
    with pytest.warns(RuntimeWarning, match="tensor on the device as its lr"):
        Replayed(gpu, 0.02)
