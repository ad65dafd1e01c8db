"""What all workloads share: protected optimizers, late verdicts, and a record of each step."""

import dataclasses
import functools
import json
import math
import pathlib
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import guarded
from guarded.files.runlog.writing import flush_all
from guarded.optim.protection import ProtectedOptimizer
from guarded.testing import Clock

Options = Mapping[str, Any]  # for `guarded.protect`


@dataclasses.dataclass(frozen=True)
class Trace:
    """The steps of one optimizer, as its run log tells them."""

    losses: list[float]
    norms: list[float]
    tests: int  # steps that were spent on testing a rewind

    @classmethod
    def read(cls, path: pathlib.Path) -> "Trace":
        records = map(json.loads, path.read_text().splitlines())
        steps = [record for record in records if record["type"] == "step"]
        return cls(
            [float(step["loss"]) for step in steps],
            [float(step["norm"]) for step in steps],
            sum(step.get("test", False) for step in steps),
        )


@dataclasses.dataclass(frozen=True)
class Outcome:
    quality: float  # NaN if the run raised
    error: guarded.NonFiniteError | None
    planted_at: int | None  # the first step of an incident, or of a healthy change
    weights: list[Tensor]
    optimizers: dict[str, ProtectedOptimizer]
    traces: dict[str, Trace]  # by the same names

    @property
    def losses(self) -> list[float]:
        """Of the first optimizer."""
        return next(iter(self.traces.values())).losses


@functools.cache
def _backend(inner: str) -> Any:
    """One for all runs, so that they share their compiled graphs."""
    return guarded.backend(inner=inner)


@dataclasses.dataclass
class Loop:
    """The tools of one run."""

    seed: int
    options: Options
    inner: str
    clock: Clock
    folder: pathlib.Path
    random: torch.Generator
    planted_at: int | None = None
    optimizers: dict[str, ProtectedOptimizer] = dataclasses.field(default_factory=dict)

    def compile(self, model: nn.Module) -> Callable[..., Any]:
        return torch.compile(model, backend=_backend(self.inner))

    def protect(
        self, bare: torch.optim.Optimizer, model: nn.Module, name: str = "main"
    ) -> ProtectedOptimizer:
        self.optimizers[name] = guarded.protect(
            bare, max_norm=1.0, model=model, run_log=self.folder / name, **self.options
        )
        return self.optimizers[name]

    def step(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        self.clock.tick()

    def plant(self, earliest: int) -> int:
        """Choose the step of an incident. Seeds meet the snapshots at different ages."""
        self.planted_at = earliest + (7 + 17 * self.seed) % 50
        return self.planted_at


Workload = Callable[[int, Options, str], Outcome]


def workload(train: Callable[[Loop], Callable[[], float]]) -> Workload:
    """Turn a training loop into a function of a seed, options and the backend inside the guard.

    `train` returns a function that measures the quality. That is called after `guarded.check()`,
    since a rewind that is due still changes the weights.
    """

    def run(seed: int, options: Options, inner: str) -> Outcome:
        guarded.reset()
        torch.manual_seed(seed)
        with tempfile.TemporaryDirectory() as folder, guarded.testing.held_back(2) as clock:
            random = torch.Generator().manual_seed(seed)
            loop = Loop(seed, options, inner, clock, pathlib.Path(folder), random)
            quality, error = math.nan, None
            try:
                measure = train(loop)
                guarded.check()
                with torch.no_grad():
                    quality = measure()
            except guarded.NonFiniteError as raised:
                error = raised
                guarded.reset()  # or every later `check()` would find these weights again
            flush_all()
            traces = {name: Trace.read(loop.folder / name) for name in loop.optimizers}
        groups = [group for each in loop.optimizers.values() for group in each.param_groups]
        weights = [weight.detach() for group in groups for weight in group["params"]]
        return Outcome(quality, error, loop.planted_at, weights, loop.optimizers, traces)

    return run
