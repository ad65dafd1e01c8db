"""What spikes, metrics and alerts add to a protected step."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import guarded
from benchmarks.models import GPT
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
