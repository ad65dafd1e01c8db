"""From the start of a faulty step to its exact report, in the time of healthy steps."""

import statistics
import time

import torch
from torch import Tensor, nn

import guarded
from benchmarks import counting, workloads
from benchmarks.job import Job, Line
from benchmarks.variants import compiled_step
from guarded.measuring import timing

VARIANTS = ("forward", "backward")
_GAINS = {"forward": -1.0, "backward": 0.0}
_REPEATS = 5


class Root(nn.Module):
    """A negative gain breaks its forward pass, and a gain of zero its backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sqrt(self.gain * torch.sigmoid(x.float().mean(-1, keepdim=True)))


def run(job: Job, line: Line) -> None:
    workload = workloads.load(job)
    root, blocks = Root().to(job.device), workload.blocks()
    blocks.insert(len(blocks) // 2, root)
    contender = timing.Contender("healthy", compiled_step(workload, job, "standard"))
    timing.warm_up(contender, job.device)
    workload.model.zero_grad()
    counting.release_memory(job.device)
    line.await_turn()
    healthy = statistics.median(timing.seconds_per_step(contender, 1, job.device) for _ in range(7))
    for phase in job.variants:
        with line.attempt(phase):
            root.gain.fill_(_GAINS[phase])
            reports = [_report(contender) for _ in range(_REPEATS)]
            seconds = [seconds for seconds, _ in reports]
            line.report(
                phase,
                ms=1e3 * statistics.median(seconds),
                steps=statistics.median(seconds) / healthy,
                first_steps=seconds[0] / healthy,
                exact=all(f.exact and (f.phase, f.op) == (phase, "sqrt") for _, f in reports),
            )


def _report(contender: timing.Contender) -> tuple[float, guarded.Fault]:
    guarded.reset()
    began = time.perf_counter()
    try:
        contender.step()
        guarded.check()
    except guarded.NonFiniteError as error:
        str(error)
        return time.perf_counter() - began, error.fault
    raise RuntimeError("the fault was not found")
