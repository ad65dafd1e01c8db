"""Seconds to the end of the first step, in a new process with an empty or a filled cache."""

import time

from benchmarks import workloads
from benchmarks.job import Job, Line
from benchmarks.variants import VARIANTS as ALL
from benchmarks.variants import compiled_step, verify
from guarded.measuring import timing

VARIANTS = ("plain", "standard")


def run(job: Job, line: Line) -> None:
    (name,) = job.variants
    if job.cache == "cold":  # probing the C++ compiler would add the same seconds to both sides
        compiled_step(workloads.mlp(1, 3, 2).on(job.device), job)()
    workload = workloads.load(job)
    line.await_turn()
    with line.attempt(name):
        began = time.perf_counter()
        step = ALL[name].build(workload, job)
        timing.seconds_per_step(timing.Contender(name, step), 1, job.device)
        line.report(name, **{f"{job.cache}_s": time.perf_counter() - began})
        verify(name, step, workload)
