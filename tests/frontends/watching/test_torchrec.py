"""Real TorchRec tables, unsharded and sharded over two ranks."""

import math

import pytest
import torch
from ranks import Ranks
from support import compiled, fault_of
from torch import nn

import guarded
from guarded.testing import held_back

torchrec = pytest.importorskip("torchrec")

from fbgemm_gpu.split_embedding_configs import EmbOptimType  # noqa: E402
from torchrec.datasets.utils import Batch  # noqa: E402
from torchrec.distributed import sharding_plan  # noqa: E402
from torchrec.distributed.embedding import EmbeddingCollectionSharder  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist  # noqa: E402
from torchrec.distributed.types import ShardingPlan  # noqa: E402
from torchrec.models.dlrm import DLRM, DLRMTrain  # noqa: E402
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection  # noqa: E402

FEATURES = ("user", "item", "shop")


def configs(kind, widths=(8, 8, 8)):
    return [
        kind(name=f"t_{name}", embedding_dim=width, num_embeddings=10, feature_names=[name])
        for name, width in zip(FEATURES, widths, strict=True)
    ]


def bags(widths=(4, 8, 8), **options):
    return torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig, widths), **options)


def sequences(**options):
    return torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig), **options)


def fused_bags(widths=(4, 8, 8)):
    tables = configs(torchrec.EmbeddingBagConfig, widths)
    return FusedEmbeddingBagCollection(tables, torch.optim.SGD, {"lr": 0.1})


def features(seed=0, weights=None):
    lengths = torch.tensor([1, 2, 0, 1] * 3)
    values = torch.randint(10, (12,), generator=torch.Generator().manual_seed(seed))
    return torchrec.KeyedJaggedTensor.from_lengths_sync(list(FEATURES), values, lengths, weights)


def loss_of(found, bad=None):
    parts = {name: found[name] for name in FEATURES}
    return sum(
        (part.values() if isinstance(part, torchrec.JaggedTensor) else part * 1).sum()
        * (math.nan if name == bad else 1)
        for name, part in parts.items()
    )


def contents(module):
    """Copies of the weights on this rank."""
    return [
        tensor.detach().clone()
        for value in module.state_dict().values()
        for tensor in (
            [shard.tensor for shard in value.local_shards()]
            if hasattr(value, "local_shards")
            else [value]
        )
    ]


def same(first, second):
    return len(first) == len(second) > 0 and all(map(torch.equal, first, second))


def row(fault, label):
    return dict(fault.details)[label]


@pytest.mark.parametrize("make", [bags, sequences, fused_bags])
@pytest.mark.parametrize("bad", FEATURES)
def test_the_bad_feature_is_named_and_stopped(make, bad):
    tables = guarded.watch(make())
    before = contents(tables)
    fault = fault_of(lambda: loss_of(tables(features()), bad).backward())
    assert fault.tensor == bad
    assert row(fault, "stopped") == f"the gradient of `{bad}` (NaN) of {type(tables).__name__}"
    assert not any(p.grad.any() for p in tables.parameters() if p.grad is not None)
    assert same(before, contents(tables))


def test_fused_tables_learn_as_they_do_unwatched_and_are_poisoned_unwatched():
    plain, watched = fused_bags(), guarded.watch(fused_bags())
    watched.load_state_dict(plain.state_dict())
    before = contents(plain)
    for tables in (plain, watched):
        loss_of(tables(features())).backward()
    assert same(contents(plain), contents(watched))
    assert not same(before, contents(watched))
    loss_of(plain(features()), "item").backward()
    assert any(weight.isnan().any() for weight in contents(plain))


def test_a_bad_sample_weight_is_blamed_on_its_feature():
    tables = guarded.watch(bags(is_weighted=True))
    weights = torch.ones(12).index_fill(0, torch.tensor([5]), math.nan)
    fault = fault_of(lambda: loss_of(tables(features(weights=weights))).backward())
    assert (fault.phase, fault.tensor) == ("input", "features.item")


class Click(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.dlrm = DLRM(guarded.watch(tables), 4, [8], [8, 1])

    def forward(self, seed, bad=False):
        generator = torch.Generator().manual_seed(seed)
        dense, labels = torch.rand(4, 4, generator=generator), torch.rand(4, generator=generator)
        dense[0, 0] = math.nan if bad else 0
        logits = self.dlrm(dense, features(seed)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


def dense_optimizer(model):
    dense = [p for name, p in model.named_parameters() if "sparse_arch" not in name]
    return guarded.protect(torch.optim.SGD(dense, lr=0.1), max_norm=1.0)


def train(model, batches):
    optimizer = dense_optimizer(model)
    for seed, bad in batches:
        optimizer.zero_grad()
        model(seed, bad).backward()
        optimizer.step()
    guarded.check()
    return optimizer.stats.skipped, optimizer.last_fault


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_dlrm_survives_a_bad_batch(compiles, delay):
    model, reference = Click(fused_bags((8, 8, 8))), Click(fused_bags((8, 8, 8)))
    reference.load_state_dict(model.state_dict())
    if compiles:
        for dlrm in (model.dlrm, reference.dlrm):
            dlrm.dense_arch, dlrm.over_arch = compiled(dlrm.dense_arch), compiled(dlrm.over_arch)
    train(reference, [(0, False), (2, False)])
    with held_back(delay):
        skipped, fault = train(model, [(0, False), (1, True), (2, False)])
    assert skipped == 1
    assert "`user` (NaN), `item` (NaN), `shop` (NaN)" in row(fault, "stopped")
    assert same(contents(model), contents(reference))


@pytest.fixture(scope="module")
def two_ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


@pytest.mark.parametrize("watch_first", [False, True])
@pytest.mark.parametrize("pooled", [False, True])
def test_a_bad_gradient_on_one_rank_reaches_no_shard(two_ranks, pooled, watch_first):
    two_ranks.run(one_rank_sends_a_bad_gradient, pooled, watch_first)


@pytest.mark.parametrize("delay", [0, 2])
def test_a_sharded_dlrm_survives_a_bad_batch(two_ranks, delay):
    two_ranks.run(a_dlrm_skips_what_one_rank_saw, delay)


def test_under_a_train_pipeline(two_ranks):
    two_ranks.run(a_pipeline_is_guarded_too)


def sharded(model, path, sharder):
    """One table on each rank, and one split between them."""
    tables = model.get_submodule(path)
    places = {
        "t_user": sharding_plan.table_wise(rank=0, compute_kernel="fused"),
        "t_item": sharding_plan.table_wise(rank=1, compute_kernel="fused"),
        "t_shop": sharding_plan.column_wise(ranks=[0, 1], compute_kernel="fused"),
    }
    sharder = sharder(fused_params={"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 0.1})
    plan = sharding_plan.construct_module_sharding_plan(
        tables, places, sharder=sharder, local_size=2, world_size=2, device_type="cpu"
    )
    torch.manual_seed(0)
    return torchrec.distributed.DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({path: plan}), sharders=[sharder]
    )


def one_rank_sends_a_bad_gradient(rank, pooled, watch_first):
    meta = torch.device("meta")
    tables = bags((8, 8, 8), device=meta) if pooled else sequences(device=meta)
    sharder = EmbeddingBagCollectionSharder if pooled else EmbeddingCollectionSharder
    model = sharded(guarded.watch(tables) if watch_first else tables, "", sharder)
    if not watch_first:
        guarded.watch(model.module)
    initial = contents(model)
    loss_of(model(features(rank)).wait()).backward()
    before = contents(model)
    assert not same(initial, before)

    found = model(features(rank)).wait()
    fault = fault_of(loss_of(found, "user" if rank == 1 else None).backward)
    assert (fault.rank, fault.tensor) == (1, "user" if rank == 1 else None), fault
    assert same(before, contents(model))


def a_dlrm_skips_what_one_rank_saw(rank, delay):
    results = []
    for batches in ([(0, False), (2, False)], [(0, False), (1, rank == 1), (2, False)]):
        torch.manual_seed(0)
        model = Click(bags((8, 8, 8), device=torch.device("meta")))
        path = "dlrm.sparse_arch.embedding_bag_collection"
        model = sharded(model, path, EmbeddingBagCollectionSharder)
        with held_back(delay):
            skipped, fault = train(model, [(10 * seed + rank, bad) for seed, bad in batches])
        results.append(contents(model))
    assert (skipped, fault.rank) == (1, 1), fault
    assert (f"of {path}" in dict(fault.details).get("stopped", "")) == (rank == 1), fault
    assert same(*results)


def a_pipeline_is_guarded_too(rank):
    def batch(seed):
        dense = torch.full((4, 4), math.nan if (seed, rank) == (1, 0) else 1.0)
        return Batch(dense, features(seed), torch.ones(4))

    model = DLRMTrain(DLRM(bags((8, 8, 8), device=torch.device("meta")), 4, [8], [8, 1]))
    guarded.watch(model.model.sparse_arch)  # the pipeline traces through this one
    path = "model.sparse_arch.embedding_bag_collection"
    model = sharded(model, path, EmbeddingBagCollectionSharder)
    optimizer = dense_optimizer(model)
    pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
    batches, unchanged = map(batch, range(3)), []
    for _ in range(3):
        before = contents(model)
        pipeline.progress(batches)
        unchanged.append(same(before, contents(model)))
    assert (unchanged, optimizer.last_fault.rank) == ([False, True, False], 0)
