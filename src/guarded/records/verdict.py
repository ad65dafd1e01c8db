"""Bring a vector of readings from the device to the host without waiting for it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class Verdict:
    """The only place where the healthy path reads a tensor."""

    __slots__ = ("_event", "_fired", "_host", "_values", "clean", "vector")

    def __init__(self, vector: Tensor) -> None:
        self.vector = self._host = vector
        self.clean = False  # it has been read, and no probe has fired
        self._values: list[float] | None = None
        self._fired: list[int] | None = None
        self._event: Any = None
        if vector.is_cpu:
            if _clock is None:
                self._values = values = vector.tolist()
                self.clean = math.isfinite(sum(values))
            else:
                self._event = _Delay(_clock)
        elif vector.device.type in _HAVE_EVENTS:
            self._host = vector.to("cpu", non_blocking=True)  # into pinned memory
            self._event = torch.Event(vector.device)
            self._event.record(torch.accelerator.current_stream(vector.device))
        else:
            self._event = _Delay(None)  # a lazy device would have to run to tell

    def arrived(self) -> bool:
        if self._event is not None and self._event.query():
            self._event = None
        return self._event is None

    def values(self) -> list[float]:
        """The readings. Waits unless the verdict has arrived."""
        if self._values is None:
            if self._event is not None:
                self._event.synchronize()
                self._event = None
            self._values = self._host.tolist()
        return self._values

    def fired(self) -> list[int]:
        """The positions of the non-finite readings. Waits unless the verdict has arrived."""
        if self._fired is None:
            values = self.values()
            clean = self.clean or math.isfinite(sum(values))
            self._fired = [] if clean else [i for i, v in enumerate(values) if not math.isfinite(v)]
            self.clean = not self._fired
        return self._fired


_HAVE_EVENTS = ("cuda", "xpu")


def reads_at_once(device: torch.device) -> bool:
    return device.type == "cpu" and _clock is None


class Clock:
    """Counts the steps of a loop that runs under `held_back`."""

    def __init__(self, delay: int) -> None:
        self.delay, self.now, self.waits = delay, 0, 0

    def tick(self) -> None:
        self.now += 1


class _Delay:
    """An event that fires some ticks from now, or never."""

    def __init__(self, clock: Clock | None) -> None:
        self.clock = clock
        self.due = clock.now + clock.delay if clock else 0

    def query(self) -> bool:
        return self.clock is not None and self.clock.now >= self.due

    def synchronize(self) -> None:
        if self.clock is not None and not self.query():
            self.clock.waits += 1


_clock: Clock | None = None


@contextlib.contextmanager
def held_back(ticks: int) -> Iterator[Clock]:
    """Make CPU verdicts arrive late, as a GPU's do. For tests and benchmarks."""
    global _clock
    previous, clock = _clock, Clock(ticks)
    _clock = clock
    try:
        yield clock
    finally:
        _clock = previous
        clock.now += ticks
