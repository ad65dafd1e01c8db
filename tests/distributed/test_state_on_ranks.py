"""A bad batch on one rank leaves no trace in the buffers of any."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import guarded
from guarded.testing import held_back


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.layer = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("mask", torch.zeros(2**19))

    def forward(self, x):
        return self.norm(self.layer(self.frozen(x)))


def train(rank, layout, bad):
    torch.manual_seed(0)
    model = forward = nn.Sequential(Block(), Block())
    if layout == "ddp":
        forward = DistributedDataParallel(model)
    else:
        for part in (*model, model):
            fully_shard(part)
        for block in model:
            block.compile(backend=guarded.backend(inner="aot_eager"))
    bare = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    optimizer = guarded.protect(bare, 1.0, model=model if layout == "ddp" else None)
    torch.manual_seed(rank)
    with held_back(2) as clock:
        for step, batch in enumerate(torch.randn(6, 8, 4)):
            spoilt = batch * (bad if rank and bad else 1)
            for x in [spoilt] * bool(bad and step in (0, 3)) + [batch]:
                optimizer.zero_grad()
                forward(x).pow(3).mean().backward()
                optimizer.step()
                clock.tick()
        guarded.check()
    copied = sum(t.numel() for t in optimizer._stepper.ledger.keeper.state.snapshot.memory())
    buffers = [buffer.tolist() for block in model for buffer in block.norm.buffers()]
    return buffers, optimizer.stats.skipped, copied


@pytest.mark.parametrize(("layout", "bad"), [("ddp", math.nan), ("ddp", 1e25), ("fsdp", math.nan)])
def test_every_rank_takes_its_buffers_back(ranks, layout, bad):
    with_bad, without = (ranks[2].run(train, layout, value) for value in (bad, None))
    for (buffers, skipped, copied), (expected, *_) in zip(with_bad, without, strict=True):
        assert (buffers, skipped) == (expected, 2)
        assert copied < 100  # though DDP writes to the mask in every forward
