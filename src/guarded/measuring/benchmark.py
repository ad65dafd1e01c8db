"""`guarded.benchmark`: what the guard costs on the user's own model."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from guarded.backends import Backend, default
from guarded.compiler import compilations, inner
from guarded.measuring import memory, timing
from guarded.measuring.trial import Loss, Trial
from guarded.optim.protection import protect
from guarded.options import name_of
from guarded.runtime import core, steps
from guarded.runtime.coverage import Coverage

_MAX_NORM = 1e-3  # so that every step is clipped: a CPU saves work on one that is not
_LEARNING_RATE = 1e-7  # a real one would overfit the batch, and tiny gradients are slow
_BETWEEN_LINES = 2.0  # seconds
_SHORT_MS = 4


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one side of a benchmark, plain or guarded, costs."""

    step_ms: float  # the median
    peak_bytes: int | None  # None under CUDA graphs, whose pool both sides share
    compile_seconds: float  # to the end of the first step
    from_cache: bool  # Inductor found its code on disk


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """What `benchmark` returns. `str()` makes a table of it."""

    ratio: float  # of step times, guarded over plain: the median over pairs of steps
    interval: tuple[float, float]  # holds the true median with 95% confidence
    pairs: int
    mean_ratio: float  # of the total times: noisier, but it counts work that only some steps do
    plain: Cost
    guarded: Cost
    coverage: Coverage
    setting: str  # what was timed, in words

    def __str__(self) -> str:
        plain, ours, (low, high) = self.plain, self.guarded, self.interval
        times = f"{self.ratio:.3f} (95% interval {low:.3f} to {high:.3f}, {self.pairs} pairs)"
        rows = [
            ("", "plain", "guarded", "ratio"),
            ("step time", f"{plain.step_ms:.2f} ms", f"{ours.step_ms:.2f} ms", times),
            ("  in total", "", "", f"{self.mean_ratio:.3f}"),
        ]
        if plain.peak_bytes and ours.peak_bytes:
            sizes = [f"{cost.peak_bytes / 1e6:.2f} MB" for cost in (plain, ours) if cost.peak_bytes]
            rows.append(("peak memory", *sizes, f"{ours.peak_bytes / plain.peak_bytes:.3f}"))  # type: ignore[arg-type]
        share = f"{ours.compile_seconds / plain.compile_seconds:.2f}"
        if plain.from_cache != ours.from_cache:
            share = f"none: only {'plain' if plain.from_cache else 'guarded'} came from the cache"
        elif plain.from_cache:
            share += " (both from the cache)"
        seconds = f"{plain.compile_seconds:.1f} s", f"{ours.compile_seconds:.1f} s"
        rows.append(("compile time", *seconds, share))
        lines = [self.setting, *("{:12} {:>12} {:>12}   {}".format(*row) for row in rows)]
        lines.append(f"coverage: {self.coverage}")
        if plain.step_ms < _SHORT_MS:
            lines.append(
                "A step this short mostly shows the guard's fixed cost per call. "
                "Measure at the batch size that you train with."
            )
        return "\n".join(lines)


def benchmark(
    model: nn.Module,
    /,
    *inputs: Any,
    loss: Loss | None = None,
    optimizer: Callable[..., Optimizer] | None = None,
    backend: Backend = default,
    mode: str | None = None,
    seconds: float = 10.0,
    quiet: bool = False,
    **keyword_inputs: Any,
) -> Benchmark:
    """Time `model(*inputs, **keyword_inputs)` with the guard and with plain Inductor, in turns.

    A model in training mode takes a forward and a backward, and any other a forward. All runs on a
    copy, so the model's weights, buffers and gradients stay as they were, and so do random streams.

    Args:
        loss: makes the loss from the model's output. By default the model's own loss is used, or
            else the mean of its results.
        optimizer: a class or function that makes one from parameters. Whole steps are then timed:
            `protect` against `clip_grad_norm_` and the bare optimizer.
        backend: a `guarded.backend(...)` with other options. It is compared with its `inner`.
        mode: that of torch.compile, for both sides.
        seconds: how long to time for. It ends sooner once the ratio is precise.
        quiet: print no progress to standard error.

    >>> model, backend = torch.nn.Linear(4, 4), guarded.backend(inner="aot_eager")
    >>> found = guarded.benchmark(model, torch.ones(4), backend=backend, seconds=0, quiet=True)
    >>> found.interval[0] <= found.ratio <= found.interval[1], model.weight.grad
    (True, None)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"benchmark needs a torch.nn.Module, not {type(model).__name__}")
    trial = Trial(model, inputs, keyword_inputs, loss)
    return measure(trial, optimizer, backend, mode, seconds, quiet)


def measure(
    given: Trial,
    optimizer: Callable[..., Optimizer] | None,
    backend: Backend,
    mode: str | None,
    seconds: float,
    quiet: bool,
) -> Benchmark:
    _check_arguments(given, optimizer, backend, seconds)
    device, compiler = given.device, backend.options.inner
    if compiler == "inductor" and mode not in (None, *(modes := inner.inductor_modes())):
        raise ValueError(f"mode must be one of {', '.join(modes)}, not {mode!r}")
    last_line = began = time.monotonic()

    def say(text: str) -> None:
        nonlocal last_line
        last_line = time.monotonic()
        if not quiet:
            print(f"guarded: [{last_line - began:3.0f} s] {text}", file=sys.stderr, flush=True)

    def after_round(done: int) -> None:
        if time.monotonic() - last_line > _BETWEEN_LINES:
            say(f"timed {done} pairs")

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.cuda.device(device if device.type == "cuda" else -1))
        stack.enter_context(compilations.forgotten_afterwards())
        stack.enter_context(steps.uncounted())
        stack.enter_context(given.left_as_it_is())
        say("running the model once, uncompiled")
        overwrites = given.copied().overwrites()
        trial = (given := dataclasses.replace(given, overwrites_inputs=overwrites)).copied()
        say("starting the compiler")  # on a tiny model, so that neither side's time includes it
        tiny = Trial(nn.Linear(2, 1, device=device), (torch.ones(2, 2, device=device),), {}, None)
        tiny.model.train(given.trains)
        tiny.stepper(torch.compile(tiny.model, backend=backend))()
        sides: list[_Side] = []
        # The second side to compile reuses shared kernels, so the guarded side goes first.
        for name, chosen in (("guarded", backend), ("plain", compiler)):
            say(f"compiling, {name}")
            if optimizer is not None and sides:  # each optimizer needs parameters of its own
                trial = given.copied()
            call = torch.compile(trial.model, backend=chosen, mode=mode, dynamic=False)
            sides.append(_Side(name, trial, call, optimizer))
        sides.reverse()
        if not (seen := core.runtime.census.of(sides[1].trial.model)).probed:
            raise ValueError(f"no part of the model was compiled, so there is no ratio: {seen}")
        say(f"timing for up to {seconds:g} s")
        contenders = [side.contender for side in sides]
        times = timing.race(contenders, seconds, device.type, on_round=after_round)
        say("measuring memory")
        has_pool = device.type == "cuda" and mode in ("reduce-overhead", "max-autotune")
        plain, ours = (side.cost(times[side.contender.name]["ms"], has_pool) for side in sides)
    ratio, low, high = times["guarded"]["ratio"]
    pairs, mean = times["guarded"]["pairs"], times["guarded"]["mean_ratio"]
    step = "Forward and backward" if given.trains else "Forward without gradients"
    if sides[0].optimizer is not None:
        step = f"Whole steps with clipping and {type(sides[0].optimizer).__name__}"
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    setting = f"{step} of {type(trial.model).__name__} on {place}, over plain {name_of(compiler)}"
    return Benchmark(ratio, (low, high), pairs, mean, plain, ours, seen, setting)


def _check_arguments(trial: Trial, optimizer: Any, backend: Any, seconds: Any) -> None:
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must come from guarded.backend(...), not be {backend!r}")
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a finite number >= 0, not {seconds!r}")
    if trial.loss is not None and not callable(trial.loss):
        raise TypeError("loss must be a function of the model's output")
    if optimizer is not None and not callable(optimizer):
        raise TypeError("optimizer must make one from parameters, as torch.optim.AdamW does")
    if optimizer is not None and not trial.trains:
        raise ValueError("optimizer needs a model in training mode, with weights that require grad")


class _Side:
    """The plain or the guarded way to take a step. To build one compiles it."""

    def __init__(self, name: str, trial: Trial, call: Any, make_optimizer: Any) -> None:
        self.trial, self.optimizer = trial, None
        backward = trial.stepper(call)
        self.contender = timing.Contender(name, backward)
        if make_optimizer is not None:
            update = self._updater(make_optimizer, protected=name == "guarded")
            self.contender.step = lambda: (backward(), update())
        hits, began = compilations.cache_hits(), time.perf_counter()
        timing.seconds_per_step(self.contender, 1, trial.device.type)
        self.compile_seconds = time.perf_counter() - began
        self.from_cache = compilations.cache_hits() > hits

    def _updater(self, make_optimizer: Any, protected: bool) -> Any:
        parameters = [p for p in self.trial.model.parameters() if p.requires_grad]
        optimizer = self.optimizer = make_optimizer(parameters)
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if not held.issubset(map(id, parameters)):
            raise ValueError("optimizer must use the parameters that it is given: those of a copy")
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * 0 + _LEARNING_RATE  # it may be a tensor
        if protected:
            return protect(optimizer, _MAX_NORM, on_fault="raise", model=self.trial.model).step
        return lambda: (nn.utils.clip_grad_norm_(parameters, _MAX_NORM), optimizer.step())

    def cost(self, step_ms: float, has_pool: bool) -> Cost:
        trial, peak = self.trial, None
        if not has_pool:
            state = self.optimizer and list(self.optimizer.state.values())
            held = trial.args, trial.kwargs, state
            peak = memory.peak_bytes(self.contender.step, trial.model, held, trial.device.type)
        return Cost(step_ms, peak, self.compile_seconds, self.from_cache)
