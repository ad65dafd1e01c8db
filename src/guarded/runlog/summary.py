"""Reduce a history to a few thousand columns, whatever its length.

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
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guarded.runlog.reading import Health, History, LoggedFault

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


def group_of(event: LoggedFault) -> str:
    return {"alert": "alerts", "spike": "spikes"}.get(event.kind, "faults")


@dataclasses.dataclass(frozen=True)
class Placed:
    """A fault or an alert on the horizontal axis."""

    fault: LoggedFault
    position: int | None
    rise: tuple[str, int] | None  # the module whose norm rose first before it, and from which step


class Timeline:
    """Finds the entries that records belong to, in a history with at least one step."""

    def __init__(self, history: History) -> None:
        self.steps, self.skipped = np.asarray(history.steps), np.frombuffer(history.skipped, bool)
        back = np.concatenate([[0], np.maximum(0, self.steps[:-1] + 1 - self.steps[1:])])
        self.positions = self.steps + np.cumsum(back)
        self.attempts = np.concatenate([[0], np.flatnonzero(back)])  # the first entry of each
        self._bounds = [*self.attempts.tolist(), len(self.steps)]

    def entry_of(self, record: LoggedFault | Health) -> int:
        """That of the record's step, or the nearest one if that step was never logged."""
        steps, bounds = self.steps, self._bounds

        def within(attempt: int) -> int:
            first, end = bounds[attempt], bounds[attempt + 1]
            return first + min(int(steps[first:end].searchsorted(record.step)), end - first - 1)

        if record.near is not None:
            near = min(max(record.near, 0), len(steps) - 1)
            return within(bisect.bisect_right(bounds, near) - 1)
        found = map(within, range(len(self.attempts)))
        return max(found, key=lambda i: (steps[i] == record.step, self.skipped[i], i))


def summarise(history: History) -> tuple[dict[str, Any], list[Placed]]:
    """What the page's script draws, and the alerts and faults in order."""
    events = [*history.alerts, *history.faults]
    if not history.steps:
        return {"start": [], "end": []}, [Placed(event, None, None) for event in events]
    timeline = Timeline(history)
    steps, positions, attempts = timeline.steps, timeline.positions, timeline.attempts
    loss, norm, skipped = np.asarray(history.loss), np.asarray(history.norm), timeline.skipped

    ordered = sorted(((timeline.entry_of(e), e) for e in events), key=lambda pair: pair[0])
    of_faults = sorted({index for index, event in ordered if event.kind != "alert"})
    rises = {index: _first_to_rise(history, index) for index in of_faults[:200]}
    placed = [Placed(event, int(positions[i]), rises.get(i)) for i, event in ordered]

    # The first of each kind, before a crowd of another kind can take all the places.
    firsts = {event.kind: index for index, event in reversed(ordered)}
    chosen = [*sorted(firsts.values()), *(index for index, _ in ordered[-1:] + ordered)]
    incidents = _incidents(chosen[: len(firsts) + 1], chosen, skipped, loss, norm)
    edges = _edges(len(steps), len(history.modules), incidents, attempts)
    last = np.append(edges[1:], len(steps)) - 1
    clipped = (np.asarray(history.clip) < 1) & ~skipped
    data = {
        "start": positions[edges].tolist(),
        "end": (positions[last] + 1).tolist(),
        "step": steps[edges].tolist(),
        "count": (last + 1 - edges).tolist(),
        "loss": _series(loss, np.frombuffer(history.has_loss, bool), edges),
        "norm": _series(norm, np.ones(len(norm), bool), edges),
        "skips": _sums(skipped, edges),
        "clips": _sums(clipped, edges),
        "modules": list(history.modules),
        "attempts": [[int(positions[i]), int(positions[i] - steps[i])] for i in attempts],
        "resumes": sorted({int(positions[i]) for i in history.starts if 0 < i < len(steps)}),
        **{
            name: sorted({int(positions[i]) for i, event in ordered if group_of(event) == name})
            for name in GROUPS
        },
        "incidents": sorted(int(positions[index]) for index in incidents),
        "totals": {"skips": int(skipped.sum()), "clips": int(clipped.sum())},
        **_heat(history, edges),
        "health": _health(history, timeline, edges),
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
    """The first entry of each column."""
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


def _heat(history: History, edges: NDArray[Any]) -> dict[str, Any]:
    """The largest norm of each module in each column, and what is typical of each module."""
    largest = np.zeros((len(edges), len(history.modules)), np.uint16)
    stride = math.ceil(len(history.steps) / _MOST_COLUMNS)
    sample = np.zeros((math.ceil(len(history.steps) / stride), len(history.modules)), np.uint16)
    for block in history.blocks:
        codes = _codes(block.norms)
        entries = np.arange(block.first, block.first + len(codes))
        columns, firsts = np.unique(np.searchsorted(edges, entries, "right") - 1, return_index=True)
        modules = np.array(block.modules)
        cells = np.ix_(columns, modules)
        largest[cells] = np.maximum(largest[cells], np.maximum.reduceat(codes, firsts))
        sampled = entries % stride == 0
        sample[np.ix_(entries[sampled] // stride, modules)] = codes[sampled]
    return _map(largest, sample)


def _health(history: History, timeline: Timeline, edges: NDArray[Any]) -> list[dict[str, Any]]:
    """A heat map for each measure, of only those columns in which it was logged."""
    if not history.figures:
        return []
    records = history.health
    entries = np.repeat(list(map(timeline.entry_of, records)), [len(r.columns) for r in records])
    columns = np.searchsorted(edges, entries, "right") - 1
    figures = np.fromiter(itertools.chain.from_iterable(r.columns for r in records), np.int64)
    values = np.concatenate([record.values for record in records])
    by_measure: dict[str, dict[str, int]] = {}
    for (measure, module), figure in history.figures.items():
        by_measure.setdefault(measure, {})[module] = figure
    maps = []
    for measure, modules in list(by_measure.items())[:_MOST_MEASURES]:
        rows = np.full(len(history.figures), -1)
        rows[list(modules.values())] = np.arange(len(modules))
        mine = rows[figures] >= 0
        logged, places = np.unique(columns[mine], return_inverse=True)
        with np.errstate(all="ignore"):  # a map shows the largest, and of headroom the least is bad
            shown = 1 / values[mine] if measure == "headroom" else np.maximum(values[mine], 0)
        largest = np.zeros((len(logged), len(modules)), np.uint16)
        np.maximum.at(largest, (places, rows[figures[mine]]), _codes(shown))
        described = {"measure": measure, "modules": list(modules), "logged": logged.tolist()}
        maps.append(described | _map(largest, largest))
    return maps


def _map(largest: NDArray[np.uint16], sample: NDArray[np.uint16]) -> dict[str, Any]:
    ordinary = [codes[(codes > _ZERO) & (codes < _INF)] for codes in sample.T]
    return {
        "heat": base64.b64encode(largest.astype("<u2").tobytes()).decode(),
        "typical": [int(np.median(codes)) if len(codes) else _ABSENT for codes in ordinary],
    }


def _codes(norms: NDArray[Any]) -> NDArray[np.uint16]:
    with np.errstate(all="ignore"):
        codes = np.rint(np.clip((np.log2(np.abs(norms)) + 100) * 256, _ZERO + 1, _INF - 1))
    special = [np.isnan(norms), np.isinf(norms), norms == 0]
    return np.select(special, [_NAN, _INF, _ZERO], codes).astype(np.uint16)


def _first_to_rise(history: History, index: int) -> tuple[str, int] | None:
    """The module whose norm had been above its earlier level for longest before an entry."""
    first = max(0, index - 2 * _BEFORE)
    window = np.full((index - first, len(history.modules)), np.nan, np.float32)
    for block in history.blocks:
        low, high = max(first, block.first), min(index, block.first + len(block.norms))
        if low < high:
            rows = block.norms[low - block.first : high - block.first]
            window[low - first : high - first, block.modules] = rows
    rises = []
    for name, norms in zip(history.modules, window.T, strict=True):
        earlier = norms[: len(norms) // 2]
        earlier = earlier[np.isfinite(earlier)]
        if len(earlier) >= 4 and (level := float(np.median(earlier))) > 0:
            # Summed back from the fault, the excess over twice that level peaks where it began.
            ratios = np.where(np.isfinite(norms), norms.astype(float) / level, 1.0)
            excess = np.cumsum(np.log2(np.maximum(ratios[::-1], 1.0) / 2))
            length = int(np.argmax(excess)) + 1
            if length > 1 and excess[length - 1] >= _LEAST_RISE:
                rises.append((length, float(excess[length - 1]), name))
    if not rises:
        return None
    length, _, name = max(rises)
    return name, history.steps[index - length]
