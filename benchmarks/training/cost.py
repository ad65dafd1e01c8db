"""What spikes, metrics, alerts and rewind add to a protected step."""

import gc
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import guarded
from benchmarks.models import GPT
from benchmarks.training.loop import Options
from benchmarks.training.tasks import Text, Weighted
from guarded.measuring.timing import Contender, race

_WARM_UP = 32  # steps; health takes its first samples close together


class _Operators(TorchDispatchMode):
    count = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **(kwargs or {}))


def _trainer(task: Text, model: torch.nn.Module, is_on: bool, inner: str) -> Callable[[], None]:
    compiled = torch.compile(model, backend=guarded.backend(inner=inner))
    options = {"spikes": True} if is_on else {"health_every": None}
    bare = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    optimizer = guarded.protect(bare, max_norm=1.0, model=model, **options)
    data = torch.Generator().manual_seed(0)

    def step() -> None:
        optimizer.zero_grad()
        compiled(*task.batch(data)).backward()
        optimizer.step()

    for _ in range(_WARM_UP):
        step()
    return step


def operators(inner: str) -> list[list[str]]:
    """With verdicts held back, so that a CPU does what a GPU would."""
    counts: dict[bool, list[int]] = {False: [], True: []}
    for is_on, found in counts.items():
        with guarded.testing.held_back(2) as clock:
            step = _trainer(Text(), Text().model(), is_on, inner)
            for _ in range(200):
                with _Operators() as seen:
                    step()
                found.append(seen.count)
                clock.tick()
    added = [on - off for off, on in zip(counts[False], counts[True], strict=True)]
    return [[f"{statistics.median(added):.0f}", f"{statistics.mean(added):.1f}"]]


OPERATOR_COLUMNS = ("Operators added to an ordinary step", "On average over 200 steps")


def time(seconds: float, inner: str) -> list[list[str]]:
    """On a GPT of 4 layers of width 256, with batches of 4 x 128."""
    task, contenders = Text(), []
    task.rows, task.length = 4, 128
    for is_on in (False, True):
        torch.manual_seed(0)
        model = Weighted(GPT(layers=4, width=256, length=task.length, words=128))
        contenders.append(Contender(str(is_on), _trainer(task, model, is_on, inner)))
    found = race(contenders, seconds, "cpu")
    ratio = "{:.3f} ({:.3f} to {:.3f})".format(*found["True"]["ratio"])
    on = found["True"]
    return [[f"{found['False']['ms']:.1f}", ratio, f"{on['mean_ratio']:.3f}", str(on["pairs"])]]


TIME_COLUMNS = ("Step without, ms", "An ordinary step with", "All steps with", "Pairs")


# The layers, their width, and the rows and length of a batch. A GPU needs more to be kept busy.
_SIZES = {"cpu": (4, 256, 4, 128), "cuda": (12, 768, 16, 512)}
# A GPU copies a snapshot while later steps run, so a turn must be long enough to hold that.
_STEPS_IN_A_TURN = {"cpu": 1, "cuda": 100}
_STEPS_FOR_PEAK = 300


class _Run:
    """A GPT that trains on batches which are on the device already."""

    def __init__(self, options: Options, inner: str, device: str) -> None:
        task, data = Text(), torch.Generator().manual_seed(0)
        layers, width, task.rows, task.length = _SIZES[device]
        torch.manual_seed(0)
        model = Weighted(GPT(layers, width, task.length, words=128)).to(device)
        bare = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        self.optimizer = guarded.protect(bare, max_norm=1.0, model=model, **options)
        self.compiled = torch.compile(model, backend=guarded.backend(inner=inner))
        batches = [[part.to(device) for part in task.batch(data)] for _ in range(256)]
        self.batches, self.device = itertools.cycle(batches), device
        self.train(_WARM_UP)

    def train(self, steps: int) -> None:
        for batch in itertools.islice(self.batches, steps):
            self.optimizer.zero_grad()
            with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
                loss = self.compiled(*batch)
            loss.backward()
            self.optimizer.step()

    def turn(self) -> None:
        self.train(_STEPS_IN_A_TURN[self.device])


def _peak_bytes(options: Options, inner: str) -> int:
    """Of a new run on the GPU, once it has compiled."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    run = _Run(options, inner, "cuda")
    torch.cuda.reset_peak_memory_stats()
    run.train(_STEPS_FOR_PEAK)
    guarded.check()
    return torch.cuda.max_memory_allocated() - before


def rewind(seconds: float, options: Options, inner: str) -> list[list[str]]:
    """On a GPU if there is one. The ratio is of the sums of all steps, so snapshots count."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    runs = {"without": _Run({}, inner, device), "with": _Run(options, inner, device)}
    found = race([Contender(name, run.turn) for name, run in runs.items()], seconds, device)
    steps, memory = _STEPS_IN_A_TURN[device], "needs a GPU"
    if device == "cuda":
        without, with_rewind = _peak_bytes({}, inner), _peak_bytes(options, inner)
        memory = f"{with_rewind / without:.3f} of {without / 2**20:,.0f} MiB"
    timed, rewinds = found["with"], runs["with"].optimizer.stats.rewinds
    times = f"{found['without']['ms'] / steps:.1f}", f"{timed['mean_ratio']:.3f}"
    return [[device, *times, str(timed["pairs"] * steps), str(rewinds), memory]]


REWIND_COLUMNS = (
    *("Device", "Step without, ms", "All steps with", "Steps timed", "Rewinds"),
    "Peak memory on the device",
)
