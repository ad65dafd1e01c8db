"""The figures of a model on two ranks, against those of the same model in one process."""

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from small_gpt import GPT, batch, step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import guarded
from guarded.testing import held_back


def metrics_of(rank, layout):
    torch.manual_seed(0)
    model = GPT("exp", "exp")
    for block in model.blocks:
        if layout == "tp":
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, init_device_mesh("cpu", (2,)), plan)
        block.compile(backend=guarded.backend(inner="aot_eager"))
    if layout == "fsdp":
        for part in (*model.blocks, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    forward = DistributedDataParallel(model) if layout == "ddp" else model
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), lr=0.1), 1.0)
    with held_back(0) as clock:
        for _ in range(3):
            step(forward, optimizer, batch())
        assert clock.waits == 0
        return optimizer.metrics()


@pytest.fixture(scope="module")
def ranks():
    yield (pool := Ranks(2))
    pool.close()


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp"])
def test_each_rank_has_the_figures_of_whole_modules(ranks, layout):
    alone = metrics_of(0, None)
    assert {"exp_input/blocks.1.attention", "update_ratio/head"} < alone.keys()
    for metrics in ranks.run(metrics_of, layout):
        # Under tensor parallelism a rank sees its share of an activation, if it sees any.
        keys = [key for key in alone if layout != "tp" or not key.startswith("activation")]
        assert {key: metrics[key] for key in keys} == pytest.approx(
            {key: alone[key] for key in keys}, rel=1e-3
        )
        assert all(value <= 1.001 * alone[key] for key, value in metrics.items())
