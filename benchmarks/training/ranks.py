"""The GPT's incidents on several gloo ranks, under DDP and FSDP2.

torchrun --standalone --nproc-per-node 2 -m benchmarks.training.ranks
"""

import argparse
import logging
import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import guarded
from benchmarks.training.__main__ import show
from benchmarks.training.spikes import learning_rate
from benchmarks.training.supervised import STEPS
from benchmarks.training.tasks import Text

_AT = 207
# What the last rank does to one of its weights, and what all do to the rate for 40 steps.
_INCIDENTS = {
    "None": (1, 1),
    "One weight times 2²⁴": (2**24, 1),
    "A NaN in one weight": (math.nan, 1),
    "40 steps at 100 times the learning rate": (1, 100),
}


def _train(layout: str, damage: float, burst: float, inner: str) -> tuple[float, int]:
    """The held-out loss, and the number of rewinds."""
    torch.compiler.reset()
    torch.manual_seed(0)
    task, data = Text(), torch.Generator().manual_seed(dist.get_rank())
    model = task.model()
    wrapped = (
        fully_shard(model) if layout == "FSDP2" else nn.parallel.DistributedDataParallel(model)
    )
    model.compile(backend=guarded.backend(inner=inner))
    bare = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.0)
    optimizer = guarded.protect(bare, max_norm=1.0, model=model, rewind=True)
    with guarded.testing.held_back(2) as clock:
        for step in range(STEPS):
            if step == _AT and dist.get_rank() == dist.get_world_size() - 1:
                weight = model.net.blocks[0].down.weight.detach()
                (weight.to_local() if layout == "FSDP2" else weight)[0, 0] *= damage
            factor = burst if _AT <= step < _AT + 40 else 1
            optimizer.param_groups[0]["lr"] = task.rate * factor * learning_rate(step, STEPS)
            optimizer.zero_grad()
            wrapped(*task.batch(data)).backward()
            optimizer.step()
            clock.tick()
        guarded.check()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        loss = model(*task.batch(torch.Generator().manual_seed(0), held_out=True))
    return float(loss), optimizer.stats.rewinds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inner", default="inductor", help="the backend inside the guard")
    inner, rows = parser.parse_args().inner, []
    dist.init_process_group("gloo")
    for layout in ("DDP", "FSDP2"):
        found = {name: _train(layout, *how, inner) for name, how in _INCIDENTS.items()}
        for name, (loss, rewinds) in found.items():
            rows.append([layout, name, f"{loss / found['None'][0]:.3f}", str(rewinds)])
    if dist.get_rank() == 0:
        show(
            "Held-out loss over the healthy run's", ["Layout", "Incident", "Loss", "Rewinds"], rows
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    logging.getLogger("guarded").setLevel(logging.ERROR)
    main()
