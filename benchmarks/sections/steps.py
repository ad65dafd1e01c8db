"""Forward and backward in each variant: time, memory, host reads and kernels."""

import functools

from torch._inductor import metrics

from benchmarks import counting, workloads
from benchmarks.job import Job, Line
from benchmarks.variants import LEVELS, VARIANTS, applies, verify
from guarded.measuring import timing

_PEERS_RUN_EVERY = 4  # they differ by tens of per cent, which few pairs resolve


def run(job: Job, line: Line) -> None:
    workload = workloads.load(job)
    contenders, generated = [], {}
    for name, variant in VARIANTS.items():
        if name not in job.variants or not applies(name, workload, job):
            continue
        with line.attempt(name):
            contender = timing.Contender(
                name,
                variant.build(workload, job),
                around=functools.partial(variant.around, workload.model),
                every=1 if name in ("plain", "again", *LEVELS) else _PEERS_RUN_EVERY,
            )
            if variant.code == name:
                line.require_time_to_compile()
                before = metrics.generated_kernel_count
                timing.warm_up(contender, job.device)
                generated[name] = metrics.generated_kernel_count - before
            contenders.append(contender)
        workload.model.zero_grad()
        counting.release_memory(job.device)
        if "plain" not in generated:
            return

    times = timing.race(contenders, line.await_turn(), job.device, line.fail)
    contenders = [contender for contender in contenders if contender.name in times]
    for name, measures in times.items():
        line.report(name, **measures)

    peaks = {}
    for contender in contenders:
        name, step = contender.name, contender.step
        with line.attempt(f"{name} (counts)"), contender.around():  # the time stands without them
            if job.mode is None:  # a CUDA graph allocates from a pool that all variants share
                peaks[name] = counting.peak_bytes(step, workload, job.device)
                line.report(name, peak_mb=peaks[name] / 1e6, peak=peaks[name] / peaks["plain"])
            if job.device == "cpu" and name == "standard" and name in peaks:
                late = counting.peak_bytes(step, workload, job.device, late=True)
                line.report(name, peak_late=late / peaks["plain"])
            own = generated.get(VARIANTS[name].code, 0)
            line.report(name, **counting.reads_and_kernels(step, job.device, own))
    # nan_asserts reads whole buffers, and must not meet a NaN that another has left in free memory.
    for contender in sorted(contenders, key=lambda contender: contender.name != "nan_asserts"):
        with line.attempt(contender.name):
            verify(contender.name, contender.step, workload)
            line.report(contender.name, verified=True)
