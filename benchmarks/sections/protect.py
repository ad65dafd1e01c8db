"""The protected optimizer against clip_grad_norm_ and fused AdamW: alone, and in a whole step."""

import copy
import dataclasses
from typing import Any

import torch

import guarded
from benchmarks import timing, workloads
from benchmarks.job import Job, Line
from benchmarks.variants import compiled_step

VARIANTS = ("stock", "again", "bare", "protected", "reuse_norm")
_PROTECTED = ("protected", "reuse_norm")
_COMPILE = ("stock", "protected")  # the others run the same code
_MAX_NORM = 1e-3  # so that every step is clipped: a CPU saves work on one that is not

# For the optimizer alone: layers, width and batch. 25M parameters on a CPU, 101M on a GPU.
_SIZES = {"tiny": (2, 8, 4), "cpu": (24, 1024, 4), "cuda": (24, 2048, 8192)}


def run(job: Job, line: Line) -> None:
    alone = job.section == "optimizer"
    source = workloads.mlp(*_SIZES[job.size]) if alone else workloads.load(job).on("cpu")
    if not source.model.training:
        raise ValueError("this section needs a model in training mode")
    parts: dict[str, tuple[timing.Contender, workloads.Workload, Any]] = {}

    def enter(name: str) -> None:
        if name == "again":
            parts[name] = (dataclasses.replace(parts["stock"][0], name=name), *parts["stock"][1:])
            return
        # A parameter belongs to one protected optimizer, so each variant has a model of its own.
        workload = dataclasses.replace(source, model=copy.deepcopy(source.model)).on(job.device)
        backward = compiled_step(workload, job, "standard" if name in _PROTECTED else None)
        optimizer, update = _updater(name, list(workload.model.parameters()))
        if alone:
            contender = timing.Contender(name, update, before=backward)
        else:
            contender = timing.Contender(name, lambda: (backward(), update()))
        timing.warm_up(contender, job.device)
        parts[name] = contender, workload, optimizer

    for name in job.variants:
        if name in _COMPILE:
            with line.attempt(name):
                line.require_time_to_compile()
                enter(name)
            timing.release_memory(job.device)
    if "stock" not in parts:
        return
    seconds = line.await_turn()
    for name in job.variants:
        if name not in _COMPILE:
            with line.attempt(name):
                enter(name)

    times = timing.race([parts[name][0] for name in VARIANTS if name in parts], seconds, line)
    size = sum(parameter.numel() for parameter in source.model.parameters())
    for name, measures in times.items():
        line.report(name, parameters=size, **measures)
    for name in _PROTECTED:
        if name in times:
            with line.attempt(name):
                _verify(*parts[name], job.device)
                line.report(name, verified=True)


def _updater(name: str, parameters: list[torch.nn.Parameter]) -> tuple[Any, Any]:
    # The batch never changes. A real learning rate would fit it, and bring denormal gradients.
    optimizer: Any = torch.optim.AdamW(parameters, lr=1e-7, fused=True)
    if name in _PROTECTED:
        optimizer = guarded.protect(optimizer, max_norm=_MAX_NORM, reuse_norm=name == "reuse_norm")
    if name != "stock":
        return optimizer, optimizer.step

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, _MAX_NORM)
        optimizer.step()

    return optimizer, clip_and_step


def _verify(
    contender: timing.Contender, workload: workloads.Workload, optimizer: Any, device: str
) -> None:
    if int(optimizer.device_stats.skipped):
        raise RuntimeError("it skipped healthy steps, so its time means nothing")
    if not optimizer.device_stats.clip < 1:
        raise RuntimeError("it did not have to clip, so its time is too good")
    with workload.poisoned():
        timing.seconds_per_step(contender, 1, device)
    if int(optimizer.device_stats.skipped) != 1:
        raise RuntimeError("it did not skip a planted NaN, so its time means nothing")
