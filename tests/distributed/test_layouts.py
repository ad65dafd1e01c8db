"""One model in each layout, against the same model in one process.

GUARDED_INNER=inductor runs them on Inductor.
"""

import collections
import contextlib
import functools
import math
import os

import pytest
import torch
import torch.distributed as dist
from support import compiled, source_of
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import guarded
from guarded.testing import held_back

SIZES = {"ddp": 2, "fsdp": 2, "tp": 2, "fsdp+tp": 4, "hsdp": 4, "pipeline": 2, "pipeline+fsdp": 4}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(5)
        self.up = nn.Linear(5, 8)
        self.down = nn.Linear(8, 5)

    def forward(self, x, floor):
        hidden = torch.sqrt((self.up(self.norm(x)).square() + 1) * floor)
        return x + self.down(hidden)


class Net(nn.Module):
    def __init__(self, stage=None):
        super().__init__()
        torch.manual_seed(1)
        self.blocks = nn.ModuleDict({"a": Block(), "b": Block()})
        self.head = nn.Linear(5, 1)  # one row: a rank gets an empty shard
        if stage == 0:
            del self.blocks["b"], self.head
        elif stage == 1:
            del self.blocks["a"]

    def forward(self, x, floors):
        for name, block in self.blocks.items():
            x = block(x, floors["ab".index(name)])
        return self.head(x).square().mean() if "b" in self.blocks else x


@functools.cache
def mesh(*names):
    return init_device_mesh("cpu", (2,) * len(names), mesh_dim_names=names)


def build(layout, rank):
    """The model, what to call, and the options that the layout needs."""
    if layout.startswith("pipeline"):
        model = Net(stage=rank * 2 // dist.get_world_size())
        if layout == "pipeline+fsdp":
            fully_shard(model, mesh=mesh("pp", "dp")["dp"])
        return model, model, {"process_group": dist.group.WORLD}
    model = Net()
    if layout == "ddp":  # tiny buckets, so that DDP splits the graph
        dist._DEFAULT_FIRST_BUCKET_BYTES = 100
        return model, DistributedDataParallel(model, bucket_cap_mb=1e-4), {}
    grid = mesh("dp", "tp") if SIZES[layout] == 4 else mesh("tp" if layout == "tp" else "dp")
    for block in model.blocks.values() if "tp" in layout else ():
        parallelize_module(block, grid["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for module in (*model.blocks.values(), model) if "sdp" in layout else ():
        fully_shard(module, mesh=grid if layout == "hsdp" else grid["dp"])
    return model, model, {}


def data(seed):
    return torch.randn(3, 5, generator=torch.Generator().manual_seed(seed))


def backward(layout, rank, forward, seed, floors=(1.0, 1.0)):
    x, floors = data(seed), torch.tensor(floors)
    half = dist.get_world_size() // 2
    if not layout.startswith("pipeline"):
        forward(x, floors).backward()
    elif rank < half:
        y = forward(x, floors)
        dist.send(y.detach(), rank + half)
        dist.recv(gradient := torch.empty_like(y), rank + half)
        y.backward(gradient)
    else:
        dist.recv(x, rank - half)
        forward(x.requires_grad_(), floors).backward()
        dist.send(x.grad, rank - half)


@contextlib.contextmanager
def collectives():
    counts = collections.Counter()
    with torch.profiler.profile() as profile:
        yield counts
    counts.update(event.name for event in profile.events() if event.name.startswith("gloo:"))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def measure(rank, layout):
    model, forward, options = build(layout, rank)
    backward(layout, rank, forward, 0)
    reference = Net().double()
    reference(data(0).double(), torch.ones(2)).backward()
    gradients = [p.grad for p in reference.parameters()]
    most = {} if layout == "ddp" else {"gloo:all_reduce": 1}
    for p in (2, 1, 3, math.inf):
        with collectives() as counts:
            norm = guarded.grad_norm(model.parameters(), p, **options)
        assert (type(norm), norm.shape, counts) == (torch.Tensor, (), most)
        assert norm.item() == pytest.approx(nn.utils.get_total_norm(gradients, p).item(), rel=1e-5)

    with collectives() as counts:
        guarded.clip_grad_norm_(model.parameters(), 0.01, **options)
    assert counts == most
    nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(
            whole(parameter.grad), reference.get_parameter(name).grad.float()
        )

    for p in (2, math.inf):
        optimizer = guarded.protect(
            torch.optim.SGD(model.parameters(), foreach=False), 1.0, norm_type=p, **options
        )
        with collectives() as counts:
            optimizer.step()
        assert counts == {"gloo:all_reduce": 1}
        expected = nn.utils.get_total_norm(gradients, p).item()
        assert optimizer.stats.norm == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("layout", SIZES)
def test_true_norm_in_one_all_reduce(ranks, layout):
    ranks[SIZES[layout]].run(measure, layout)


def train(rank, layout, late):
    """Steps 1 and 3 have a fault in the second micro-batch of one rank."""
    last = dist.get_world_size() - 1
    staged = layout.startswith("pipeline")
    plans = {
        1: (0, (-1.0, 1.0)) if staged else (last, (1.0, -1.0)),
        3: (last, (1.0, 0.0)) if staged else (0, (0.0, 1.0)),
    }
    weights, faults = [], {}
    for steps in ([0, 2, 4], range(5)):
        model, forward, options = build(layout, rank)
        forward = compiled(forward, os.environ.get("GUARDED_INNER", "aot_eager"))
        fused = layout in ("fsdp", "hsdp")
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused, foreach=False)
        optimizer = guarded.protect(optimizer, 0.1, **options)
        with held_back(1 + 3 * rank) if late else contextlib.nullcontext() as clock:
            for step in steps:
                optimizer.zero_grad()
                backward(layout, rank, forward, step)
                culprit, floors = plans.get(step, (None, None))
                backward(layout, rank, forward, step + 9, floors if rank == culprit else (1.0, 1.0))
                optimizer.step()
                if optimizer.last_fault is not None:
                    faults.setdefault(optimizer.last_fault, step)
                if clock:
                    clock.tick()
            guarded.check()
        weights.append([whole(parameter) for parameter in model.parameters()])
    faults.setdefault(optimizer.last_fault, 5)
    torch.testing.assert_close(weights[1], weights[0], rtol=0, atol=0)
    assert optimizer.stats.skipped == 2
    assert list(faults.values()) == ([3, 5] if late else [1, 3])
    for fault, (step, (culprit, floors)) in zip(faults, plans.items(), strict=True):
        assert (fault.step, fault.rank) == (step, culprit), fault
        assert f"born on rank {culprit}" in str(fault)
        if rank != culprit:
            assert (fault.phase, fault.module, fault.line) == ("outside", None, None)
            continue
        phase, block = "forward" if step == 1 else "backward", "a" if floors[0] < 1 else "b"
        assert (fault.phase, fault.module, fault.microbatch) == (phase, f"blocks.{block}", 1), fault
        assert "torch.sqrt" in source_of(fault), fault


@pytest.mark.parametrize(
    ("layout", "late"), [*((layout, False) for layout in SIZES), ("ddp", True), ("fsdp", True)]
)
def test_a_fault_on_one_rank_is_skipped_by_all(ranks, layout, late):
    ranks[SIZES[layout]].run(train, layout, late)


def raise_together(rank):
    model, forward, _ = build("fsdp", rank)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 0.1), on_fault="raise")
    before = [whole(parameter) for parameter in model.parameters()]
    with held_back(5 * rank), pytest.raises(guarded.NonFiniteError) as caught:  # noqa: PT012
        for step in range(9):
            optimizer.zero_grad()
            offset = math.inf if (rank, step) == (1, 0) else 0  # the gradients stay finite
            guarded.probe_loss(forward(data(step), torch.ones(2)) + offset).backward()
            optimizer.step()
    torch.testing.assert_close([whole(p) for p in model.parameters()], before, rtol=0, atol=0)
    return step, caught.value.fault.step, caught.value.fault.rank, caught.value.fault.kind


def test_all_ranks_raise_at_the_same_step_with_clean_weights(ranks):
    assert ranks[2].run(raise_together) == [(2, 0, 1, "inf")] * 2


def sharded(gradient, grid, *placements):
    parameter = nn.Parameter(distribute_tensor(torch.zeros_like(gradient), grid, placements))
    parameter.grad = distribute_tensor(gradient, grid, placements)
    return parameter


def odd_layouts(rank):
    grid, pair = mesh("dp", "tp"), DeviceMesh("cpu", [1, 2])
    values = [torch.randn(shape) for shape in [(1, 3), (5, 3), (3,), (7,), (2,)]]
    plain = nn.Parameter(torch.zeros(2))
    plain.grad = values[4]
    parameters = [
        sharded(values[0], grid["dp"], Shard(0)),
        sharded(values[1], grid["tp"], Shard(1)),
        sharded(values[2], grid, Replicate(), Shard(0)),
        sharded(values[3], pair, Shard(0)),
        plain,
    ]
    for count in (2, 5):
        for p in (2, math.inf):
            expected = nn.utils.get_total_norm(values[:count], p)
            torch.testing.assert_close(guarded.grad_norm(parameters[:count], p), expected)

    partial = sharded(torch.zeros(1), grid, Replicate(), Replicate())
    partial.grad = DTensor.from_local(torch.tensor([rank - 1.0]), grid, [Partial(), Partial()])
    assert guarded.as_scalar(partial.grad) == 2
    assert guarded.grad_norm(partial).item() == pytest.approx(2)

    world = {"process_group": dist.group.WORLD}
    own = nn.Parameter(torch.zeros(4, dtype=torch.float64))
    own.grad = torch.full_like(own, 3) if rank == 3 else None
    assert guarded.grad_norm([own] if rank else [], **world).item() == pytest.approx(6)
    own.grad = torch.full_like(own, 1e200)
    assert guarded.grad_norm(own, **world).item() == pytest.approx(4e200)
    for bad_rank in range(4):
        own.grad = torch.full_like(own, math.nan if rank == bad_rank else 1)
        assert guarded.grad_norm(own, math.inf, **world).isnan()

    own.grad = torch.ones_like(own)
    by_hand = guarded.protect(torch.optim.SGD([own]), replicated=True)
    by_hand.step()
    assert by_hand.stats.norm == pytest.approx(2)
    with pytest.raises(ValueError, match="process_group="):
        guarded.protect(torch.optim.SGD([own])).step()
    with pytest.raises(ValueError, match="2 of 4 ranks"):
        guarded.grad_norm(parameters[0])
    with pytest.raises(ValueError, match="outside the process group"):
        guarded.grad_norm(parameters[0], process_group=grid["tp"].get_group())


def test_odd_layouts_are_right_or_asked_about(ranks):
    ranks[4].run(odd_layouts)


def uneven_inputs(rank, how, late):
    model = DistributedDataParallel(Net())
    forward, optimizer = (
        compiled(model),
        guarded.protect(torch.optim.AdamW(model.parameters()), 0.1),
    )
    joined = Join([model]) if how == "Join" else model.join()
    with joined, held_back(1 + rank) if late else contextlib.nullcontext():
        for step in range(3 + 2 * rank):
            optimizer.zero_grad()
            is_bad = (rank, step) in ((0, 1), (1, 3))
            forward(data(step + rank), torch.full((2,), -1.0 if is_bad else 1.0)).backward()
            optimizer.step()
    guarded.check()
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    assert weights.isfinite().all()
    return optimizer.stats.skipped, optimizer.last_fault.op, weights.tolist()


@pytest.mark.parametrize(("how", "late"), [("Join", False), ("model.join", True)])
def test_ranks_with_uneven_inputs_join_and_still_skip_together(ranks, how, late):
    first, second = ranks[2].run(uneven_inputs, how, late)
    assert (first[:2], second[:2]) == ((1, "sqrt"), (2, "sqrt"))
    assert first[2] == second[2]


def join_beside_stages(rank):
    model = DistributedDataParallel(Net(), process_group=mesh("pp", "dp")["dp"].get_group())
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), process_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="cannot be used with Join"), Join([model]):  # noqa: PT012
        model(data(0), torch.ones(2)).backward()
        optimizer.step()


def test_a_join_that_cannot_work_is_refused_on_every_rank(ranks):
    ranks[4].run(join_beside_stages)


def state_dict_on_one_rank(rank):
    model = DistributedDataParallel(Net())
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 0.1), 1.0)
    for step in range(3):
        model(data(step), torch.ones(2)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            get_optimizer_state_dict(model, optimizer)  # which steps an optimizer without state
    return optimizer.stats.steps


def test_the_checkpoint_helpers_may_run_on_one_rank(ranks):
    assert ranks[2].run(state_dict_on_one_rank) == [3, 3]


def accumulate_unsynced(rank, reduce_dtype):
    model, policy = Net(), MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
    fully_shard(model, mp_policy=policy).compile(backend=guarded.backend(inner="aot_eager"))
    optimizer = guarded.protect(torch.optim.AdamW(model.parameters()), 1.0, model=model)
    for step in range(4):
        for microbatch in range(3):
            model.set_requires_gradient_sync(microbatch == 2)
            floor = -1.0 if (rank, step, microbatch) == (1, 2, 1) else 1.0
            model(data(step), torch.tensor([1.0, floor])).backward()
        optimizer.step()
        model.zero_grad()
    guarded.check()
    fault = optimizer.last_fault
    return optimizer.stats.skipped, fault.step, fault.rank, fault.microbatch, fault.op


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
def test_a_micro_batch_that_fsdp_does_not_reduce_is_part_of_its_step(ranks, reduce_dtype):
    first, second = ranks[2].run(accumulate_unsynced, reduce_dtype)
    assert (first[:3], second) == ((1, 2, 1), (1, 2, 1, 1, "sqrt"))
