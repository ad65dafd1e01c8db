"""The spike rule inside a graph that runs none of our Python."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import code_of

import guarded
from guarded.testing import held_back

ROOT = Path(__file__).parents[2]
Loop = runpy.run_path(str(ROOT / "tests/runtime/test_capture.py"))["Loop"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def train(request):
    """Its gradients grow with the root of the number that each replay is given."""
    with held_back(1) as clock:
        loop = Loop(request.param, clock, spikes=guarded.Spikes(threshold=1), on_fault="raise")
        loop.optimizer.param_groups[0]["lr"] = 1e-5
        yield loop.capture()


def test_replays_learn_the_usual_norm_skip_spikes_and_accept_a_new_level(train, caplog):
    train.run(1e6, *[1.0] * 35)  # the first is in the warm-up
    before = train.state()
    train.run(1e12, 1e4)
    torch.testing.assert_close(train.state(), before, rtol=0, atol=0)
    train.run(*[1.0] * 60, *[1e4] * 60, 1e8, *[1e4] * 60)
    guarded.check()
    steps = [40, 41, 102, 103, 104, 105, 162]
    assert [m.splitlines()[0] for m in caplog.messages] == [
        f"Skipped step {step}: Gradient spike, step {step}" for step in steps
    ]
    assert train.optimizer.stats.skipped == len(steps)
    assert "a captured step keeps no inputs" in str(train.optimizer.last_fault)


def test_a_history_is_saved_from_replays_and_loaded_into_them(train):
    train.run(*[1.0] * 40)
    counts = train.optimizer._counts()
    train.run(*[1e4] * 200)
    guarded.check()
    train.optimizer._set_counts(counts)
    train.run(1e4, 1.0)
    guarded.check()
    assert (train.optimizer.last_fault.step, train.optimizer.stats.skipped) == (44, 1)


@pytest.mark.gpu
def test_the_example_of_the_manual():
    names = {}
    exec(code_of("devices.md", __file__), names)
    assert names["optimizer"].stats.skipped == 1


LAZY = """
import torch, torch._lazy, torch._lazy.ts_backend, guarded
from torch._lazy import metrics
torch._lazy.ts_backend.init()

model = torch.nn.Linear(4, 1).to("lazy")
optimizer = guarded.protect(torch.optim.SGD(model.parameters()), spikes=True, health_every=None)
for step in range(40):
    metrics.reset()
    optimizer.zero_grad()
    model(torch.full((2, 4), 100.0 if step == 35 else 1.0).to("lazy")).sum().backward()
    optimizer.step()
    torch._lazy.mark_step()
forced = [name for name in metrics.counter_names() if "aten::" in name or "Uncached" in name]
assert (forced, metrics.counter_value("CachedCompile")) == ([], 1), metrics.metrics_report()
guarded.check()
assert (optimizer.last_fault.step, optimizer.stats.skipped) == (35, 1)
"""


def test_on_a_lazy_device_a_step_stays_one_graph():
    done = subprocess.run([sys.executable, "-c", LAZY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
