"""Turn a selection into jobs."""

import dataclasses
from collections.abc import Iterator, Sequence

from benchmarks.job import Job
from benchmarks.sections import (
    compile,
    fault,
    host,
    late,
    launches,
    memory,
    protect,
    scaling,
    steps,
)
from benchmarks.workloads import WORKLOADS

# In the order in which they run, the most important first.
SECTIONS = {
    "steps": steps.run,
    "optimizer": protect.run,
    "protect": protect.run,
    "default": protect.run,
    "blocks": protect.run,
    "captured": protect.run,
    "routes": protect.run,
    "host": host.run,
    "late": late.run,
    "launches": launches.run,
    "memory": memory.run,
    "fault": fault.run,
    "scaling": scaling.run,
    "compile": compile.run,
}

# The seconds that a job measures for, unless it is precise sooner or the budget is short.
_SECONDS = {
    "cpu": {
        "steps": 110,
        "optimizer": 20,
        "protect": 90,
        "default": 90,
        "blocks": 90,
        "routes": 12,
        "host": 5,
        "launches": 0,
        "scaling": 10,
        "compile": 25,
    },
    "cuda": {
        "steps": 6,
        "optimizer": 3,
        "protect": 4,
        "routes": 1,
        "host": 2,
        "scaling": 2,
        "compile": 10,
    },
}
_SHARES = {"distilgpt2": 2.5, "mlp": 0.1, "recommender": 0.4, "pointwise": 0.4, "inference": 0.6}


def jobs_for(
    template: Job,
    sections: Sequence[str],
    workloads: Sequence[str] | None,
    modes: Sequence[str | None],
    seconds: float | None,
) -> list[Job]:
    """`template` gives the device, the size, the compiler and the variants of `steps`."""
    jobs = []
    for section in SECTIONS:
        for job in _of_section(template, section, workloads, modes) if section in sections else ():
            wanted = _SECONDS[job.device].get(section, 5)
            if section == "steps" and job.device == "cpu":
                wanted *= _SHARES.get(job.workload, 1)
            jobs.append(dataclasses.replace(job, seconds=wanted if seconds is None else seconds))
    return jobs


def _of_section(
    template: Job, section: str, chosen: Sequence[str] | None, modes: Sequence[str | None]
) -> Iterator[Job]:
    models = chosen or ["gpt"]
    trained = [name for name in models if name != "inference"]
    lowers = template.device == "cpu" and template.inner == "inductor"
    workloads, variants = {
        "steps": (chosen or list(WORKLOADS), template.variants),
        "optimizer": (["dense"], ()),
        "routes": (list(protect.OPTIMIZERS), ()),
        **dict.fromkeys(("protect", "default", "blocks"), (trained, ())),
        "captured": (trained if template.device == "cuda" else [], ()),
        "host": (list(host.GRAPH_CALLS), host.VARIANTS),
        "late": (list(late.WORKLOADS) if template.device == "cpu" else [], late.VARIANTS),
        "launches": (launches.workloads(template.size) if lowers else (), launches.VARIANTS),
        "memory": (models, memory.VARIANTS),
        "fault": (["gpt"], fault.VARIANTS),
        "scaling": (["layers", "parameters", "nodes"], scaling.VARIANTS),
        "compile": (models, compile.VARIANTS),
    }[section]
    variants = protect.VARIANTS.get(section, variants)
    for workload in workloads:
        job = dataclasses.replace(template, section=section, workload=workload, variants=variants)
        if section == "compile":
            for cache in ("cold", "warm"):
                yield from (dataclasses.replace(job, variants=(v,), cache=cache) for v in variants)
        elif section in ("steps", "protect", "default"):
            yield from (dataclasses.replace(job, mode=mode) for mode in modes)
        else:
            yield job
