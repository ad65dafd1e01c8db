"""The course of a logged loss, in levels: medians of a few steps, which no one batch can move."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_STEPS = 16  # of a level
_LAST_STEPS = 3  # that show a blow-up which is too young to move a level


class Median(NamedTuple):
    value: float
    at: int  # the index of its middle step


class Course(NamedTuple):
    first: Median
    best: Median
    last: Median
    has_risen: bool  # it ends well above its best
    surge: Median | None  # the first level that was twice the best before it, beyond all noise


@np.errstate(all="ignore")
def course_of(loss: NDArray[Any], indices: NDArray[Any], since: int = 0) -> Course | None:
    """Over the steps with these indices. The best level is sought from index `since` on."""
    indices = indices[np.isfinite(loss[indices])]
    if not len(indices):
        return None
    first = Median(float(np.median(loss[indices[: _length(indices)]])), int(indices[0]))
    indices = indices[min(indices.searchsorted(since), len(indices) - 1) :]
    length = _length(indices)
    blocks = indices[len(indices) % length :].reshape(-1, length)
    middles = blocks[:, length // 2].tolist()
    levels = list(map(Median, np.median(loss[blocks], axis=1).tolist(), middles))
    # The differences of neighbours measure noise, and leave a trend out.
    noises = np.abs(np.diff(loss[blocks])).sum(axis=1) / max(length - 1, 1)
    latest, last = float(loss[indices[-_LAST_STEPS:]].min()), levels[-1].value
    if latest - last > 9 * abs(last) + 3 * np.median(noises[-5:]):
        levels.append(Median(latest, int(indices[-1])))
    best, surge, margin = levels[0], None, 0.0
    for number, level in enumerate(levels):
        if level.value <= best.value:
            best, size = level, abs(level.value)
            noise = float(np.median(noises[max(0, number - 4) : number + 1]))
            # Near 0, a rise is also held against what the run had gained, up to a tenfold one.
            margin = max(3 * noise, size / 10, min((first.value - best.value) / 20, 9 * size))
        elif surge is None and level.value - best.value > max(2 * margin, abs(best.value)):
            surge = level
    best = first if not since and first.value < best.value else best
    return Course(first, best, levels[-1], levels[-1].value - best.value > margin, surge)


def _length(indices: NDArray[Any]) -> int:
    """A short run has shorter levels, so that its start and its end can differ."""
    return min(max(len(indices) // 4, min(len(indices) // 2, 4), 1), _STEPS)
