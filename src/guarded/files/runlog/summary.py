"""Reduce a run to a few thousand columns, whatever its length.

A column keeps the extremes of its steps, so no spike is lost. Around skips, faults and the largest
spikes, each step has a column of its own.

The horizontal axis counts positions. A position is the step number, shifted wherever a resumed run
goes back to an earlier step, so that the abandoned attempt stays in view.
"""

import base64
import bisect
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guarded.files.runlog.reading import GRAD_NORM, ByModule, LoggedEvent, LoggedHealth, LoggedRun

_CELLS = 400_000  # of the heat map, outside the detailed stretches
_FEWEST_COLUMNS, _MOST_COLUMNS = 1200, 8000
_MOST_DETAILED = 16
_MOST_MEASURES = 16
_BEFORE, _AFTER = 96, 32  # the steps around an incident that are shown singly
_SPIKE = 4.0  # times the values before it
_LEAST_RISE = 6.0  # doublings, summed over steps; less is noise

# A norm in the heat map is 16 bits: one of these, or 256 steps for each power of two from 2**-100.
_ABSENT, _ZERO, _INF, _NAN = 0, 1, 65534, 65535

GROUPS = ("alerts", "spikes", "faults")


def group_of(event: LoggedEvent) -> str:
    return {"alert": "alerts", "spike": "spikes"}.get(event.kind, "faults")


@dataclasses.dataclass(frozen=True)
class Placed:
    """A fault or an alert on the horizontal axis."""

    event: LoggedEvent
    position: int | None
    rise: tuple[str, int] | None  # the module whose norm rose first before it, and from which step


class Timeline:
    """Finds the steps that records belong to, in a run with at least one step."""

    def __init__(self, run: LoggedRun) -> None:
        self.steps = np.array([step.step for step in run.steps])
        self.skipped = np.array([step.skipped for step in run.steps])
        back = np.concatenate([[0], np.maximum(0, self.steps[:-1] + 1 - self.steps[1:])])
        self.positions = self.steps + np.cumsum(back)
        self.attempts = np.concatenate([[0], np.flatnonzero(back)])  # the first index of each
        self._bounds = [*self.attempts.tolist(), len(self.steps)]

    def index_of(self, record: LoggedEvent | LoggedHealth) -> int:
        """The index of the record's step, or of the nearest one if that step was never logged."""
        steps, bounds = self.steps, self._bounds

        def within(attempt: int) -> int:
            first, end = bounds[attempt], bounds[attempt + 1]
            return first + min(int(steps[first:end].searchsorted(record.step)), end - first - 1)

        if record.near is not None:
            near = min(max(record.near, 0), len(steps) - 1)
            return within(bisect.bisect_right(bounds, near) - 1)
        found = map(within, range(len(self.attempts)))
        return max(found, key=lambda i: (steps[i] == record.step, self.skipped[i], i))


def summarise(run: LoggedRun) -> tuple[dict[str, Any], list[Placed]]:
    """What the page's script draws, and the alerts and faults in order."""
    if not run.steps:
        return {"start": [], "end": []}, [Placed(event, None, None) for event in run.events]
    timeline = Timeline(run)
    steps, positions, attempts = timeline.steps, timeline.positions, timeline.attempts
    loss = np.array([step.loss for step in run.steps], float)  # None becomes NaN
    norm, skipped = np.array([step.norm for step in run.steps]), timeline.skipped

    ordered = [(timeline.index_of(event), event) for event in run.events]
    ordered.sort(key=lambda pair: (pair[0], pair[1].kind != "alert"))
    of_faults = sorted({index for index, event in ordered if event.kind != "alert"})
    rises = {index: _first_to_rise(run, index) for index in of_faults[:200]}
    placed = [Placed(event, int(positions[i]), rises.get(i)) for i, event in ordered]

    # The first of each kind, before a crowd of another kind can take all the places.
    firsts = {event.kind: index for index, event in reversed(ordered)}
    chosen = [*sorted(firsts.values()), *(index for index, _ in ordered[-1:] + ordered)]
    incidents = _incidents(chosen[: len(firsts) + 1], chosen, skipped, loss, norm)
    edges = _edges(len(steps), len(run.modules[GRAD_NORM]), incidents, attempts)
    last = np.append(edges[1:], len(steps)) - 1
    column_of = np.repeat(np.arange(len(edges)), last + 1 - edges).tolist()  # by index of step
    clipped = np.array([step.clip < 1 for step in run.steps]) & ~skipped
    data = {
        "start": positions[edges].tolist(),
        "end": (positions[last] + 1).tolist(),
        "step": steps[edges].tolist(),
        "count": (last + 1 - edges).tolist(),
        "loss": _series(loss, np.array([step.loss is not None for step in run.steps]), edges),
        "norm": _series(norm, np.ones(len(norm), bool), edges),
        "skips": _sums(skipped, edges),
        "clips": _sums(clipped, edges),
        "attempts": [[int(positions[i]), int(positions[i] - steps[i])] for i in attempts],
        "resumes": sorted({int(positions[i]) for i in run.starts if 0 < i < len(steps)}),
        **{
            name: sorted({int(positions[i]) for i, event in ordered if group_of(event) == name})
            for name in GROUPS
        },
        "incidents": sorted(int(positions[index]) for index in incidents),
        **_map_of_norms(run, column_of),
        "health": _maps_of_health(run, timeline, column_of),
    }
    return data, placed


def _incidents(
    first: list[int], rest: list[int], skipped: NDArray[Any], loss: NDArray[Any], norm: NDArray[Any]
) -> list[int]:
    """The steps most worth a close look: some events, the largest peaks, the rest, then skips."""
    skips = np.flatnonzero(skipped & ~np.concatenate([[False], skipped[:-1]])).tolist()
    spikes = []
    for values in (norm, loss):
        finite = np.isfinite(values)
        if finite.any():
            peak = int(np.argmax(np.where(finite, values, -np.inf)))
            before = values[:peak][finite[:peak]][-_BEFORE:]
            if len(before) and values[peak] > _SPIKE * abs(np.median(before)):
                spikes.append(peak)
    chosen: list[int] = []
    for index in (*first, *skips[-1:], *spikes, *rest, *skips):
        if len(chosen) == _MOST_DETAILED:
            break
        if not any(other - _BEFORE // 2 <= index < other + _AFTER for other in chosen):
            chosen.append(index)
    return chosen


def _edges(count: int, modules: int, incidents: list[int], attempts: NDArray[Any]) -> NDArray[Any]:
    """The index of the first step of each column."""
    columns = min(max(_CELLS // max(modules, 1), _FEWEST_COLUMNS), _MOST_COLUMNS)
    detailed = [np.arange(max(0, i - _BEFORE), min(count, i + _AFTER + 1)) for i in incidents]
    even = np.arange(0, count, math.ceil(count / columns))
    return np.unique(np.concatenate([even, attempts[:_MOST_COLUMNS], *detailed]))


def _sums(values: NDArray[Any], edges: NDArray[Any]) -> Any:
    return np.add.reduceat(values, edges, dtype=np.int64).tolist()


def _series(values: NDArray[Any], present: NDArray[Any], edges: NDArray[Any]) -> dict[str, Any]:
    finite = np.isfinite(values)
    gaps = np.where(finite, values, np.nan)
    with np.errstate(all="ignore"):
        mean = np.add.reduceat(np.where(finite, values, 0), edges) / _sums(finite, edges)
    return {
        "low": _rounded(np.fmin.reduceat(gaps, edges)),
        "high": _rounded(np.fmax.reduceat(gaps, edges)),
        "mean": _rounded(mean),
        "nan": _sums(np.isnan(values) & present, edges),
        "inf": _sums(np.isinf(values), edges),
    }


def _rounded(values: NDArray[Any]) -> list[float | None]:
    rounded = (float(f"{value:.5g}") for value in values.tolist())
    return [value if math.isfinite(value) else None for value in rounded]


def _map_of_norms(run: LoggedRun, column_of: list[int]) -> dict[str, Any]:
    modules, norms = list(run.modules[GRAD_NORM]), [step.norms for step in run.steps]
    sample = norms[:: math.ceil(len(norms) / _MOST_COLUMNS)]
    largest = _largest(zip(column_of, norms, strict=True), column_of[-1] + 1, len(modules))
    return _heat_map(modules, largest, _largest(enumerate(sample), len(sample), len(modules)))


def _maps_of_health(
    run: LoggedRun, timeline: Timeline, column_of: list[int]
) -> list[dict[str, Any]]:
    """A heat map for each measure, of only those columns in which it was logged."""
    by_measure: dict[str, list[tuple[int, ByModule]]] = {}
    for record in run.health:
        column = column_of[timeline.index_of(record)]
        for figures in record.figures:
            by_measure.setdefault(figures.measure, []).append((column, figures))
    maps = []
    for measure, found in list(by_measure.items())[:_MOST_MEASURES]:
        logged, modules = sorted({column for column, _ in found}), list(run.modules[measure])
        rows = ((bisect.bisect_left(logged, column), figures) for column, figures in found)
        largest = _largest(rows, len(logged), len(modules))
        maps.append({"measure": measure, "logged": logged} | _heat_map(modules, largest, largest))
    return maps


def _largest(rows: Iterable[tuple[int, ByModule]], height: int, width: int) -> NDArray[Any]:
    """A table of each module's largest value in each row. It holds -Inf where none was logged."""
    table = np.full((height, width), -np.inf)
    with np.errstate(all="ignore"):
        for row, (measure, modules, values) in rows:
            # Of headroom the least is the worst, so the table holds its inverse.
            shown = np.reciprocal(values) if measure == "headroom" else values
            columns = np.array(modules, int)
            table[row, columns] = np.maximum(table[row, columns], shown)
    return table


def _heat_map(modules: list[str], largest: NDArray[Any], sample: NDArray[Any]) -> dict[str, Any]:
    """The page colours a module against the median of its values in `sample`."""
    ordinary = [codes[(codes > _ZERO) & (codes < _INF)] for codes in _codes(sample).T]
    return {
        "modules": modules,
        "heat": base64.b64encode(_codes(largest).tobytes()).decode(),
        "typical": [int(np.median(codes)) if len(codes) else _ABSENT for codes in ordinary],
    }


def _codes(table: NDArray[Any]) -> NDArray[np.uint16]:
    with np.errstate(all="ignore"):
        codes = np.rint(np.clip((np.log2(table) + 100) * 256, _ZERO + 1, _INF - 1))
    special = [np.isnan(table), table == np.inf, table == -np.inf, table <= 0]
    return np.select(special, [_NAN, _INF, _ABSENT, _ZERO], codes).astype("<u2")


def _first_to_rise(run: LoggedRun, index: int) -> tuple[str, int] | None:
    """The module whose norm had been above its earlier level for longest before a step."""
    modules, before = run.modules[GRAD_NORM], run.steps[max(0, index - 2 * _BEFORE) : index]
    window = _largest(enumerate(step.norms for step in before), len(before), len(modules))
    rises = []
    for name, norms in zip(modules, window.T, strict=True):
        earlier = norms[: len(norms) // 2]
        earlier = earlier[np.isfinite(earlier)]
        if len(earlier) >= 4 and (level := float(np.median(earlier))) > 0:
            # Summed back from the fault, the excess over twice that level peaks where it began.
            ratios = np.where(np.isfinite(norms), norms / level, 1.0)
            excess = np.cumsum(np.log2(np.maximum(ratios[::-1], 1.0) / 2))
            length = int(np.argmax(excess)) + 1
            if length > 1 and excess[length - 1] >= _LEAST_RISE:
                rises.append((length, float(excess[length - 1]), name))
    if not rises:
        return None
    length, _, name = max(rises)
    return name, run.steps[index - length].step
