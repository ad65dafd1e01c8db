"""The newest figures of each module, and the alerts that they have given."""

import collections
import dataclasses
import linecache
import logging
import math
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from guarded.blame import names, places
from guarded.fault import short_path
from guarded.health.alerts import Alert, Series, Trend, limit_of, quoted
from guarded.passes.gauges import Gauge, Measure, modules_around
from guarded.passes.operators import name_of
from guarded.records.record import Record

log = logging.getLogger("guarded")

_MOST_ALERTS = 256
_SAMPLES_KEPT = 8
_NOTABLE = 1.2  # between samples, a figure is logged when it has moved by this factor

Name = tuple[str, str]  # the measure and the module


@dataclasses.dataclass(eq=False)
class Dial:
    """All the gauges of one module that have one measure and one limit."""

    name: Name
    series: Series
    is_headroom: bool
    is_judged: bool  # it can give an alert
    source: str  # the line of its first gauge
    # Its gauges are all sums, as in a residual stream, so it grows with each layer before it.
    only_sums: bool = True
    logged: float = 0.0  # the value that last went to the run log

    def figure(self) -> float:
        value = self.series.recent[-1][1]
        if not self.is_headroom:
            return value
        return self.series.limit.value / value if value else math.inf


class Figures:
    def __init__(self) -> None:
        self.alerts: collections.deque[Alert] = collections.deque(maxlen=_MOST_ALERTS)
        self._dials: dict[tuple[Name, torch.dtype], Dial] = {}  # in the order of the forward
        self._plain: dict[Name, list[tuple[int, float]]] = {}  # the last of those with no limit
        self._alerted: set[Name] = set()

    def restart(self) -> None:
        """The run goes on from another step, so no trend can be drawn to the values before."""
        self._plain.clear()
        for dial in self._dials.values():
            dial.series = Series(dial.series.limit)

    def dials_for(self, record: Record, gauges: Iterable[Gauge]) -> list[Dial | None]:
        """None for the result of a plain function, and where `ignore` covers the module."""
        resolve, caller = names.resolver(record), names.caller_name(record)[0]
        found: list[Dial | None] = []
        for gauge in gauges:
            around = list(modules_around(gauge.source).values())[: gauge.depth]
            module = resolve(around[-1][0]) if around else caller
            is_result = module is None and gauge.measure is Measure.ACTIVATION
            is_wanted = not (is_result or record.program.options.ignores(module))
            found.append(self._dial(module or "", gauge) if is_wanted else None)
        return found

    def _dial(self, module: str, gauge: Gauge) -> Dial:
        key = (gauge.measure.value, module), gauge.dtype
        if key not in self._dials:
            self._dials[key] = Dial(
                key[0],
                Series(limit_of(gauge.measure, gauge.dtype)),
                is_headroom=gauge.measure is Measure.HEADROOM,
                # An activation in float16 or fp8 gets its alerts from the headroom instead.
                is_judged=gauge.measure is not Measure.ACTIVATION
                or torch.finfo(gauge.dtype).max > 1e30,
                source=_line_of(gauge.source),
            )
        self._dials[key].only_sums &= name_of(gauge.node.target) == "add"
        return self._dials[key]

    def note(self, step: int, figures: dict[Name, float]) -> None:
        for name, value in figures.items():
            self._plain[name] = [*self._plain.get(name, [])[1 - _SAMPLES_KEPT :], (step, value)]

    def histories(self) -> dict[Name, Sequence[tuple[int, float]]]:
        """The recent values of the figures that grow in a run that diverges."""
        dials = (dial for dial in self._dials.values() if not dial.is_headroom)
        sizes = {name: values for name, values in self._plain.items() if name[0] == "weight_norm"}
        return {**sizes, **{dial.name: list(dial.series.recent) for dial in dials}}

    def turn(self, step: int, values: dict[Dial, float]) -> list[Alert]:
        """Take the finite values of a step. Returns the alerts that they give."""
        for dial, value in values.items():
            dial.series.add(step, value)
        found: list[Alert] = []
        for dial, value in values.items():
            is_watched = dial.is_judged and value > dial.series.limit.watched
            if is_watched and dial.name not in self._alerted and (trend := dial.series.danger()):
                found += self._alert(step, dial, trend)
        return found

    def announce(self, alert: Alert) -> None:
        self.alerts.append(alert)
        log.warning("%s", alert)

    def newest(self, since: int) -> dict[Name, float]:
        """The figures from that step or later."""
        found = {
            name: values[-1][1] for name, values in self._plain.items() if values[-1][0] >= since
        }
        dials = [d for d in self._dials.values() if d.series.recent]
        return found | _worst(d for d in dials if d.series.recent[-1][0] >= since)

    def notable(self, dials: Iterable[Dial], always: bool = False) -> dict[Name, float]:
        """The figures of those that have moved since they were last returned."""
        moved = []
        for dial in dials:
            value = dial.series.recent[-1][1]
            is_watched = max(value, dial.logged) > dial.series.limit.watched / 4
            if always or (
                is_watched and not dial.logged / _NOTABLE < value < dial.logged * _NOTABLE
            ):
                dial.logged = value
                moved.append(dial)
        return _worst(moved)

    def _alert(self, step: int, dial: Dial, trend: Trend) -> list[Alert]:
        """The layers after one that drifts drift with it, and may reach their limits first."""
        origin, its_trend = dial, trend
        for other in self._dials.values():
            if other is dial:
                break
            if other.name[0] == dial.name[0] and (rise := other.series.rise_like(trend)):
                origin, its_trend = other, rise
                break
        found = []
        if origin is not dial and origin.name not in self._alerted and origin.name != dial.name:
            note = f"It is the first layer to grow so. {quoted(dial.name[1])} is nearer its limit"
            found.append(self._add(step, origin, its_trend, [("note", note)]))
        if origin is dial or found or not dial.only_sums:
            note = f"{quoted(origin.name[1])} grows too, and comes before it"
            found.append(self._add(step, dial, trend, [] if origin is dial else [("note", note)]))
        self._alerted.add(dial.name)
        return found

    def _add(self, step: int, dial: Dial, trend: Trend, notes: list[tuple[str, str]]) -> Alert:
        rows = [("source", dial.source)] if dial.source else []
        rows += [*dial.series.describe(trend), *notes, ("cure", dial.series.limit.cure)]
        alert = Alert(dial.name[1], dial.name[0], step, dial.figure(), tuple(rows))
        self._alerted.add(dial.name)
        self.announce(alert)
        return alert


def _line_of(node: Node) -> str:
    """Empty where the model is all torch's."""
    place = places.innermost(places.parse_stack(node.stack_trace or ""))
    if place is None or not places.is_user_file(place[0]):
        return ""
    return f"{short_path(place[0])}:{place[1]}   {linecache.getline(*place).strip()}".rstrip()


def _worst(dials: Iterable[Dial]) -> dict[Name, float]:
    """A module may hold values of two dtypes."""
    found: dict[Name, float] = {}
    for dial in dials:
        if math.isfinite(figure := dial.figure()):
            worse = min if dial.is_headroom else max
            found[dial.name] = worse(figure, found.get(dial.name, figure))
    return found
