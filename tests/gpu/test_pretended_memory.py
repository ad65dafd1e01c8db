"""Memory that graphs keep or take back, and memory that a norm must not take."""

import gc
import math
import types
import weakref

import pretend_cuda
import pytest
import torch
from pretended_run import Run, assert_same
from torch import nn
from torch._inductor import cudagraph_trees

import guarded
from guarded.passes import readings


@pytest.mark.parametrize("shares", [False, True])
def test_a_replay_needs_nothing_that_a_cache_or_the_wrapper_holds(pretend, request, shares):
    if shares:
        request.getfixturevalue("two_ranks")
    options = {"replicated": True} if shares else {"reuse_norm": True}
    run = Run(pretend, spikes=True, on_fault="raise", **options).warm_up()
    replay = run.capture()
    run.optimizer = run.optimizer.optimizer
    pretend_cuda.forget_constants()
    gc.collect()
    before = run.model.head.weight.clone()
    assert not torch.equal(before, run.train(1, step=replay).model.head.weight)


def test_a_constant_is_not_made_inside_a_capture(pretend):
    run = Run(pretend, reuse_norm=True).warm_up()
    pretend_cuda.forget_constants()
    with pytest.raises(RuntimeError, match=r"before torch\.cuda\.graph"):
        run.capture()


def test_replays_and_other_steps_go_back_to_the_same_buffers(pretend):
    run = Run(pretend).warm_up()
    replay = run.capture()
    run.model.register_buffer("late", torch.zeros(2, device="cuda"))  # so a new snapshot is made
    run.train(1)
    gc.collect()
    for good, bad in ((replay, run.step), (run.step, replay)):
        run.x.add_(1)
        before = run.train(1, step=good).state()
        assert_same(run.train(-1, step=bad).state(), before)


def test_a_replay_may_write_to_the_snapshot_of_an_optimizer_that_is_gone(pretend):
    run = Run(pretend)
    extra = nn.Parameter(torch.ones(1, device="cuda"))
    other = guarded.protect(torch.optim.SGD([extra]), model=run.model)
    replay = run.warm_up().capture()
    del other
    gc.collect()
    run.train(1, step=replay)
    guarded.check()
    assert run.optimizer.stats.steps == 4


class Router(nn.Linear):
    """Stands for a model under `reduce-overhead`: what it assigns is an output of a CUDA graph."""

    def __init__(self, monkeypatch, kind):
        super().__init__(2, 2)
        self.kind, self.outputs = kind, []
        self.register_buffer("load", None if kind == "first_none" else torch.zeros(2))
        node = types.SimpleNamespace(path_live_weakrefs=self.live_outputs)
        manager = types.SimpleNamespace(current_node=node)
        monkeypatch.setattr(cudagraph_trees, "get_manager", lambda *_, **__: manager)

    def live_outputs(self):
        return [storage for reference in self.outputs if (storage := reference()) is not None]

    def forward(self, x, assigns):
        shares = super().forward(x).softmax(-1)
        if assigns:
            load = shares.mean(0) if self.kind == "with_history" else shares.detach().mean(0)
            self.load = load
            self.outputs.append(weakref.ref(load.untyped_storage()))
        return shares.square().mean()


@pytest.mark.parametrize("kind", ["plain", "first_none", "with_history"])
def test_no_output_of_a_cuda_graph_is_held_past_its_step(pretend, monkeypatch, kind):
    model = Router(monkeypatch, kind).cuda()
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), lr=0.1), model=model)
    for value, assigns in [(1, True), (2, True), (3, False), (math.nan, True), (4, True)]:
        optimizer.zero_grad()
        before = model.load
        model(torch.full((3, 2), value * 1.0, device="cuda"), assigns).backward()
        expected = (before if math.isnan(value) else model.load).detach().clone()
        optimizer.step()
        pretend.tick()
        assert model.live_outputs() == []
        assert_same(model.load, expected)
    assert model.load.requires_grad == (kind == "with_history")


def test_an_output_that_has_been_taken_back_is_left_alone(pretend, monkeypatch):
    """An evaluation has assigned it, and the next step's graphs have freed it."""
    model = Router(monkeypatch, "plain").cuda()
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), lr=0.1), model=model)
    x = torch.ones(3, 2, device="cuda")
    with torch.no_grad():
        model(x, assigns=True)

    def refuse():
        raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten")

    model.load.data_ptr = refuse
    model.outputs.clear()
    model(x, assigns=False).backward()
    optimizer.step()
    guarded.check()
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (1, 0)


@pytest.mark.parametrize("order", [2, 1, "inf", 3, 0, "-inf"])
def test_no_norm_copies_a_whole_tensor(pretend, monkeypatch, order):
    monkeypatch.setattr(readings, "_PIECE", 2**10)
    size = 2**15
    dense = torch.randn(size)
    shapes = dense, dense.half(), dense.double(), dense.view(8, 8, -1).permute(2, 0, 1)
    gradients = [t.cuda() for t in (*shapes, dense * (1 + 1j), torch.ones(3))]
    gradients += [torch.randn(2 * size).cuda()[::2], *[torch.empty(0).cuda()] * (order != "-inf")]
    weights = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    pretend.largest = 0
    found = guarded.grad_norm(weights, order)
    assert pretend.largest < size
    sizes = [gradient.to(torch.complex128).abs() for gradient in gradients if gradient.numel()]
    each = [torch.linalg.vector_norm(some, float(order)) for some in sizes]
    torch.testing.assert_close(found, torch.linalg.vector_norm(torch.stack(each), float(order)))
    gradients[-1 - (order != "-inf")][-1] = math.nan
    assert order == 0 or guarded.grad_norm(weights, order).isnan()


def test_a_health_sample_copies_no_weight(pretend, monkeypatch):
    monkeypatch.setattr("guarded.health.weights._MOST_READ", 2**18)  # the second is read in part
    weights = [nn.Parameter(torch.ones(size, device="cuda")) for size in (2**18, 2**18 + 2)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = guarded.protect(torch.optim.SGD(weights, lr=0.0), 1.0)
    pretend.largest = 0
    optimizer.step()
    guarded.check()
    assert pretend.largest < 2**18
    assert optimizer.metrics()["weight_norm/group0"] == pytest.approx(2**9.5, rel=1e-3)


def test_an_eager_probe_copies_no_gradient(pretend, monkeypatch):
    monkeypatch.setattr(readings, "_PIECE", 2**10)
    gradient, pretend.largest = torch.ones(2**14, 4, device="cuda"), 0
    assert readings.norm(gradient).item() == 256
    assert pretend.largest <= 8 * 2**10
