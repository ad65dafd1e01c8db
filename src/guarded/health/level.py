"""Tell from the losses of a run whether it has diverged. This is arithmetic on the host."""

import collections
import math
import statistics

WINDOW = 16  # losses, whose median is the level
FEW = 4  # losses, whose median shows where the level is going

_STAYS = 8  # steps in a row that the level must be too high
# A rise counts if it exceeds these shares, and the noise. The share of the progress so far spares
# a loss that has come close to 0, where a tiny blip is many times the best.
_OF_THE_BEST, _OF_THE_PROGRESS = 0.05, 0.02
_EXPLODED = 4.0  # times the first loss
_SIGMAS, _EARLY_SIGMAS = 1.8, 64.0  # the second is divided by the number of losses so far
_KEPT, _RARE = 256, 0.03  # of so many healthy losses, this share lies above the noise
_LAG = 3  # steps; neighbours may share a part of their batch
_SIGMAS_IN_A_CHANGE = 1.63  # a quarter of the pairs from a normal distribution lie further apart


class Level:
    """The level of the loss, against the best that it has been.

    A warm restart raises the loss on purpose. So the level is compared with the best that was
    reached at the present learning rate or above, if the run has been at such a rate before.
    """

    def __init__(self) -> None:
        self.first: float | None = None
        self.level: float | None = None
        self.best: float | None = None
        self.best_step = 0
        self.proven_rate = 0.0  # the highest learning rate at which the loss has improved
        self.steps_above = 0  # in a row
        self.calm_step = 0  # no rise had begun by then
        self._window: collections.deque[float] = collections.deque(maxlen=WINDOW)
        self._rates: collections.deque[float] = collections.deque(maxlen=2 * WINDOW)
        self._bests: dict[float, float] = {}  # by the band of learning rates that set each
        self._lowest = math.inf  # of those
        self._noise = _Noise()
        self._unproven: collections.deque[float] = collections.deque(maxlen=WINDOW)

    def add(self, step: int, loss: float, rate: float) -> None:
        """Take a finite loss, and the learning rate of its step."""
        self._window.append(loss)
        self._rates.append(rate)
        if len(self._window) < WINDOW:
            return
        level = self.level = statistics.median(self._window)
        if self.first is None:
            self._begin(step, level)
        if self.best is None or level < self.best:
            self.best, self.best_step = level, step
            self.proven_rate = max(self.proven_rate, statistics.median_low(self._rates))
        if level < self._lowest:
            self._lowest = self._bests[_band(self.recent_rate)] = level
        self.steps_above = self.steps_above + 1 if self.is_high(level) else 0
        self._unproven.append(loss - self._lowest)
        if not self.is_high(level, 0.5):
            self.calm_step = step - WINDOW
            if len(self._unproven) == WINDOW:
                self._noise.add(self._unproven[0])  # no rise has followed it

    def _begin(self, step: int, level: float) -> None:
        """A run whose very first updates are too large has only its first loss to show for it."""
        start, *others = self._window
        has_exploded = level > _EXPLODED * start > 0 and min(others[FEW:]) > 2 * start
        self.first = start if has_exploded else level
        if has_exploded:
            self.best, self.best_step = start, step - len(others)
            self._lowest = self._bests[_band(self.recent_rate)] = start
        for loss in self._window:
            self._noise.add(0.0 if has_exploded else loss - level)

    @property
    def has_diverged(self) -> bool:
        return self.steps_above >= _STAYS

    def is_rising(self, times: float = 1.0) -> bool:
        """The last few losses were all so many margins high, though the level may not show it."""
        return len(self._window) >= FEW and self.is_high(min(list(self._window)[-FEW:]), times)

    @property
    def recent_rate(self) -> float:
        """The highest of the learning rates that may have made the present level."""
        return max(self._rates, default=0.0)

    @property
    def reference(self) -> float:
        """What the level is compared with. It is infinite until there is a level."""
        band = _band(self.recent_rate)
        return min((best for at, best in self._bests.items() if at >= band), default=self._lowest)

    @property
    def margin(self) -> float:
        progress = (self.first or 0.0) - (self.best or 0.0)
        shares = _OF_THE_BEST * abs(self._lowest), _OF_THE_PROGRESS * progress
        return max(*shares, self._noise.size())

    def is_high(self, loss: float, share: float = 1.0) -> bool:
        """Whether it lies above the reference by more than this share of the margin."""
        rise = loss - self._lowest
        if self.first is None or rise <= share * _OF_THE_BEST * abs(self._lowest):
            return False  # most steps end here
        return rise > (margin := share * self.margin) and loss - self.reference > margin

    def begin_again(self, level: float | None = None) -> None:
        """The weights or the data are others now. With `level`, nothing better is expected."""
        self._window.clear()
        self._rates.clear()
        self._unproven.clear()
        self.steps_above = 0
        if level is not None and self._bests:
            self._bests = {band: max(best, level) for band, best in self._bests.items()}
            self._lowest = min(self._bests.values())


class _Noise:
    """How far above the best level the losses of a healthy stretch may lie."""

    def __init__(self) -> None:
        self._excesses: collections.deque[float] = collections.deque(maxlen=_KEPT)
        self._size, self._age = 0.0, WINDOW

    def add(self, excess: float) -> None:
        self._excesses.append(excess)
        self._age += 1

    def size(self) -> float:
        if self._age > len(self._excesses) // 4:
            values = list(self._excesses)
            # From changes, so that a trend does not count as noise.
            changes = sorted(abs(b - a) for a, b in zip(values, values[_LAG:], strict=False))
            sigma = changes[3 * len(changes) // 4] / _SIGMAS_IN_A_CHANGE
            later = values[len(values) // 4 :]  # the first losses fall steeply
            rare = sorted(later, reverse=True)[int(_RARE * len(later))]
            self._size = max((_SIGMAS + _EARLY_SIGMAS / len(values)) * sigma, rare)
            self._age = 0
        return self._size


def _band(rate: float) -> float:
    return round(2 * math.log2(rate)) if 0 < rate < math.inf else -math.inf
