"""All ranks go back at the same step, on what travels in the all-reduce that a step has."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from rewound import Run
from support import compiled
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import guarded
from guarded.testing import held_back


def sharded(model):
    fully_shard(model).compile(backend=guarded.backend(inner="aot_eager"))
    return model


def make(rank, layout, clock, **options):
    wrap = sharded if layout == "fsdp" else lambda model: compiled(DistributedDataParallel(model))
    run = Run(clock.tick, wrap=wrap, seed=rank, health_every=None, **options)
    run.keeps_history = False
    return run


def weights_of(run):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in run.model.parameters())
    return [weight.tolist() for weight in whole]


def damage(run, how):
    """In a weight of which each rank has a shard."""
    weight = run.model.norm.weight.detach()
    weight = weight.to_local() if hasattr(weight, "to_local") else weight
    weight.mul_(math.nan if how == "nan" else -1e4)


def counted(action):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        action()
    return all_reduce.call_count


def train(rank, layout, how):
    with held_back(2) as clock:
        run, counts = make(rank, layout, clock).steps(60), []
        if rank == 1:
            damage(run, how)
        reduces = counted(lambda: run.steps(45, lambda: counts.append(run.optimizer.stats.rewinds)))
        guarded.check()
    return counts, weights_of(run), reduces, clock.waits, run.level()


@pytest.mark.parametrize("how", ["nan", "huge"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_damage_on_one_rank_takes_all_back(ranks, layout, how):
    first, second = ranks[2].run(train, layout, how)
    assert first[:3] == second[:3]
    assert (first[0][-1], first[2]) == (1, 45)
    assert max(first[-1], second[-1]) < 0.2


def check_on_one_rank(rank, how, steps):
    with held_back(2) as clock:
        run = make(rank, "ddp", clock).steps(60)
        if how == "data":
            run.shift = 5.0
        elif rank == 0 or steps:
            damage(run, how)
        run.steps(steps)
        reduces = counted(guarded.check) if rank == 0 else 0
        is_good = run.model.norm.weight.abs().max() < 10
        saved = bool(is_good), run.optimizer.stats.rewinds, reduces
        run.steps(40)
        guarded.check()
    return saved, weights_of(run), run.optimizer.stats, run.optimizer.rate_factor


@pytest.mark.parametrize(
    ("how", "steps"),
    [("nan", 0), ("nan", 2), ("nan", 4), ("huge", 5), ("huge", 16), ("data", 9), ("data", 16)],
)
def test_the_rank_that_saves_may_check_alone(ranks, how, steps):
    first, second = ranks[2].run(check_on_one_rank, how, steps)
    assert first[0] == (True, 1, 0)
    assert first[1:] == second[1:]
    assert (first[2].rewinds, first[3]) == (1, 1)


def check_shards(rank, how, steps):
    with held_back(2) as clock:
        run, history = make(rank, "fsdp", clock), []
        run.steps(60, lambda: history.append(weights_of(run)))
        if rank == 1 or how == "huge":
            damage(run, how)
        run.steps(steps)
        return counted(guarded.check), weights_of(run) in history


@pytest.mark.parametrize(("how", "steps"), [("huge", 5), ("nan", 1), ("nan", 3)])
def test_the_shards_that_check_leaves_are_of_one_step(ranks, how, steps):
    assert ranks[2].run(check_shards, how, steps) == [(0, True)] * 2


def stages(rank):
    """Only the first has a warm restart, which would excuse the rise of the loss."""
    weight, counts = torch.nn.Parameter(torch.zeros(())), []
    bare = torch.optim.SGD([weight])
    optimizer = guarded.protect(bare, process_group=dist.group.WORLD, rewind=True)
    for step in range(130):
        bare.param_groups[0]["lr"] = 1.0 if rank == 0 and not 40 <= step < 100 else 0.01
        guarded.probe_loss(weight * 0 + (2.0 if 60 <= step < 100 else 3.0)).backward()
        optimizer.step()
        counts.append(optimizer.stats.rewinds)
    return counts


def test_stages_with_rates_of_their_own_agree(ranks):
    first, second = ranks[2].run(stages)
    assert first == second


def give_up(rank, layout, path):
    with held_back(2) as clock:
        run = make(rank, layout, clock, rewind=guarded.Rewind(10, attempts=1, path=path)).steps(40)
        with pytest.raises(guarded.NonFiniteError, match="Gave up") as caught:
            run.steps(60, lambda: damage(run, "nan") if rank else None)
    return str(caught.value).partition("\n")[0], weights_of(run)


@pytest.mark.parametrize(("layout", "files"), [("ddp", 1), ("fsdp", 2)])
def test_all_ranks_give_up_together(ranks, layout, files, tmp_path):
    first, second = ranks[2].run(give_up, layout, tmp_path / "good.pt")
    assert first == second
    assert sorted(path.name for path in tmp_path.iterdir()) == ["good.pt", "good.rank1.pt"][:files]
    assert torch.tensor(first[1][2]).isfinite().all()


def bad_data(rank):
    with held_back(2) as clock:
        run = make(rank, "ddp", clock).steps(40)
        run.scale = math.nan if rank else 1.0
        with pytest.raises(guarded.NonFiniteError, match="11 bad steps"):
            run.steps(20)
    return run.optimizer.stats.rewinds


def test_one_ranks_bad_data_sets_off_no_rewind(ranks):
    assert ranks[2].run(bad_data) == [0, 0]
