"""Ranks read each verdict two steps late, so the last ones outlive the process group."""

import gc
import json
import logging
import logging.handlers
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from support import compiled, fault_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import guarded
from guarded.files.runlog.writing import flush_all
from guarded.testing import held_back


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x, weight):
        return torch.sqrt((self.head(self.body(x)) - 3).square().mean() * weight)


def train(rank, layout, weights, clock, **options):
    """Rank 1 has these weights in its loss, and rank 0 has 1."""
    model = Net()
    forward = fully_shard(model) if layout == "fsdp" else DistributedDataParallel(model)
    forward = forward if layout == "eager" else compiled(forward)
    optimizer = guarded.protect(torch.optim.AdamW(model.parameters()), model=model, **options)
    for weight in weights:
        optimizer.zero_grad()
        forward(torch.ones(8, 4), torch.tensor(float(weight if rank else 1))).backward()
        optimizer.step()
        clock.tick()
        yield optimizer


def steps_at_which_the_fault_is_known(rank):
    with held_back(3 * rank) as clock:
        steps = train(rank, "ddp", [1, 1, -1, 1, 1, 1], clock)
        return [optimizer.last_fault is not None for optimizer in steps]


def test_held_back_ranks_learn_of_a_fault_together_two_steps_later(ranks):
    assert ranks[2].run(steps_at_which_the_fault_is_known) == [[False] * 4 + [True] * 2] * 2


def end(rank, folder, layout, weights, drops):
    """Destroys the group before the last steps are read, and then makes another."""
    said = logging.handlers.BufferingHandler(100)
    logging.getLogger("guarded").addHandler(said)
    spikes = guarded.Spikes(window=8)
    with held_back(2) as clock:
        options = {"spikes": spikes, "run_log": f"{folder}/run.jsonl", "health_every": 1}
        optimizer = list(train(rank, layout, weights, clock, **options))[-1]
        assert not said.buffer
        dist.destroy_process_group()
        if drops:
            del optimizer
            gc.collect()
        guarded.check()
    flush_all()
    logging.getLogger("guarded").removeHandler(said)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    return [record.getMessage() for record in said.buffer]


@pytest.fixture(scope="module")
def pair():
    """Not the shared ranks, which keep meshes of the group that they began with."""
    ranks = Ranks(2)
    yield ranks
    ranks.close()


@pytest.mark.parametrize(
    ("layout", "weights", "drops", "told"),
    [
        ("fsdp", [1, 1], False, None),
        ("ddp", [1, 1, -1], False, ("born on rank 1, which has the blame", "`sqrt`")),
        ("ddp", [1] * 9 + [1e8], False, ("rank 1, whose report", "rank 1, which is this one")),
        ("eager", [1, 1, -1], True, ("Skipped step 2", "Skipped step 2")),
    ],
    ids=["healthy", "nan", "spike", "dropped"],
)
def test_the_last_steps_are_read_after_the_group_is_destroyed(
    pair, tmp_path, layout, weights, drops, told
):
    said = pair.run(end, str(tmp_path), layout, weights, drops)
    assert [len(messages) for messages in said] == [int(told is not None)] * 2
    for messages, part in zip(said, told or (), strict=False):
        assert part in messages[0]
    for name in ("run.jsonl", "run.rank1.jsonl"):
        lines = [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        for kind in ("step", "health"):
            assert max(n["step"] for n in lines if n["type"] == kind) == len(weights) - 1


def test_an_unprotected_fault_keeps_its_rank_after_the_group_is_destroyed(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    with held_back(2):
        try:
            compiled(Net())(torch.ones(8, 4), torch.tensor(-1.0)).backward()
        finally:
            dist.destroy_process_group()
        assert fault_of(lambda: None).rank == 1


SCRIPT = """
import contextlib, torch, torch.distributed as dist, guarded
from torch.testing._internal.distributed.fake_pg import FakeStore

guarded.stack = contextlib.ExitStack()  # open until the very end
guarded.stack.enter_context(guarded.testing.held_back(2))
dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
model = torch.nn.Linear(2, 1)
forward = torch.compile(model, backend=guarded.backend(inner="aot_eager"))
optimizer = guarded.protect(torch.optim.SGD(model.parameters()), replicated=True)
for value in (1.0, 1.0, float("nan")):
    forward(torch.full((2,), value)).backward()
    optimizer.step()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("command", [[], ["-m", "guarded", "run"]], ids=["exit", "guarded_run"])
def test_a_script_that_never_checks_tells_of_its_last_step(tmp_path, command):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if name != "RANK"}
    done = subprocess.run(
        [sys.executable, *command, script], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    assert "Skipped step 2" in done.stderr
    assert "born on rank 1, which is this one" in done.stderr
