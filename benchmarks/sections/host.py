"""The host time that the guard adds to each graph call, on a model too small to matter."""

from benchmarks import workloads
from benchmarks.job import Job, Line
from benchmarks.variants import VARIANTS as ALL
from benchmarks.variants import verify
from guarded.measuring import timing

VARIANTS = ("plain", "again", "standard")
GRAPH_CALLS = {"training": 2, "inference": 1}


def run(job: Job, line: Line) -> None:
    workload = workloads.mlp(1, 4, 1).on(job.device)
    workload.model.train(job.workload == "training")
    contenders = [timing.Contender(name, ALL[name].build(workload, job)) for name in VARIANTS]
    for contender in contenders:
        timing.warm_up(contender, job.device)
    times = timing.race(contenders, line.await_turn(), job.device, line.fail)
    for contender in contenders:
        if measures := times.get(contender.name):
            with line.attempt(contender.name):
                verify(contender.name, contender.step, workload)
                per_call = [value / GRAPH_CALLS[job.workload] for value in measures["added_us"]]
                line.report(contender.name, per_call_us=per_call, verified=True, **measures)
