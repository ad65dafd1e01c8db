"""A sharded DLRM survives a bad batch on one rank.

torchrun --nproc-per-node 2 examples/dlrm.py
"""

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.models.dlrm import DLRM

import guarded

FEATURES, BATCH = ["user", "item"], 8
BAD_STEP, BAD_RANK = 2, 1


def make_model():
    configs = [
        torchrec.EmbeddingBagConfig(100, 16, name=f"{name}_table", feature_names=[name])
        for name in FEATURES
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.1})
    model = DLRM(guarded.watch(tables), 4, [16], [16, 1])
    model.dense_arch.compile(backend="guarded")
    model.over_arch.compile(backend="guarded")
    return torchrec.distributed.DistributedModelParallel(model, device=torch.device("cpu"))


def make_batch(bad):
    dense, labels = torch.rand(BATCH, 4), torch.randint(2, (BATCH, 1)).float()
    if bad:
        dense[0, 0] = float("nan")
    ids = torch.randint(100, (len(FEATURES) * BATCH,))
    sparse = torchrec.KeyedJaggedTensor.from_lengths_sync(FEATURES, ids, torch.ones_like(ids))
    return dense, sparse, labels


def local_tables(model):
    shards = [value for value in model.state_dict().values() if hasattr(value, "local_shards")]
    return [shard.tensor.clone() for value in shards for shard in value.local_shards()]


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = make_model()
    dense_parameters = [p for name, p in model.named_parameters() if "sparse_arch" not in name]
    optimizer = guarded.protect(torch.optim.AdamW(dense_parameters), max_norm=1.0)
    for step in range(4):
        dense, sparse, labels = make_batch(bad=(step, rank) == (BAD_STEP, BAD_RANK))
        before = local_tables(model)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, sparse), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        changed = sum(
            not torch.equal(*pair) for pair in zip(before, local_tables(model), strict=True)
        )
        print(f"rank {rank}, step {step}: {changed} of {len(before)} shards changed\n", end="")
    guarded.check()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
