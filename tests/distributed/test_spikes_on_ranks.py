"""All ranks skip the same spikes, and agree on the rank that they came from."""

import warnings

import pytest
import torch
from support import compiled
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import guarded
from guarded.testing import held_back


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return (self.head(self.body(x)) - 3).square().mean()


def train(rank, layout, norm_type):
    model = Net()
    if layout == "fsdp":
        fully_shard(model).compile(backend=guarded.backend(inner="aot_eager"))
    forward = model if layout == "fsdp" else compiled(DistributedDataParallel(model))
    bare = torch.optim.AdamW(model.parameters())
    optimizer = guarded.protect(bare, 1.0, norm_type=norm_type, model=model, spikes=True)
    torch.manual_seed(rank)
    faults, skips = {}, []
    with held_back(2) as clock:
        for step in range(44):
            x = torch.randn(8, 4)
            if (step, rank) in ((34, 1), (35, 0)):
                x[step - 30] *= 300
            optimizer.zero_grad()
            forward(x).backward()
            optimizer.step()
            clock.tick()
            skips.append(int(optimizer.device_stats.skipped))
            if (fault := optimizer.last_fault) is not None:
                faults[fault.step] = fault.kind, fault.rank, fault.samples
        waits = clock.waits
        guarded.check()
    return faults, skips, optimizer.state_dict()["guarded"], waits


@pytest.mark.parametrize(("layout", "norm_type"), [("ddp", 2), ("ddp", "inf"), ("fsdp", 2)])
def test_a_spike_on_one_rank_is_skipped_on_all(ranks, layout, norm_type):
    first, second = ranks[2].run(train, layout, norm_type)
    assert first[1] == second[1] == [0] * 34 + [1] + [2] * 9
    assert first[2] == second[2]
    assert first[3] == second[3] == 1  # the step that creates the state
    rows = ((5,), (4,)) if layout == "ddp" else ((), ())  # sharded weights cannot be replayed
    assert first[0] == {34: ("spike", 1, ()), 35: ("spike", 0, rows[0])}
    assert second[0] == {34: ("spike", 1, rows[1]), 35: ("spike", 0, ())}


def train_unevenly(rank):
    model = DistributedDataParallel(Net())
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), 1.0, spikes=True)
    with warnings.catch_warnings(record=True) as caught, Join([model]):
        warnings.simplefilter("always")
        for step in range(36 + rank):
            optimizer.zero_grad()
            model(torch.randn(8, 4) * (300 if step == 34 else 1)).backward()
            optimizer.step()
    return optimizer.stats.skipped, sum("under Join" in str(w.message) for w in caught)


def test_under_join_the_rule_is_off_and_says_so(ranks):
    assert ranks[2].run(train_unevenly) == [(0, 1), (0, 1)]


def train_on_short_batches_and_resume(rank, layout):
    model = Net()
    forward = fully_shard(model) if layout == "fsdp" else DistributedDataParallel(model)
    skips = []

    def train(optimizer, batches):
        for rows, scale in batches:
            optimizer.zero_grad()
            (forward(torch.randn(rows, 4)) * scale).backward()
            optimizer.step()
            skips.append(int(optimizer.device_stats.skipped))

    torch.manual_seed(rank)
    old, new = (
        guarded.protect(torch.optim.AdamW(model.parameters(), 1e-5), spikes=True) for _ in "ab"
    )
    train(old, [*[(64, 1)] * 40, (2, 16) if rank else (64, 1), (64, 16)])
    weights, state = get_state_dict(forward, old)
    set_state_dict(forward, new, model_state_dict=weights, optim_state_dict=state)
    train(new, [(64, 1), (64, 1e4 if rank else 1)])
    return skips[-4:], new.state_dict()["guarded"]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_ranks_agree_on_a_short_batch_and_on_the_limit_after_a_resume(ranks, layout):
    first, second = ranks[2].run(train_on_short_batches_and_resume, layout)
    assert first == second
    assert (first[0], first[1]["steps"]) == ([0, 1, 0, 1], 43)
