"""The alert for a loss that has risen well above its best, and stays there."""

import math
from collections.abc import Sequence

from guarded.health.alerts import LOSS, Alert
from guarded.health.level import Level
from guarded.health.movers import Move

_QUIET = 1000  # steps after an alert, in which the loss may go on rising without another
_QUIET_WHEN_RECOVERED = 50  # it doubles with each alert, since a loss may go up and down for good
_CURE = "if the data has not changed, lower the learning rate; rewind=True would go back by itself"


class LossWatch(Level):
    """One rise gives one alert. One that lasts gives another only if it later doubles."""

    _quiet_until: float = -math.inf
    _alerts = 0
    _told = 0.0  # the size of the rise that the user knows of

    def is_due(self, step: int) -> bool:
        """Whether to give an alert, after the loss of this step has been added."""
        if self.level is None or not (self.steps_above or self._told):
            return False
        rise = self.level - self.reference
        if self._told and not self.is_high(self.level, 0.5):
            self._told = 0.0
            self._quiet_until = step + _QUIET_WHEN_RECOVERED * 2**self._alerts
        elif step < self._quiet_until:
            self._told = self._told and max(self._told, rise)
        elif self.has_diverged and rise > 2 * self._told:
            self._told, self._quiet_until = rise, step + _QUIET
            self._alerts += 1
            return True
        return False

    def alert(self, step: int, moves: Sequence[Move], rewinds: bool) -> Alert:
        assert self.level is not None
        rows = [("best", f"{self.best:.4g}, at step {self.best_step}")]
        rows += [("moved", str(move)) for move in moves]
        rows += [] if rewinds else [("cure", _CURE)]
        return Alert(moves[0].module if moves else "", LOSS, step, self.level, tuple(rows))
