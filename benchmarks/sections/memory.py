"""Peak memory with blocks compiled one by one, where the inputs kept for replay are activations."""

from benchmarks import counting, workloads
from benchmarks.job import Job, Line
from benchmarks.variants import compiler, verify
from guarded.measuring import timing

VARIANTS = ("plain", "standard")


def run(job: Job, line: Line) -> None:
    entered = {}
    for name in job.variants:
        with line.attempt(name):
            line.require_time_to_compile()
            workload = workloads.load(job)
            for block in workload.blocks():
                block.compile(**compiler(job, None if name == "plain" else name))
            step = workload.stepper(workload.model, job)
            timing.warm_up(timing.Contender(name, step), job.device)
            workload.model.zero_grad()
            entered[name] = step, workload
        counting.release_memory(job.device)
    if "plain" not in entered:
        return
    line.await_turn()
    base = counting.peak_bytes(*entered["plain"], job.device)
    for name, (step, workload) in entered.items():
        with line.attempt(name):
            peak = counting.peak_bytes(step, workload, job.device)
            line.report(name, peak_mb=peak / 1e6, peak=peak / base)
            if job.device == "cpu":
                late = counting.peak_bytes(step, workload, job.device, late=True)
                line.report(name, peak_late=late / base)
            if workload.model.training:  # in inference, the final result is made by eager code
                verify(name, step, workload)
                line.report(name, verified=True)
