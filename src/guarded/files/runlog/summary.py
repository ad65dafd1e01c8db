"""Reduce a run to a few thousand columns, whatever its length.

A column keeps the extremes of its steps, so no spike is lost. Around skips, faults and the largest
spikes, each step has a column of its own.

The horizontal axis counts positions. A position is the step number, shifted wherever a resumed run
goes back to an earlier step, so that the abandoned attempt stays in view.
"""

import base64
import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guarded.files.runlog.levels import Course, Median, course_of
from guarded.files.runlog.reading import GRAD_NORM, ByModule, LoggedEvent, LoggedHealth, LoggedRun

_CELLS = 400_000  # of the heat map, outside the detailed stretches
_FEWEST_COLUMNS, _MOST_COLUMNS = 1200, 8000
_MOST_DETAILED = 16
_MOST_MEASURES = 16
_BEFORE, _AFTER = 96, 32  # the steps around an incident that are shown singly
_SPIKE = 4.0  # times the values before it
_LEAST_RISE = 6.0  # doublings, summed over steps; less is noise
LASTING = ("alert", "rewind")  # these tell of a stretch of steps, and the others of one
_FEWEST_EARLY = 16  # steps that the heat map is coloured against

GROUPS = ("rewinds", "alerts", "spikes", "faults")


def group_of(event: LoggedEvent) -> str:
    return f"{event.kind}s" if f"{event.kind}s" in GROUPS else "faults"


@dataclasses.dataclass(frozen=True)
class Placed:
    """An event on the horizontal axis."""

    event: LoggedEvent
    position: int | None
    rise: tuple[str, int] | None  # the module whose norm rose first before it, and from which step


class Timeline:
    """Finds the steps that records belong to, in a run with at least one step."""

    def __init__(self, run: LoggedRun) -> None:
        self.steps = np.array([step.step for step in run.steps])
        self.skipped = np.array([step.skipped for step in run.steps])
        self.tests = np.array([bool(step.pace and step.pace.is_test) for step in run.steps])
        self.loss = np.array([step.loss for step in run.steps], float)  # None becomes NaN
        back = np.concatenate([[0], np.maximum(0, self.steps[:-1] + 1 - self.steps[1:])])
        self.positions = self.steps + np.cumsum(back)
        self.attempts = np.concatenate([[0], np.flatnonzero(back)])  # the first index of each
        self._bounds = [*self.attempts.tolist(), len(self.steps)]
        self._rewinds = [event for event in run.events if event.kind == "rewind"]

    def attempt_of(self, index: int) -> int:
        return bisect.bisect_right(self._bounds, index) - 1

    def undone(self) -> list[tuple[int, int]]:
        """The first index and the end of each stretch that a rewind took back for good."""
        stretches = []
        for event, after in itertools.zip_longest(self._rewinds, self._rewinds[1:]):
            stands = event.action == "back" and not (after and after.action == "forward")
            if stands and event.to is not None:
                first, end = self.index_of(replace(event, step=event.to)), self.index_of(event)
                stretches.append((first, end + int(self.steps[end] < event.step)))
        return [(first, end) for first, end in stretches if first < end]

    def course(self) -> Course | None:
        """Of the steps that led to the last weights: no resume and no rewind has undone them."""
        counts = ~self.tests
        counts[:-1] &= self.steps[:-1] < np.minimum.accumulate(self.steps[:0:-1])[::-1]
        for first, end in self.undone():
            counts[first:end] = False
        return course_of(self.loss, np.flatnonzero(counts), self.new_data())

    def new_data(self) -> int:
        """The index from which a rewind's test has found the loss to have a new level, or 0."""
        found = (e for e in self._rewinds if (e.action, e.measure) == ("forward", "loss"))
        return max(map(self.index_of, found), default=0)

    def first_surge(self) -> Median | None:
        """In any attempt. Older logs have no alert for a loss that rose."""
        courses = (course_of(self.loss, np.arange(*e)) for e in itertools.pairwise(self._bounds))
        return next((course.surge for course in courses if course and course.surge), None)

    def index_of(self, record: LoggedEvent | LoggedHealth) -> int:
        """The index of the record's step, or of the nearest one if that step was never logged."""
        steps, bounds = self.steps, self._bounds

        def within(attempt: int) -> int:
            first, end = bounds[attempt], bounds[attempt + 1]
            return first + min(int(steps[first:end].searchsorted(record.step)), end - first - 1)

        if record.near is not None:
            return within(self.attempt_of(min(max(record.near, 0), len(steps) - 1)))
        found = map(within, range(len(self.attempts)))
        return max(found, key=lambda i: (steps[i] == record.step, self.skipped[i], i))


def summarise(run: LoggedRun) -> tuple[dict[str, Any], list[Placed]]:
    """What the page's script draws, and the events in order."""
    if not run.steps:
        return {"start": [], "end": []}, [Placed(event, None, None) for event in run.events]
    timeline = Timeline(run)
    steps, positions, attempts = timeline.steps, timeline.positions, timeline.attempts
    loss, skipped = timeline.loss, timeline.skipped
    norm, paces = np.array([step.norm for step in run.steps]), [step.pace for step in run.steps]
    factor = np.array([pace and pace.rate_factor for pace in paces], float)
    with np.errstate(all="ignore"):
        rate = np.array([pace and pace.lr for pace in paces], float) * factor

    ordered = [(timeline.index_of(event), event) for event in run.events]
    ordered.sort(key=lambda pair: (pair[0], pair[1].kind != "alert"))
    of_faults = sorted({index for index, event in ordered if event.kind not in LASTING})
    rises = {index: _first_to_rise(run, timeline, index) for index in of_faults[:200]}
    placed = [Placed(event, int(positions[i]), rises.get(i)) for i, event in ordered]

    # The first of each kind, before a crowd of another kind can take all the places.
    firsts = {event.kind: index for index, event in reversed(ordered)}
    chosen = [*sorted(firsts.values()), *(index for index, _ in ordered[-1:] + ordered)]
    incidents = _incidents(chosen[: len(firsts) + 1], chosen, skipped, loss, norm)
    edges = _edges(len(steps), len(run.modules[GRAD_NORM]), incidents, attempts)
    last = np.append(edges[1:], len(steps)) - 1
    column_of = np.repeat(np.arange(len(edges)), last + 1 - edges).tolist()  # by index of step
    clipped = np.array([step.clip < 1 for step in run.steps]) & ~skipped
    trouble = min([len(steps), *(i for i, event in ordered if event.kind in LASTING)])
    trouble = min(trouble, surge.at) if (surge := timeline.first_surge()) else trouble
    # Figures drift long before anything is noticed, so the early steps end well ahead of that.
    end = max(min(len(steps) // 5, trouble // 2), min(len(steps), _FEWEST_EARLY))
    early = range(end // 2, end)  # without the very first, which are like no others
    data = {
        "start": positions[edges].tolist(),
        "end": (positions[last] + 1).tolist(),
        "step": steps[edges].tolist(),
        "count": (last + 1 - edges).tolist(),
        "loss": _series(loss, np.array([step.loss is not None for step in run.steps]), edges),
        "norm": _series(norm, np.ones(len(norm), bool), edges),
        "rate": _series(rate, ~np.isnan(rate), edges) if np.isfinite(rate).any() else None,
        "factor": _listed(np.fmin.reduceat(factor, edges)) if (factor < 1).any() else None,
        "tests": _sums(timeline.tests, edges),
        "undone": [
            [int(positions[i]), int(positions[end - 1]) + 1] for i, end in timeline.undone()
        ],
        "early": [int(positions[early[0]]), int(positions[early[-1]]) + 1],
        "skips": _sums(skipped, edges),
        "clips": _sums(clipped, edges),
        "attempts": [[int(positions[i]), int(positions[i] - steps[i])] for i in attempts],
        "resumes": sorted({int(positions[i]) for i in run.starts if 0 < i < len(steps)}),
        **{
            name: sorted({int(positions[i]) for i, event in ordered if group_of(event) == name})
            for name in GROUPS
        },
        "incidents": sorted(int(positions[index]) for index in incidents),
        **_map_of_norms(run, column_of, early),
        "health": _maps_of_health(run, timeline, column_of, early),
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
        # The page rounds the ends when it shows them. The mean is only drawn.
        "low": _listed(np.fmin.reduceat(gaps, edges)),
        "high": _listed(np.fmax.reduceat(gaps, edges)),
        "mean": _listed(mean, digits=6),
        "nan": _sums(np.isnan(values) & present, edges),
        "inf": _sums(np.isinf(values), edges),
    }


def _listed(values: NDArray[Any], digits: int = 9) -> list[float | None]:
    """Nine digits are all that the log has."""
    rounded = (float(f"{value:.{digits}g}") for value in values.tolist())
    return [value if math.isfinite(value) else None for value in rounded]


def _map_of_norms(run: LoggedRun, column_of: list[int], early: range) -> dict[str, Any]:
    modules, norms = list(run.modules[GRAD_NORM]), [step.norms for step in run.steps]
    sample = [norms[index] for index in early[:: math.ceil(len(early) / _MOST_COLUMNS)]]
    largest = _largest(zip(column_of, norms, strict=True), column_of[-1] + 1, len(modules))
    return _heat_map(modules, largest, _largest(enumerate(sample), len(sample), len(modules)))


def _maps_of_health(
    run: LoggedRun, timeline: Timeline, column_of: list[int], early: range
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
        first, end = (bisect.bisect_right(logged, column_of[early[i]]) for i in (0, -1))
        sample = largest[max(first - 1, 0) : end]  # a figure stands until the next is logged
        maps.append({"measure": measure, "logged": logged} | _heat_map(modules, largest, sample))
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


def _heat_map(modules: list[str], largest: NDArray[Any], early: NDArray[Any]) -> dict[str, Any]:
    """The page colours a module against the median of its `early` values, or else its first one."""
    typical = []
    for columns in zip(early.T, largest.T, strict=True):
        some, every = (values[np.isfinite(values) & (values > 0)] for values in columns)
        typical.append(float(np.median(some) if len(some) else every[:1].sum()))
    with np.errstate(over="ignore"):
        heat = base64.b64encode(largest.astype("<f4").tobytes()).decode()
    return {"modules": modules, "heat": heat, "typical": _listed(np.array(typical))}


def _first_to_rise(run: LoggedRun, timeline: Timeline, index: int) -> tuple[str, int] | None:
    """The module whose norm had been above its earlier level for longest before a step."""
    first = max(timeline.attempts[timeline.attempt_of(index)], index - 2 * _BEFORE)
    modules, before = run.modules[GRAD_NORM], run.steps[first:index]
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
            # A norm that was high and has been coming down since did not lead to the fault.
            latest = np.median(ratios[-min(length, 3) :])
            is_up = latest > max(2, 0.75 * np.median(ratios[-length:]))
            if length > 1 and excess[length - 1] >= _LEAST_RISE and is_up:
                rises.append((length, float(excess[length - 1]), name))
    if not rises:
        return None
    length, _, name = max(rises)
    return name, run.steps[index - length].step
