"""One rank meets a bad batch under FSDP2. All ranks skip that step, and that rank has the blame.

torchrun --standalone --nproc-per-node 2 examples/ranks.py
"""

import argparse
import logging
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import guarded


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(16, 32), nn.Linear(32, 1)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        pooled = (self.embed(x).tanh() * mask).sum(1) / mask.sum(1)
        return (self.head(pooled) - 1).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inner", default="inductor", choices=["inductor", "aot_eager"])
    inner = parser.parse_args().inner
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= size else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    logging.basicConfig(format=f"[rank {rank}] %(message)s")

    model = Encoder()
    fully_shard(model, mesh=init_device_mesh(device, (size,)))
    model.compile(backend="guarded", options={"guarded.inner": inner})
    optimizer = guarded.protect(torch.optim.AdamW(model.parameters(), 0.01), 1.0)

    torch.manual_seed(rank)
    for step in range(8):
        x, mask = torch.randn(4, 6, 16, device=device), torch.ones(4, 6, 1, device=device)
        if (rank, step) == (size - 1, 3):
            mask[0] = 0  # a sequence of nothing but padding
        optimizer.zero_grad()
        model(x, mask).backward()
        optimizer.step()
    guarded.check()
    stats = optimizer.stats
    print(f"[rank {rank}] {stats.steps} steps, {stats.skipped} skipped, norm {stats.norm:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
