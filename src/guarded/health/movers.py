"""Find the modules whose figures rose first when the loss did."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from guarded.health.alerts import quoted

History = Sequence[tuple[int, float]]  # the values of one figure, each with its step

_RISEN = 2.0  # times its earlier level
_EARLIER = 32  # values, whose median is that level
MOST_NAMED = 3


class Move(NamedTuple):
    module: str
    measure: str
    after: int  # the last step at which the figure was seen to be usual
    usual: float
    peak: float

    @property
    def growth(self) -> float:
        return self.peak / self.usual if math.isfinite(self.peak) else math.inf

    def __str__(self) -> str:
        if not math.isfinite(self.peak):
            return f"{quoted(self.module)}: its {self.measure} is {self.peak}"
        return (
            f"{quoted(self.module)}: its {self.measure} rose from {self.usual:.3g} to "
            f"{self.peak:.3g}, after step {self.after}"
        )


def first_to_move(histories: Mapping[tuple[str, str], History], calm: int) -> list[Move]:
    """`histories` are by measure and module. Up to the step `calm`, the loss was healthy."""
    moves = (_move(module, measure, h, calm) for (measure, module), h in histories.items())
    first: dict[str, Move] = {}
    for move in sorted(filter(None, moves), key=lambda move: (move.after, -move.growth)):
        first.setdefault(move.module, move)
    return list(first.values())[:MOST_NAMED]


def _move(module: str, measure: str, history: History, calm: int) -> Move | None:
    start = sum(step <= calm for step, _ in history) or max(1, len(history) // 4)
    earlier = [value for _, value in history[:start][-_EARLIER:]]
    if not earlier:
        return None
    # A figure that is only sampled has few values, and those may still be growing healthily.
    usual = statistics.median(earlier) if len(earlier) == _EARLIER else max(earlier)
    later = [value for _, value in history[start:]]
    if (broken := next(itertools.filterfalse(math.isfinite, later), None)) is not None:
        return Move(module, measure, -1, usual, broken)
    peak, limit = max(later, default=0.0), max(_RISEN * usual, *earlier)
    if not (usual > 0 and peak > limit):
        return None
    # The rise that led to the peak, since noise may have passed the limit before that.
    before = start + later.index(peak)
    while history[before][1] > limit:
        before -= 1
    return Move(module, measure, history[before][0], usual, peak)
