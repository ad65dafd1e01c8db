"""The ways to run a workload: unguarded, guarded, and with what people use now."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import guarded
from benchmarks.job import Job
from benchmarks.workloads import Workload

Step = Callable[[], Any]
LEVELS = ("standard", "ops", "ends")


def compiler(job: Job, level: str | None = None) -> dict[str, Any]:
    """The arguments of torch.compile. Dynamo keeps the code of unequal backends apart."""
    backend = guarded.backend(level=level, inner=job.inner) if level else job.inner
    return {"backend": backend, "mode": job.mode, "dynamic": False}


def compiled_step(workload: Workload, job: Job, level: str | None = None) -> Step:
    return workload.stepper(torch.compile(workload.model, **compiler(job, level)), job)


def _at(level: str) -> Callable[[Workload, Job], Step]:
    return lambda workload, job: compiled_step(workload, job, level)


def _eager(workload: Workload, job: Job) -> Step:
    return workload.stepper(workload.model, job)


def _nan_asserts(workload: Workload, job: Job) -> Step:
    call = torch.compile(workload.model, options={"nan_asserts": True}, dynamic=False)
    return workload.stepper(call, job)


def _loss_check(workload: Workload, job: Job) -> Step:
    step, parameters = compiled_step(workload, job), list(workload.model.parameters())

    def checked() -> None:
        if any(value.isnan().any() for value in _floats_in(step())):
            raise FloatingPointError("the result is NaN")
        if workload.model.training:
            nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)

    return checked


@contextlib.contextmanager
def _anomaly_mode(_: nn.Module) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns that it is slow
        with torch.autograd.detect_anomaly():
            yield


@contextlib.contextmanager
def _hooks(model: nn.Module) -> Iterator[None]:
    def check(module: nn.Module, _: Any, output: Any) -> None:
        if not all(value.isfinite().all() for value in _floats_in(output)):
            raise FloatingPointError(f"{type(module).__name__} returned NaN or Inf")

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(check))
        yield


def _floats_in(value: Any) -> list[Tensor]:
    return [v for v in tree_leaves(value) if isinstance(v, Tensor) and v.is_floating_point()]


@dataclasses.dataclass(frozen=True)
class Variant:
    label: str
    build: Callable[[Workload, Job], Step]
    code: str | None  # the variant whose compiled code it runs; None if it runs eagerly
    raises: type[Exception] | tuple[()] = ()  # on a NaN
    around: Callable[[nn.Module], Any] = contextlib.nullcontext


# In the order in which they are compiled, the most important first.
VARIANTS = {
    "plain": Variant("plain", compiled_step, "plain"),
    "again": Variant("plain again (noise)", compiled_step, "plain"),
    **{
        name: Variant(f"guarded, {name}", _at(name), name, guarded.NonFiniteError)
        for name in LEVELS
    },
    "loss_check": Variant(
        "isnan(loss) + clip_grad_norm_", _loss_check, "plain", FloatingPointError
    ),
    "nan_asserts": Variant("Inductor's nan_asserts", _nan_asserts, "nan_asserts", AssertionError),
    "eager": Variant("eager, no check", _eager, None),
    "anomaly": Variant("eager + detect_anomaly", _eager, None, RuntimeError, _anomaly_mode),
    "hooks": Variant("eager + isfinite hooks", _eager, None, FloatingPointError, _hooks),
}


def applies(name: str, workload: Workload, job: Job) -> bool:
    if name == "nan_asserts":
        # Its reads cannot be captured in a CUDA graph, and it raises on the -inf of Llama's mask.
        return job.inner == "inductor" and job.mode is None and job.workload != "llama"
    if name in ("ends", "ops") and job.mode:  # each CUDA graph keeps a pool of its step's size
        return False
    if name == "anomaly" and not workload.model.training:
        return False
    return VARIANTS[name].code is not None or job.mode is None


def verify(name: str, step: Step, workload: Workload) -> None:
    """Plant a NaN: a variant that is meant to notice must raise, and no other may."""
    variant = VARIANTS[name]
    with variant.around(workload.model):
        step()
        guarded.check()
        with workload.poisoned():
            try:
                step()
                guarded.check()
            except variant.raises:
                return
            finally:
                guarded.reset()
    if variant.raises:
        raise RuntimeError("it did not notice a planted NaN, so its time means nothing")
