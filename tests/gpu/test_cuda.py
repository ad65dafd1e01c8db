"""What only a real device can show: waits, CUDA graphs and verdicts that truly arrive late."""

import contextlib
import functools
import gc
import math
import subprocess
import sys

import pytest
import torch
import torch.utils.checkpoint
from support import fault_of, source_of
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager

import guarded

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
MODES = [None, "reduce-overhead"]
ABOUT_A_SECOND = 2 * 10**9  # cycles of the device


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(32, 8)

    def forward(self, x, weight):
        variance = self.head(self.body(x)).float().square().mean(1)
        return torch.sqrt(variance * weight).mean()


def batch(weight=1.0):
    """A weight below 0 makes a NaN in the forward, and 0 an Inf in the backward."""
    return torch.randn(16, 32, device=DEVICE), torch.full((16,), weight, device=DEVICE)


def build(mode=None, backend="guarded", **kwargs):
    model = Net(**kwargs).to(DEVICE)
    return model, torch.compile(model, backend=backend, mode=mode)


def train(compiled, optimizer, batches):
    for inputs in batches:
        optimizer.zero_grad()
        compiled(*inputs).backward()
        optimizer.step()


def backward_only(model, compiled, inputs):
    model.zero_grad()
    compiled(*inputs).backward()


def warm_up(model, compiled):
    for _ in range(4):
        backward_only(model, compiled, batch())
    guarded.check()


@contextlib.contextmanager
def no_waiting():
    """The debug mode misses a wait on an event, so the device is also kept busy throughout."""
    torch.cuda.synchronize()
    torch.cuda._sleep(ABOUT_A_SECOND)
    asleep = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not asleep.query(), "the host waited for the device"


def test_a_wait_would_be_noticed():
    with pytest.raises(RuntimeError, match="synchroniz"), no_waiting():
        torch.ones(1, device=DEVICE).item()
    with pytest.raises(AssertionError, match="waited"), no_waiting():
        torch.cuda.current_stream().record_event().synchronize()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, lr=0.01),
        lambda p: guarded.protect(torch.optim.SGD(p, lr=0.01, momentum=0.9), max_norm=1.0),
        lambda p: guarded.protect(torch.optim.AdamW(p), max_norm=1.0),
        lambda p: guarded.protect(torch.optim.AdamW(p, fused=True), max_norm=1.0),
    ],
    ids=["unprotected", "sgd", "adamw", "fused_adamw"],
)
def test_a_healthy_step_never_waits(make, mode):
    model, compiled = build(mode)
    optimizer = make(model.parameters())
    # Deep enough that the pools of pinned and device memory hold what queued steps need.
    train(compiled, optimizer, [batch() for _ in range(4)])
    batches = [batch() for _ in range(3)]
    torch.cuda._sleep(ABOUT_A_SECOND // 4)
    train(compiled, optimizer, batches * 2)
    guarded.check()
    before = model.head.weight.clone()
    with no_waiting():
        train(compiled, optimizer, batches)
        guarded.backward_norms()
    guarded.check()
    assert not torch.equal(before, model.head.weight)


def test_inference_never_waits_and_its_fault_comes_later():
    _, compiled = build()
    good, bad = batch(), batch(-1.0)
    with torch.no_grad():
        compiled(*good)
        torch.cuda._sleep(ABOUT_A_SECOND // 4)
        for _ in range(4):
            compiled(*good)
        guarded.check()
        with no_waiting():
            compiled(*bad)
            compiled(*good)
    fault = fault_of(lambda: None)
    assert (fault.phase, fault.op, fault.step, fault.exact) == ("forward", "sqrt", 5, True)


@pytest.mark.parametrize("protected", [False, True])
@pytest.mark.parametrize("by_block", [False, True])
def test_cuda_graphs_are_captured_as_often_as_without_the_guard(by_block, protected):
    def captures(backend):
        torch.compiler.reset()
        counters.clear()
        model = Net().to(DEVICE)
        compile = functools.partial(torch.compile, backend=backend, mode="reduce-overhead")
        if by_block:
            model.body, model.head = compile(model.body), compile(model.head)
        else:
            model = compile(model)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        if protected and backend == "guarded":
            optimizer = guarded.protect(optimizer, max_norm=1.0)
        for step in range(12):
            torch.compiler.cudagraph_mark_step_begin()
            if step % 4 == 3:
                torch.cuda._sleep(ABOUT_A_SECOND // 50)  # some verdicts are late and some not
            train(model, optimizer, [batch()])
        guarded.check()
        manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
        return manager.new_graph_id().id, counters["inductor"]["cudagraph_skips"]

    plain = captures("inductor")
    assert plain[0] >= 1
    assert captures("guarded") == plain


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("weight", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_late_fault_outlives_later_steps_and_is_blamed(mode, weight, phase):
    """With CUDA graphs, the healthy steps behind it write over the graph's verdict and inputs."""
    model, compiled = build(mode)
    warm_up(model, compiled)
    batches = [batch(weight), batch(), batch()]
    torch.cuda._sleep(ABOUT_A_SECOND)
    for inputs in batches:
        backward_only(model, compiled, inputs)
    fault = fault_of(lambda: None)
    assert (fault.phase, fault.op, fault.step, fault.exact) == (phase, "sqrt", 4, True), fault
    assert "torch.sqrt" in source_of(fault)
    guarded.check()


def test_a_late_fault_is_raised_at_the_next_forward_after_it_arrives():
    model, compiled = build()
    warm_up(model, compiled)
    good, bad = batch(), batch(0.0)
    torch.cuda._sleep(ABOUT_A_SECOND)
    backward_only(model, compiled, bad)
    torch.cuda.synchronize()
    with pytest.raises(guarded.NonFiniteError, match="sqrt"):
        compiled(*good)


def test_a_late_fault_names_its_line_after_the_weights_are_spoilt():
    model, compiled = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(compiled, optimizer, [batch() for _ in range(3)])
    batches = [batch(-1.0), batch()]
    torch.cuda._sleep(ABOUT_A_SECOND)
    train(compiled, optimizer, batches)
    fault = fault_of(lambda: None)
    assert (fault.phase, fault.step) == ("forward", 3)
    assert "torch.sqrt" in source_of(fault)


@pytest.mark.parametrize("mode", MODES)
def test_the_norms_of_a_backward_outlive_the_next(mode):
    model, compiled = build(mode)
    warm_up(model, compiled)
    backward_only(model, compiled, batch())
    norms = guarded.backward_norms()
    expected = {name: p.grad.double().norm() for name, p in model.named_parameters()}
    backward_only(model, compiled, batch(100.0))
    torch.testing.assert_close(norms, expected, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("mode", MODES)
def test_a_replay_draws_the_same_dropout_mask(mode):
    def loss(x):
        dropped = nn.functional.dropout(x, 0.5)
        return torch.log(dropped).sum()

    compiled = torch.compile(loss, backend="guarded", mode=mode)
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    outcomes = []
    for _ in range(24):  # a mask keeps both elements one time in four
        x.grad = None
        try:
            compiled(x).backward()
            guarded.check()
            outcomes.append(None)
        except guarded.NonFiniteError as error:
            outcomes.append((error.fault.op, error.fault.exact))
    assert set(outcomes) == {None, ("log", True)}


@pytest.mark.parametrize("mode", MODES)
def test_losses_with_dropout_are_those_of_plain_inductor(mode):
    def losses(backend):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, compiled = build(mode, backend, dropout=0.3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        found = []
        for _ in range(6):
            optimizer.zero_grad()
            loss = compiled(*batch())
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return found

    assert losses("guarded") == pytest.approx(losses("inductor"), rel=1e-4)


@pytest.mark.parametrize("protected", [False, True])
def test_float16_overflow_is_left_to_the_scaler_and_a_forward_fault_is_not(protected):
    model, compiled = build()
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**28)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if protected:
        optimizer = guarded.protect(optimizer, max_norm=1.0, on_fault="raise", scaler=scaler)

    def step(inputs):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype=torch.float16):
            loss = compiled(*inputs)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    before = model.head.weight.clone()
    for _ in range(20):
        step(batch())
    guarded.check()
    assert scaler.get_scale() < 2.0**28
    assert not torch.equal(before, model.head.weight)
    assert all(p.isfinite().all() for p in model.parameters())
    fault = fault_of(lambda: step(batch(-1.0)))
    assert (fault.phase, fault.op) == ("forward", "sqrt")


def test_a_checkpoint_recomputed_on_autograds_thread_is_guarded():
    model = Net().to(DEVICE)
    model.compile(backend="guarded")

    def step(weight):
        x, weights = batch(weight)
        loss = torch.utils.checkpoint.checkpoint(
            model, x.requires_grad_(), weights, use_reentrant=True
        )
        loss.backward()

    step(1.0)
    guarded.check()
    fault = fault_of(lambda: step(0.0))
    assert (fault.phase, fault.op, fault.step) == ("backward", "sqrt", 1)


def test_replaying_a_checkpointed_dropout_leaves_its_generators_in_step():
    def loss(x):
        def block(x):
            return nn.functional.dropout(x.sqrt(), 0.5).square()

        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False).sum()

    compiled = torch.compile(loss, backend="guarded")
    for value, phase in ((-1.0, "forward"), (0.0, "backward")):
        x = torch.full((256,), value, device=DEVICE, requires_grad=True)
        fault = fault_of(lambda: compiled(x).backward())  # noqa: B023
        assert (fault.phase, fault.op, fault.exact) == (phase, "sqrt", True), fault
    x = torch.rand(256, device=DEVICE).add(1).requires_grad_()
    result = compiled(x)
    result.backward()
    # The loss is linear in x, so this holds only if both halves drew the same mask.
    torch.testing.assert_close((x * x.grad).sum(), result)


def test_a_graph_loaded_from_the_cache_is_guarded_and_captured():
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        model, compiled = build("reduce-overhead")
        warm_up(model, compiled)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert get_manager(torch.cuda.current_device()).new_graph_id().id == 2
    fault = fault_of(lambda: backward_only(model, compiled, batch(0.0)))
    assert (fault.phase, fault.op, fault.exact) == ("backward", "sqrt", True)


def test_a_nan_on_a_busy_side_stream_is_neither_missed_nor_invented():
    faults, side = [], torch.cuda.Stream()
    model = nn.Sequential(*(Net().body for _ in range(2))).to(DEVICE)
    for block in model:
        block.forward = torch.compile(
            block.forward, backend=guarded.backend(on_fault=faults.append)
        )
    batches = [torch.full((4, 32), value, device=DEVICE) for value in (1.0, 1.0, math.nan, 1.0)]
    torch.cuda.synchronize()
    counts = []
    for x in batches:  # each finds the readings of the one before in the stream's pool
        with torch.no_grad(), torch.cuda.stream(side):
            torch.cuda._sleep(ABOUT_A_SECOND // 4)
            model(x)
        guarded.poll()
        guarded.check()
        counts.append(len(faults))
    assert counts == [0, 0, 1, 1]


class Logging(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(8))

    def forward(self, x, weight, logs):
        out = self.head(self.body(x))
        if logs:
            self.level = out.detach().mean(0)
        return torch.sqrt(out.square().mean(1) * weight).mean()


@pytest.mark.parametrize("every", [1, 3])
def test_a_buffer_that_cuda_graphs_assign_is_kept_and_taken_back(every):
    model = Logging().to(DEVICE)
    compiled = torch.compile(model, backend="guarded", mode="reduce-overhead")
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), lr=0.1), model=model)
    train(compiled, optimizer, [(*batch(), step % every == 0) for step in range(12)])
    before = model.level.clone()
    train(compiled, optimizer, [(*batch(-1.0), True)])
    guarded.check()
    assert optimizer.stats.skipped == 1
    assert before.any()
    assert torch.equal(model.level, before)


def test_a_replay_writes_to_no_memory_that_has_been_given_out_again():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).to(DEVICE)
    compiled, (x, _) = torch.compile(model, backend="guarded"), batch()
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), lr=0.1), model=model)

    def step():
        optimizer.zero_grad()
        compiled(x).square().mean().backward()
        optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for _ in range(3):
            step()
        guarded.check()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            step()
        model.register_buffer("late", torch.zeros(2, device=DEVICE))  # so a new snapshot is made
        step()
        gc.collect()
        bystanders = [torch.full((64,), 7.0, device=DEVICE) for _ in range(4096)]
        graph.replay()
        guarded.check()
        assert torch.stack(bystanders).eq(7).all()


@pytest.mark.parametrize("norm_type", [2, 3, "inf"])
def test_a_step_and_its_health_sample_copy_no_weight(norm_type):
    size = 2**27  # a weight that is larger is read with a stride
    weights = [nn.Parameter(torch.ones(n, device=DEVICE)) for n in (size, size + 2)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = guarded.protect(torch.optim.SGD(weights), 1.0, norm_type=norm_type)
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    guarded.check()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < size


def test_the_largest_magnitude_of_a_list_keeps_a_nan():
    weight = nn.Parameter(torch.ones(10**6, device=DEVICE))
    weight.grad = torch.ones_like(weight)
    weight.grad[123456] = math.nan
    assert guarded.grad_norm([weight], "inf").isnan()


ON_THE_SECOND = """
import torch, guarded
weight = torch.nn.Parameter(torch.ones(4, device="cuda:1"))
optimizer = guarded.protect(torch.optim.SGD([weight]), 1.0)
for _ in range(3):
    weight.grad = guarded.probe_loss(weight.detach().sum()).expand(4).clone()
    optimizer.step()
guarded.check()
assert not torch._C._cuda_hasPrimaryContext(0)
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_run_on_the_second_gpu_opens_no_context_on_the_first():
    done = subprocess.run([sys.executable, "-c", ON_THE_SECOND], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
