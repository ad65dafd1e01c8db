"""The sharded clip beside torch's, in time and in collectives.

torchrun --standalone --nproc-per-node 2 -m benchmarks.sharded
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import guarded
from guarded.measuring.timing import median_with_interval

CLIPS = {
    "torch": nn.utils.clip_grad_norm_,
    "torch, again": nn.utils.clip_grad_norm_,
    "guarded": guarded.clip_grad_norm_,
}


def collectives(action: Callable[[], object]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return sum(event.name.startswith(("gloo:", "nccl:")) for event in profile.events())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=100)
    given = parser.parse_args()
    size = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= size else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    model = nn.Sequential(*(nn.Linear(given.width, given.width) for _ in range(given.layers)))
    fully_shard(model, mesh=init_device_mesh(device, (size,)))
    parameters = list(model.parameters())
    fresh = [torch.randn_like(parameter) for parameter in parameters]

    def timed(name: str) -> float:
        for parameter, gradient in zip(parameters, fresh, strict=True):
            parameter.grad = gradient.clone()
        dist.barrier()
        start = time.perf_counter()
        CLIPS[name](parameters, 1.0)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    times: dict[str, list[float]] = {name: [] for name in CLIPS}
    order = random.Random(0)  # the same on every rank
    for name in CLIPS:
        timed(name)
    for _ in range(given.rounds):
        for name in order.sample(list(CLIPS), len(CLIPS)):
            times[name].append(timed(name))

    rows = [f"{sum(p.numel() for p in parameters) / 1e6:.0f}M parameters, FSDP2, {size} x {device}"]
    rows += ["| Clip | ms | Over torch (95%) | Collectives |", "|---|---|---|---|"]
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own, times["torch"], strict=True)]
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(*median_with_interval(ratios))
        count = collectives(lambda name=name: CLIPS[name](parameters, 1.0))
        rows.append(f"| {name} | {1e3 * statistics.median(own):.1f} | {ratio} | {count} |")
    if dist.get_rank() == 0:
        print("\n".join(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
