"""The compiled step of an optimizer on weights that are cut into shards."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import guarded
from guarded.testing import held_back


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad / weight.grad.norm(), alpha=self.param_groups[0]["lr"])


def train(rank, is_elementwise):
    mesh, kind = (
        init_device_mesh("cpu", (2,)),
        torch.optim.RMSprop if is_elementwise else Normalised,
    )
    torch.manual_seed(0)
    # The second leaves one rank with nothing.
    cuts = [((5, 3), Shard(0)), ((1, 4), Shard(0)), ((3, 4), Shard(1)), ((2, 2), Replicate())]
    theirs = [nn.Parameter(torch.randn(shape)) for shape, _ in cuts]

    def cut(tensors):
        pairs = zip(tensors, cuts, strict=True)
        return [distribute_tensor(t.detach().clone(), mesh, [place]) for t, (_, place) in pairs]

    ours = list(map(nn.Parameter, cut(theirs)))
    optimizer, bare = guarded.protect(kind(ours), 1.0), kind(theirs)
    with held_back(1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(5):
            gradients = list(map(torch.randn_like, theirs))
            gradients[0][4, 0] = math.nan if step == 2 else 1
            for mine, other, whole, part in zip(
                ours, theirs, gradients, cut(gradients), strict=True
            ):
                mine.grad, other.grad = part, whole
            optimizer.step()
            if step != 2:
                nn.utils.clip_grad_norm_(theirs, 1.0)
                bare.step()
        guarded.check()
    wholes = [weight.full_tensor() for weight in ours]
    torch.testing.assert_close(wholes, theirs, rtol=1e-5, atol=1e-5)
    waiting = [text for found in caught if "the host waits" in (text := str(found.message))]
    assert ["sharded weight" in text for text in waiting] == ([] if is_elementwise else [True])


@pytest.mark.parametrize("is_elementwise", [True, False])
def test_an_elementwise_step_runs_on_each_shard_and_any_other_waits(ranks, is_elementwise):
    ranks[2].run(train, is_elementwise)
