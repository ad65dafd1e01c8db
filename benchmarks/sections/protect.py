"""A protected optimizer against clip_grad_norm_ and the bare one: alone, and in a whole step."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

import guarded
from benchmarks import counting, workloads
from benchmarks.job import Job, Line
from benchmarks.variants import compiled_step, compiler
from guarded.measuring import timing

_ORDER = ("stock", "again", "bare", "guard", "protected", "spikes", "late", "reuse_norm")
_WITH_FUSED = ("stock", "again", "bare", "protected", "reuse_norm")
_WHOLE = ("stock", "guard", "protected")
VARIANTS = {
    "optimizer": _WITH_FUSED,
    "routes": ("stock", "protected", "late"),
    "protect": _WITH_FUSED,
    "default": (*_WHOLE, "spikes"),
    "blocks": _WHOLE,
    "captured": _WHOLE,
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "AdamW": torch.optim.AdamW,
    "AdamW, foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9),
    "RMSprop": torch.optim.RMSprop,
    "NAdam": torch.optim.NAdam,
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": torch.optim.Adafactor,
    "Muon": torch.optim.Muon,
}
_PROTECTED = ("protected", "spikes", "late", "reuse_norm")
_COMPILE = ("stock", "protected", "late")  # the others run the same code
_MAX_NORM = 1e-3  # so that every step is clipped: a CPU saves work on one that is not

# For the optimizer alone: layers, width and batch. 25M parameters on a CPU, 101M on a GPU.
_SIZES = {"tiny": (2, 8, 4), "cpu": (24, 1024, 4), "cuda": (24, 2048, 8192)}
_FOR_MUON_ON_A_CPU = (24, 64, 4)  # its products in bfloat16 would take minutes


def run(job: Job, line: Line) -> None:
    warnings.filterwarnings("ignore", "guarded.protect")
    alone = job.section in ("optimizer", "routes")
    size = _FOR_MUON_ON_A_CPU if (job.workload, job.size) == ("Muon", "cpu") else _SIZES[job.size]
    source = workloads.mlp(*size) if alone else workloads.load(job).on("cpu")
    if not source.model.training:
        raise ValueError("this section needs a model in training mode")
    parts: dict[str, tuple[timing.Contender, workloads.Workload, Any]] = {}

    def enter(name: str) -> None:
        if name == "again":
            parts[name] = (dataclasses.replace(parts["stock"][0], name=name), *parts["stock"][1:])
            return
        # A parameter belongs to one protected optimizer, so each variant has a model of its own.
        workload = dataclasses.replace(source, model=copy.deepcopy(source.model)).on(job.device)
        level = "standard" if name in (*_PROTECTED, "guard") else None
        backward = _backward(workload, job, level)
        optimizer, update = _updater(name, workload.model, job)
        if alone:
            contender = timing.Contender(name, update, before=backward)
        else:
            contender = timing.Contender(name, lambda: (backward(), update()))
        if name == "late":
            contender.around = functools.partial(guarded.testing.held_back, 2)
        if job.section == "captured":
            contender.step = _captured(contender, workload)
        timing.warm_up(contender, job.device)
        parts[name] = contender, workload, optimizer

    variants = [name for name in job.variants if name != "late" or job.device == "cpu"]
    for name in variants:
        if name in _COMPILE:
            with line.attempt(name):
                line.require_time_to_compile()
                enter(name)
            counting.release_memory(job.device)
    if "stock" not in parts:
        return
    seconds = line.await_turn()
    for name in variants:
        if name not in _COMPILE:
            with line.attempt(name):
                enter(name)

    times = timing.race(
        [parts[name][0] for name in _ORDER if name in parts], seconds, job.device, line.fail
    )
    count = sum(parameter.numel() for parameter in source.model.parameters())
    for name, measures in times.items():
        line.report(name, parameters=count, **measures)
    if job.section in ("routes", "default", "blocks") and job.mode is None:
        with line.attempt("stock (memory)"):
            peaks = {name: _peak(*parts[name], job.device) for name in times}
            for name, peak in peaks.items():
                line.report(name, peak=peak / peaks["stock"])
    for name in _PROTECTED:
        if name in times:
            with line.attempt(name):
                _verify(*parts[name])
                line.report(name, verified=True)


def _backward(workload: workloads.Workload, job: Job, level: str | None) -> Callable[[], Any]:
    if job.section != "blocks":
        return compiled_step(workload, job, level)
    for block in workload.blocks():
        block.compile(**compiler(job, level))
    return workload.stepper(workload.model, job)


def _updater(name: str, model: torch.nn.Module, job: Job) -> tuple[Any, Any]:
    parameters = list(model.parameters())
    make = functools.partial(torch.optim.AdamW, fused=True, capturable=job.section == "captured")
    if job.section in ("routes", "default"):
        make = OPTIMIZERS[job.workload if job.section == "routes" else "AdamW"]
    if make is torch.optim.Muon:
        parameters = [parameter for parameter in parameters if parameter.dim() == 2]
    # The batch never changes. A real learning rate would fit it, and bring denormal gradients.
    optimizer: Any = make(parameters, lr=1e-7)
    if name in _PROTECTED:
        more = {"spikes": True, "model": model} if name == "spikes" else {}
        optimizer = guarded.protect(optimizer, _MAX_NORM, reuse_norm=name == "reuse_norm", **more)
    if name not in ("stock", "guard"):
        return optimizer, optimizer.step

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, _MAX_NORM)
        optimizer.step()

    return optimizer, clip_and_step


def _captured(contender: timing.Contender, workload: workloads.Workload) -> Callable[[], Any]:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        timing.warm_up(contender, "cuda")
    workload.model.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        contender.step()
    return lambda: (graph.replay(), guarded.poll())


def _once(contender: timing.Contender) -> None:
    with contender.around():
        if contender.before:
            contender.before()
        contender.step()


def _peak(
    contender: timing.Contender, workload: workloads.Workload, optimizer: Any, device: str
) -> int:
    state = (value for values in optimizer.state.values() for value in values.values())
    held = sum(value.nbytes for value in state if isinstance(value, torch.Tensor))
    return held + counting.peak_bytes(functools.partial(_once, contender), workload, device)


def _verify(contender: timing.Contender, workload: workloads.Workload, optimizer: Any) -> None:
    if int(optimizer.device_stats.skipped):
        raise RuntimeError("it skipped healthy steps, so its time means nothing")
    if not optimizer.device_stats.clip < 1:
        raise RuntimeError("it did not have to clip, so its time is too good")
    with workload.poisoned():
        _once(contender)
    guarded.check()
    if int(optimizer.device_stats.skipped) != 1:
        raise RuntimeError("it did not skip a planted NaN, so its time means nothing")
