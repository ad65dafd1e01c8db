"""How much shorter a step's batch is than the recent ones.

A mean over an eighth of the rows gives each row eight times its weight. So the spike rule allows
such a step, as the last of an epoch, eight times the norm.
"""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence

from guarded.optim.arguments import Seen
from guarded.records.entry import Entry

_RECENT = 15  # steps
_MOST_ARGUMENTS = 4


class Batches:
    def __init__(self) -> None:
        self._recent: collections.deque[list[int]] = collections.deque(maxlen=_RECENT)

    def shortness(self, entries: Sequence[Entry], eager: Sequence[Seen]) -> float:
        """At least 1. Of the step that these entries, or else these eager calls, make up."""
        given = {run.call: run.call.given for entry in entries for run in entry.around}
        found = (_sizes(shapes.values()) for shapes in given.values() if shapes)
        calls = list(filter(None, found)) or list(filter(None, (_sizes(c.shapes) for c in eager)))
        if not calls:
            return 1.0
        # Any argument may be the batch. The last micro-batch may be short, or there may be fewer.
        now = [total(sizes) for sizes in zip(*calls, strict=False) for total in (min, sum)]
        self._recent.append(now)
        usual = map(statistics.median_high, zip(*self._recent, strict=False))
        return float(max(1, *(size / own for size, own in zip(usual, now, strict=False))))


def _sizes(shapes: Iterable[Sequence[int]]) -> list[int]:
    """In elements, since the batch need not be the first dimension."""
    return [size for shape in shapes if len(shape) and (size := math.prod(shape))][:_MOST_ARGUMENTS]
