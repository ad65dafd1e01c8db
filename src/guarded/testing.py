"""Test on a CPU what a program does when verdicts arrive late, as they do on a GPU."""

import contextlib
import dataclasses
from collections.abc import Iterator

from guarded.records import verdict

__all__ = ["held_back"]


@dataclasses.dataclass
class Clock:
    """Stands for a device that is `delay` ticks behind the host."""

    delay: int
    now: int = 0
    waits: int = 0  # how often the host had to wait for it
    capturing: bool = False  # as inside `torch.cuda.graph`

    def tick(self) -> None:
        self.now += 1


@contextlib.contextmanager
def held_back(ticks: int) -> Iterator[Clock]:
    """Make CPU verdicts arrive `ticks` calls of `clock.tick()` late. `clock.waits` counts waits.

    Ranks then read a verdict that they share two steps after it was made, as on a GPU, so all of
    them must hold theirs back.

    >>> log = torch.compile(torch.log, backend=guarded.backend(inner="aot_eager", on_fault=print))
    >>> with guarded.testing.held_back(1) as clock:
    ...     _ = log(-torch.ones(2))
    ...     clock.tick()
    ...     guarded.poll()
    NaN born in the forward pass of `log`...
    >>> clock.waits
    0
    """
    if type(ticks) is not int or ticks < 0:
        raise ValueError(f"ticks must be a whole number >= 0, not {ticks!r}")
    previous, clock = verdict.clock, Clock(ticks)
    verdict.clock = clock
    try:
        yield clock
    finally:
        verdict.clock = previous
        clock.now += ticks
