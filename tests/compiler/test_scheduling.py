"""Probes leave Inductor's order of kernels alone, and a replay follows that order."""

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F

import guarded
from benchmarks import counting, workloads


class Noisy(nn.Module):
    """Like attention with dropout on a GPU: an operator draws for itself before Inductor does."""

    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = (nn.Linear(64, 64) for _ in range(3))
        self.norm = nn.LayerNorm(64)

    def forward(self, x):
        noise = torch.poisson(self.first(x).abs().detach())
        x = self.norm(x + F.dropout(self.up(noise), 0.25))
        return x + F.dropout(self.down(self.up(x).relu()), 0.25)


def test_without_gradients_the_random_stream_and_the_peak_are_those_of_inductor():
    workload = workloads.Workload(nn.Sequential(Noisy(), Noisy()), torch.randn(512, 64))

    @torch.no_grad()
    def measure(backend):
        model = torch.compile(workload.model, backend=backend)
        torch.manual_seed(0)
        result = model(workload.inputs)
        return result, counting.peak_bytes(lambda: model(workload.inputs), workload, "cpu")

    (expected, plain_peak), (result, peak) = measure("inductor"), measure("guarded")
    torch.testing.assert_close(result, expected)
    assert peak - plain_peak < workload.inputs.nbytes / 4


def two_draws(x, weight):
    wide = [x @ (weight + shift) for shift in range(3)]  # in this order, all three live at once
    noise = torch.poisson(sum(value @ weight.t() for value in wide).abs())
    total = F.dropout(x.abs() + 1, 0.5) @ weight[:, :1].exp()
    return total / total + noise, (total == 0).sum()


@pytest.mark.parametrize("seeds_come_first", [False, True])
def test_a_replay_draws_in_the_order_that_inductor_chose(seeds_come_first, tmp_path):
    options = {"reorder_for_locality": False, "reorder_for_peak_memory": seeds_come_first}
    found = []
    backend = guarded.backend(level="ends", fault_dir=tmp_path, on_fault=found.append)
    checked = torch.compile(two_draws, backend=backend, options=options)
    (_, empty_rows), [code, *_] = run_and_get_code(
        checked, torch.randn(2048, 3), torch.randn(3, 64)
    )
    assert (code.rindex("aten.randint") < code.rindex("aten.poisson.default(")) == seeds_come_first
    [fault] = found
    assert (fault.op, fault.exact) == ("div", True)
    assert dict(fault.details)["inputs"].endswith(f", {int(empty_rows)} zeros")
    [saved] = tmp_path.iterdir()
    again = guarded.load_fault(saved).replay()
    assert dict(again.details)["inputs"] == dict(fault.details)["inputs"]
