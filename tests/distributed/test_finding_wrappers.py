"""DDP and FSDP2 are found with no search of the heap, or an error says what to pass."""

import copy
import gc
import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import guarded


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, offset):
        return self.layer(x).square().mean() + offset.log()


def train(rank, forward, **options):
    """One rank has an infinite loss with finite gradients, of which only we can tell the other."""
    optimizer, skipped = guarded.protect(torch.optim.SGD(forward.parameters()), **options), []
    for step in range(3):
        optimizer.zero_grad()
        forward(torch.ones(2, 4), torch.tensor(math.inf if rank == step == 1 else 1.0)).backward()
        optimizer.step()
        guarded.check()
        skipped.append(optimizer.stats.skipped)
    return skipped, optimizer.last_fault.rank


def compiled_model():
    model = Model()
    model.forward = torch.compile(model.forward, backend=guarded.backend(inner="aot_eager"))
    return model


def train_in_a_frozen_heap(rank, layout, passes_model):
    # The weights of another model must not be taken for this one's.
    other, model = fully_shard(Model()), compiled_model()
    model = DistributedDataParallel(model) if layout == "ddp" else fully_shard(model)
    gc.freeze()
    try:
        _idle = guarded.protect(torch.optim.SGD(other.parameters()))
        return train(rank, model, model=model if passes_model else None)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("passes_model", [False, True])
def test_all_ranks_skip_together_in_a_frozen_heap(ranks, layout, passes_model):
    assert ranks[2].run(train_in_a_frozen_heap, layout, passes_model) == [([0, 1, 1], 1)] * 2


def train_a_copied_ddp(rank, as_a_list):
    ddp = copy.deepcopy(DistributedDataParallel(Model()))
    ddp.module.compile(backend=guarded.backend(inner="aot_eager"))
    with pytest.raises(ValueError, match=r"DDP that was copied.*pass it as model="):
        guarded.protect(torch.optim.SGD(ddp.parameters())).step()
    return train(rank, ddp, model=[ddp, nn.Identity()] if as_a_list else ddp)


@pytest.mark.parametrize("as_a_list", [False, True])
def test_a_ddp_that_no_hook_has_seen_must_be_passed(ranks, as_a_list):
    assert ranks[2].run(train_a_copied_ddp, as_a_list) == [([0, 1, 1], 1)] * 2


def train_a_copied_ddp_without_passing_it(rank):
    ddp = copy.deepcopy(DistributedDataParallel(Model()))
    ddp.module.compile(backend=guarded.backend(inner="aot_eager"))
    return train(rank, ddp)


def test_a_copied_ddp_is_known_once_a_graph_has_run_in_it(ranks):
    assert ranks[2].run(train_a_copied_ddp_without_passing_it) == [([0, 1, 1], 1)] * 2
