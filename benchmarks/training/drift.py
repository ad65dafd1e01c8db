"""Let one layer grow until it overflows, or a whole run diverge, and see what the alerts say."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import guarded
from benchmarks.training.tasks import Digits, Task, Text, Weighted

_START = 100  # the step at which a layer begins to grow
_MOST_STEPS = 1000
_RATES = (1.02, 1.05, 1.1)  # of its growth in a step, one for each seed in turn
_WINDOW = 20  # steps whose losses are averaged
_PEAK = 0.3  # the learning rate of a run that diverges


class Softplus(nn.Module):
    """A layer whose activation is written by hand, so that its `exp` overflows above 88."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.log(1 + torch.exp(self.linear(x)))


@dataclasses.dataclass
class Course:
    """What happened in a run, up to its first NaN or Inf."""

    alerts: list[tuple[int, guarded.Alert]]  # each with the step after which it could be read
    spikes: list[int]
    fault: guarded.Fault | None
    losses: list[float]
    metrics: dict[str, float]  # of the last step


def follow(
    task: Task,
    model: nn.Module,
    seed: int,
    inner: str,
    before_step: Callable[[int, torch.optim.Optimizer], None],
    steps: int = _MOST_STEPS,
    float16: bool = False,
    health_every: int = 50,
) -> Course:
    data, scaler = torch.Generator().manual_seed(seed), torch.amp.GradScaler("cpu", enabled=float16)
    compiled = torch.compile(model, backend=guarded.backend(inner=inner))
    bare = torch.optim.AdamW(model.parameters(), task.rate, betas=(0.9, 0.95), weight_decay=0.0)
    optimizer = guarded.protect(
        bare, max_norm=1.0, model=model, scaler=scaler, spikes=True, health_every=health_every
    )
    course = Course([], [], None, [], {})
    for step in range(steps):
        before_step(step, optimizer)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16) if float16 else contextlib.nullcontext():
            loss = compiled(*task.batch(data))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if (fault := optimizer.last_fault) is not None and fault.kind != "spike":
            course.fault = fault
            break
        course.spikes += [fault.step] if fault and fault.step not in course.spikes else []
        course.alerts += [(step, alert) for alert in optimizer.alerts[len(course.alerts) :]]
        course.losses.append(loss.item())
    course.metrics = optimizer.metrics()
    return course


def drifts(overflow: str, seeds: range, inner: str) -> list[list[str]]:
    """`overflow` is "float16" or "exp"."""
    rows = []
    for seed in seeds:
        torch.manual_seed(seed)
        task: Task = Text() if overflow == "float16" else Digits()
        model, layer = task.model(), "net.blocks.1.down"
        if overflow == "exp":
            layers = [*model.net[:-1], Softplus(512, 32), nn.Linear(32, 10)]
            model, layer = Weighted(nn.Sequential(*layers)), "net.5"
        rate, weight = _RATES[seed % len(_RATES)], next(model.get_submodule(layer).parameters())

        def grow(step: int, _: object, weight: Tensor = weight, rate: float = rate) -> None:
            weight.detach().mul_(rate if step >= _START else 1.0)

        course = follow(task, model, seed, inner, grow, float16=overflow == "float16")
        rows.append([f"{rate - 1:.0%}", *_warning(course, layer)])
    return rows


def _warning(course: Course, layer: str) -> list[str]:
    """An alert from before the layer began to grow is a false one."""
    right = [step for step, alert in course.alerts if alert.module == layer and step >= _START]
    others = str(len(course.alerts) - len(right))
    if course.fault is None:
        return ["never", "", others]
    named = f"{course.fault.step - right[0]} steps before" if right else "never"
    return [f"step {course.fault.step}", named, others]


DRIFT_COLUMNS = ("Growth in a step", "Overflow", "Layer named", "Other alerts")


def rising_rate(step: int, steps: int) -> float:
    """From the GPT's own rate to the peak in the first half of the run, where it stays."""
    return Text.rate * (_PEAK / Text.rate) ** min(1, 2 * step / steps)


def running_means(losses: Sequence[float]) -> Tensor:
    return torch.tensor(losses).unfold(0, _WINDOW, 1).mean(1)


def divergences(seeds: range, steps: int, inner: str) -> list[list[str]]:
    """The GPT has no QK-norm. Nothing is planted; its learning rate just rises far too high.

    Verdicts arrive late, as on a GPU.
    """
    rows, task = [], Text()

    def warm_up(step: int, optimizer: torch.optim.Optimizer) -> None:
        optimizer.param_groups[0]["lr"] = rising_rate(step, steps)
        clock.tick()

    for seed in seeds:
        courses = []
        for every in (50, 10):
            torch.manual_seed(seed)
            with guarded.testing.held_back(2) as clock:
                courses.append(
                    follow(task, task.model(), seed, inner, warm_up, steps, False, every)
                )
        course = courses[0]  # sampling changes no weight, so both runs took this one
        means = running_means(course.losses)
        best = int(means.argmin())
        worse = (means[best:] > 1.1 * means[best]).nonzero().flatten().tolist()
        worse_at = best + worse[0] + _WINDOW if worse else None
        rows.append(
            [
                f"{means[best]:.2f} at step {best + _WINDOW}",
                "never" if worse_at is None else f"step {worse_at}",
                _loss_alert(course, worse_at),
                f"{means[-1]:.2f}" if course.fault is None else f"NaN at step {course.fault.step}",
                f"{len(course.spikes)}, from step {course.spikes[0]}" if course.spikes else "0",
                *map(_first_alert, courses),
            ]
        )
    return rows


def _loss_alert(course: Course, worse_at: int | None) -> str:
    steps = [step for step, alert in course.alerts if alert.measure == "loss"]
    if not steps:
        return "none"
    return f"step {steps[0]}" + ("" if worse_at is None else f" ({steps[0] - worse_at:+})")


def _first_alert(course: Course) -> str:
    others = [(step, alert) for step, alert in course.alerts if alert.measure != "loss"]
    if not others:
        return "none"
    step, alert = others[0]
    return f"step {step}: `{alert.module}`, {alert.measure} {alert.value:,.0f}"


DIVERGENCE_COLUMNS = (
    *("Best loss", "10% worse at", "Alert on the loss", "Last loss", "Spikes skipped"),
    *("First other alert", "With health_every=10"),
)
