"""Tell from the recent values of a figure whether it is on its way to its limit."""

import collections
import dataclasses
import math
import statistics
from typing import NamedTuple

import numpy as np
import torch

from guarded.fault import as_report
from guarded.passes.gauges import Measure

SKIP_RATE, LOSS = "skip_rate", "loss"  # the measures of alerts about the whole run

_STRETCHES = (16, 8, 4, 2)  # a trend is a rise over three stretches of so many values
_ABOVE_NOISE = 5.0  # standard errors of that rise
_SOON = 14  # steps: enough to act on, after a verdict that is two steps late
_KEPT = 256  # values, which tell how noisy a figure is
_SATURATED = 1e4  # attention logits of this size leave a softmax no gradient


@dataclasses.dataclass(frozen=True)
class Alert:
    """A module's numbers are on their way to a fault. `str(alert)` is the report.

    `value` is what `metrics()` gave for that `measure` and `module` at that `step`. The measure
    "skip_rate" is of the whole run: the share of its last 100 steps that were skipped. So is
    "loss": the median of the last 16 losses, with the module whose figures moved first.

    >>> print(guarded.Alert("head", "headroom", step=120, value=8.0))
    `head` is drifting towards a limit: its headroom is 8, step 120
    """

    __module__ = "guarded"

    module: str
    measure: str
    step: int
    value: float
    details: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        headline = (
            f"{quoted(self.module)} is drifting towards a limit: its {self.measure} is "
            f"{self.value:.3g}, step {self.step}"
        )
        if self.measure == SKIP_RATE:
            headline = f"Most steps are skipped: {self.value:.0%} of the latest, step {self.step}"
        elif self.measure == LOSS:
            headline = f"The loss has risen to {self.value:.4g} and stays there, step {self.step}"
        return as_report(headline, self.details)


def quoted(module: str) -> str:
    return f"`{module}`" if module else "The model itself"


class Limit(NamedTuple):
    """When a figure gives an alert.

    A healthy model grows fast from small values, so far from the limit only a steep rise counts.
    """

    value: float
    watched: float  # above this, a trend counts if it reaches the limit within `_SOON` steps
    near: float  # above this, within `horizon` steps
    horizon: int  # 0 for a figure that is only sampled, where no trend is drawn
    close: float  # above this, any clear growth since the start counts
    meaning: str  # with a place for the value
    cure: str


def limit_of(measure: Measure, dtype: torch.dtype) -> Limit:
    top, name = torch.finfo(dtype).max, str(dtype).removeprefix("torch.")
    if measure is Measure.ATTENTION_LOGIT:
        meaning = "its attention logits may reach {:.4g}, where a softmax no longer learns"
        cure = "normalise queries and keys (QK-norm), cap the logits, or lower the learning rate"
        close = _SATURATED / 10
        return Limit(_SATURATED, close, close, 0, close, meaning, cure)
    if measure is Measure.EXP_INPUT:
        top = math.log(top)
        meaning = (
            f"the input of an exponential reaches {{:.4g}}; past {top:.4g} it overflows {name}"
        )
        cure = "subtract the maximum first, as softmax and logsumexp do, or clamp the input"
        return Limit(top, 4.0, max(top / 4, 6.0), 20, 0.6 * top, meaning, cure)
    meaning = f"its values reach {{:.4g}}; {name} ends at {top:.5g}"
    if dtype.itemsize == 1:  # scaling takes a healthy tensor right up to the limit
        cure = "scale it by its current maximum, or keep this module in bfloat16"
        return Limit(top, top / 16, top / 16, 32, 4 * top, meaning, cure)
    if dtype is torch.float16:
        cure = "use bfloat16, or float32 for this module; normalise it; or lower the learning rate"
        return Limit(top, top / 2048, top / 16, 32, top / 4, meaning, cure)
    cure = "normalise it, add weight decay, or lower the learning rate"
    close = top**0.25  # a square overflows long before the value does
    return Limit(top, close, close, 0, close, meaning, cure)


class Trend(NamedTuple):
    rate: float  # of the logarithm, per step
    since: int  # the step
    first: float  # the value then


class Series:
    """The recent values of one figure of one module."""

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_KEPT)
        self.start: list[tuple[int, float]] = []  # its first three values

    def add(self, step: int, value: float) -> None:
        """A step may come twice, from a probe and from a later sample. The larger value stays."""
        if not self.recent or self.recent[-1][0] < step:
            self.recent.append((step, value))
            if len(self.start) < 3:
                self.start.append((step, value))
        elif self.recent[-1][0] == step:
            self.recent[-1] = max(self.recent[-1], (step, value))

    def danger(self) -> Trend | None:
        """The trend that takes it to its limit, if there is one."""
        limit, recent = self.limit, self.recent
        step, value = recent[-1]
        if value <= limit.watched:
            return None
        if limit.horizon and value < limit.value:
            needed = math.log(limit.value / value) / (
                limit.horizon if value > limit.near else _SOON
            )
            for length in _STRETCHES:
                if len(recent) < 3 * length:
                    continue
                then, before = recent[-3 * length]
                # Most steps end here, since the value has not risen by half of what it takes.
                level = min(value, recent[-2][1])
                if level > before > 0 and math.log(level / before) > needed * (step - then) / 2:
                    trend = self.steady_rise(length)
                    if trend is not None and trend.rate >= needed:
                        return trend
        if value > limit.close and len(recent) > 3:
            since, first = sorted(self.start, key=lambda pair: pair[1])[1]
            level = statistics.median(recent[back][1] for back in (-1, -2, -3))
            # A large model may be large from its first step on, and stay so.
            grown = 4.0 * first
            if limit.horizon:  # after a resume there may be less room than that
                grown = min(1.5 * first, math.sqrt(max(first, 0) * max(first * 1.1, limit.value)))
            if level > max(limit.close, grown) and step > since:
                return Trend(math.log(value / max(first, 1e-30)) / (step - since), since, first)
        return None

    def steady_rise(self, length: int) -> Trend | None:
        """A rise from each of the last three stretches to the next. One jump or outlier is none."""
        if len(self.recent) < 3 * length:
            return None
        steps, values = zip(*self.recent, strict=True)
        logs = np.log(np.maximum(values, 1e-30))
        starts = np.arange(-3, 0) * length
        # An outlier can only lie above, so of two values the lower one is the median.
        first, middle, last = np.sort(logs[starts[0] :].reshape(3, -1))[:, (length - 1) // 2]
        # Second differences take the trend out, and their median the outliers.
        noise = np.median(np.abs(np.diff(logs, 2))) / 1.65
        rise = min(last - first, 3 * (middle - first), 3 * (last - middle))
        if not rise > _ABOVE_NOISE * noise * math.sqrt(2.5 / length):
            return None
        since = steps[starts[0]]
        return Trend(float(rise) / (steps[starts[2]] - since), since, values[starts[0]])

    def rise_like(self, other: Trend) -> Trend | None:
        """Its own rise, if it has grown much as another figure has."""
        rises = filter(None, map(self.steady_rise, _STRETCHES))
        return next((rise for rise in rises if rise.rate > other.rate / 3), None)

    def describe(self, trend: Trend) -> list[tuple[str, str]]:
        value, limit = self.recent[-1][1], self.limit
        text = f"up from {trend.first:.4g} at step {trend.since}"
        text += f", by {100 * math.expm1(min(trend.rate, 100)):.3g}% a step"
        if value < limit.value and limit.horizon and trend.rate > 0:
            steps = math.ceil(math.log(limit.value / value) / trend.rate)
            text += f"; at that rate it reaches the limit in about {steps} steps"
        return [("now", limit.meaning.format(value)), ("trend", text)]
