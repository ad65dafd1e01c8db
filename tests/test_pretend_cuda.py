"""Each check of the pretend device fires on the fault that it is for, and on nothing near it."""

import copy

import pretend_cuda
import pytest
import torch
from pretend_cuda import Refused
from support import compiled
from torch import nn

CUDA = torch.device("cuda", 0)


def ones(*shape, device="cuda"):
    return torch.ones(shape, device=device)


def test_results_stay_on_the_device_of_their_operands(pretend):
    x = ones(4)
    made = [x + 1, x[1:], x.double(), x.new_zeros(2), torch.zeros_like(x), copy.deepcopy(x)]
    made += [*torch._foreach_mul([x, x], 2), torch.tensor([1.0], device="cuda"), x.cpu().cuda()]
    made += torch._foreach_pow(2.0, [x])
    assert {(t.device, t.is_cuda, t.is_cpu, t.get_device()) for t in made} == {
        (CUDA, True, False, 0)
    }
    assert (x.cpu().device.type, x.to("cuda:1").get_device()) == ("cpu", 1)
    with torch.inference_mode():
        assert ones(2, 3).T.reshape(-1).device == CUDA


def test_torch_is_as_before_afterwards():
    before = dict(vars(torch.Tensor)), torch.tensor, torch.cuda.Stream
    with pretend_cuda.machine():
        x = ones(2)
    assert (dict(vars(torch.Tensor)), torch.tensor, torch.cuda.Stream) == before
    assert x.is_cpu


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_model_trains_as_on_the_cpu(pretend, is_compiled):
    def trained(device):
        torch.manual_seed(0)
        layers = nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)
        model = nn.Sequential(*layers).to(device)
        forward = compiled(model) if is_compiled else model
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            forward(torch.arange(5, device=device))[:, 1].sum().backward()
            optimizer.step()
        assert {p.grad.device.type for p in model.parameters()} == {device}
        return [value.cpu() for value in model.state_dict().values()]

    torch.testing.assert_close(trained("cuda"), trained("cpu"))


def test_what_a_compiled_graph_makes_is_on_the_device(pretend):
    def function(x):
        return x.to(torch.float64) + torch.arange(2, device=x.device) + torch.tensor(1.0)

    result = torch.compile(function, backend="aot_eager", fullgraph=True)(ones(2))
    assert (result.device, result.tolist()) == (CUDA, [2, 3])


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0])],
        lambda x: torch.equal(x, x),
        lambda x: torch.empty(2).copy_(x, non_blocking=True),
        lambda x: x.copy_(torch.ones(2)),
        lambda x: torch.tensor([1.0], device="cuda"),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
    ],
)
def test_a_wait_is_noted_with_its_line(pretend, read):
    read(ones(2))
    [wait] = pretend.waits
    assert wait.endswith(f"test_pretend_cuda.py:{read.__code__.co_firstlineno}")


def test_what_a_device_does_by_itself_is_no_wait(pretend):
    x = ones(2) * torch.tensor(2.0) + torch.ones(2).to("cuda", non_blocking=True)
    torch.empty(2, pin_memory=True).copy_(x[x.long() * 0], non_blocking=True)
    assert pretend.waits == []


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + ones(2, device="cuda:1"),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: torch._foreach_add_([x, torch.ones(2)], [x, x]),
    ],
)
def test_mixed_devices_are_refused(pretend, mix):
    with pytest.raises(Refused, match="two devices"):
        mix(ones(2))


def test_an_event_is_late_and_the_host_may_read_only_after_it(pretend):
    host = torch.zeros(2, pin_memory=True).copy_(ones(2), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    for _ in range(2):
        assert not event.query()
        with pytest.raises(Refused, match="the host may read"):
            host.tolist()
        pretend.tick()
    assert event.query()
    assert (host.tolist(), pretend.waits) == ([1, 1], [])


@pytest.mark.parametrize("is_announced", [False, True])
def test_a_stream_must_wait_for_another_and_say_that_it_uses_its_memory(pretend, is_announced):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = ones(2)
    with pytest.raises(Refused, match="another stream"):
        x + 1
    torch.cuda.current_stream().wait_stream(side)
    x + 1
    if is_announced:
        x.record_stream(torch.cuda.current_stream())
    del x
    assert len(pretend.freed_early) == (not is_announced)


def test_a_capture_computes_nothing_and_a_replay_runs_on_the_same_memory(pretend):
    x, scalar = ones(2), torch.tensor(3.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert torch.cuda.is_current_stream_capturing()
        result = x.add_(1) * scalar
    assert x.tolist() == [1, 1]
    assert result.isnan().all()
    scalar.zero_()
    graph.replay()
    graph.replay()
    assert (x.tolist(), result.tolist()) == ([3, 3], [9, 9])
    del x
    with pytest.raises(Refused, match="has been freed"):
        graph.replay()


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.item(),
        lambda x: torch.ones(1).to("cuda", non_blocking=True),
        lambda x: torch.cuda.Event().query(),
    ],
)
def test_a_capture_refuses_the_host(pretend, action):
    x = ones()
    with pytest.raises(Refused, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        action(x)


def test_the_generic_event_wakes_the_current_device(pretend):
    stream = torch.cuda.current_stream(ones(2, device="cuda:1").device)
    torch.cuda.Event().record(stream)
    assert pretend.contexts == {1}
    torch.Event().record(stream)
    assert pretend.contexts == {0, 1}


def test_a_reduction_in_float64_counts_as_a_copy_unless_one_kernel_takes_the_list(pretend):
    x, pretend.largest = ones(100), 0
    torch._foreach_norm([x], 2, dtype=torch.float64)
    assert pretend.largest == 8
    torch._foreach_norm([x, x[::2]], 2, dtype=torch.float64)
    assert pretend.largest == 800


def test_mps_has_no_float64_and_no_safe_copy_that_does_not_block():
    with pretend_cuda.machine("mps"):
        x = ones(2, device="mps")
        assert (x.device.type, x.is_cuda, x.is_cpu) == ("mps", False, False)
        with pytest.raises(Refused, match="float64"):
            x.double()
        with pytest.raises(Refused, match="host's memory"):
            torch.ones(2).to("mps", non_blocking=True)
