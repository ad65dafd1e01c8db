"""What either tier of blame finds."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from guarded.blame.finding import Finding
from guarded.blame.links import Site
from guarded.blame.replay import Replay
from guarded.fault import Kind, Phase
from guarded.records.record import Record

log = logging.getLogger("guarded")


@dataclasses.dataclass(frozen=True)
class Origin:
    sites: Sequence[Site]  # likeliest first
    kind: Kind
    exact: bool = False
    path: Sequence[Site] = ()  # from the origin to the fault
    mask: Site | None = None  # where the deliberate Inf was written that the culprit misused
    inputs: Sequence[tuple[str, Any]] = ()  # of the user's operator, by name
    inputs_are_later: bool = False  # they were computed from buffers that have changed since
    caveat: str | None = None  # why it is not exact
    replays: Mapping[Record, Replay] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def if_possible(what: str) -> Iterator[None]:
    """For a search that only adds to a report or an error, which matters more than it does.

    A replay may run out of memory, and after an assertion on a GPU nothing can be read.
    """
    try:
        yield
    except Exception:
        log.debug("looking for %s failed", what, exc_info=True)


def failure(error: Exception, phase: Phase, kind: Kind, reached: str | None = None) -> Finding:
    log.exception("guarded found a fault but failed to find its origin")
    return Finding(phase, kind, reached=reached, note=f"finding the origin failed: {error!r}")
