"""Reduce a history to a few thousand columns, whatever its length.

A column keeps the extremes of its steps, so no spike is lost. Around skips, faults and the largest
spikes, each step has a column of its own.

The horizontal axis counts positions. A position is the step number, shifted wherever a resumed run
goes back to an earlier step, so that the abandoned attempt stays in view.
"""

import base64
import bisect
import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guarded.runlog.reading import History, LoggedFault

_CELLS = 400_000  # of the heat map, outside the detailed stretches
_FEWEST_COLUMNS, _MOST_COLUMNS = 1200, 8000
_MOST_DETAILED = 16
_BEFORE, _AFTER = 96, 32  # the steps around an incident that are shown singly
_SPIKE = 4.0  # times the values before it
_LEAST_RISE = 6.0  # doublings, summed over steps; less is noise

# A norm in the heat map is 16 bits: one of these, or 256 steps for each power of two from 2**-100.
_ABSENT, _ZERO, _INF, _NAN = 0, 1, 65534, 65535


@dataclasses.dataclass(frozen=True)
class Placed:
    """A fault on the horizontal axis."""

    fault: LoggedFault
    position: int | None
    rise: tuple[str, int] | None  # the module whose norm rose first before it, and from which step


def summarise(history: History) -> tuple[dict[str, Any], list[Placed]]:
    """What the page's script draws, and the faults in order."""
    if not history.steps:
        return {"start": [], "end": []}, [Placed(fault, None, None) for fault in history.faults]
    steps = np.asarray(history.steps)
    back = np.concatenate([[0], np.maximum(0, steps[:-1] + 1 - steps[1:])])
    positions = steps + np.cumsum(back)
    attempts = np.concatenate([[0], np.flatnonzero(back)])
    loss, norm = np.asarray(history.loss), np.asarray(history.norm)
    skipped = np.frombuffer(history.skipped, bool)

    indices = [_index_of(fault, steps, attempts, skipped) for fault in history.faults]
    faults = sorted(zip(indices, history.faults, strict=True), key=lambda pair: pair[0])
    rises = {index: _first_to_rise(history, index) for index in sorted(set(indices))[:200]}
    placed = [Placed(fault, int(positions[i]), rises.get(i)) for i, fault in faults]

    incidents = _incidents(sorted(indices), skipped, loss, norm)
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
        "faults": sorted({place.position for place in placed if place.position is not None}),
        "incidents": sorted(int(positions[index]) for index in incidents),
        "totals": {"skips": int(skipped.sum()), "clips": int(clipped.sum())},
        **_heat(history, edges),
    }
    return data, placed


def _index_of(
    fault: LoggedFault, steps: NDArray[Any], attempts: NDArray[Any], skipped: NDArray[Any]
) -> int:
    """The entry of a fault's step, or the nearest one if that step was never logged."""
    bounds = [*attempts.tolist(), len(steps)]

    def within(attempt: int) -> int:
        first, end = bounds[attempt], bounds[attempt + 1]
        return first + min(int(np.searchsorted(steps[first:end], fault.step)), end - first - 1)

    if fault.near is not None:
        return within(bisect.bisect_right(bounds, min(max(fault.near, 0), len(steps) - 1)) - 1)
    found = map(within, range(len(attempts)))
    return max(found, key=lambda index: (steps[index] == fault.step, skipped[index], index))


def _incidents(
    faults: list[int], skipped: NDArray[Any], loss: NDArray[Any], norm: NDArray[Any]
) -> list[int]:
    """The steps most worth a close look: the first and last faults, then skips, then spikes."""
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
    for index in (*faults[:1], *faults[-1:], *skips[-1:], *spikes, *faults, *skips):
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
    ordinary = [codes[(codes > _ZERO) & (codes < _INF)] for codes in sample.T]
    return {
        "heat": base64.b64encode(largest.astype("<u2").tobytes()).decode(),
        "typical": [int(np.median(codes)) if len(codes) else _ABSENT for codes in ordinary],
    }


def _codes(norms: NDArray[np.float32]) -> NDArray[np.uint16]:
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
