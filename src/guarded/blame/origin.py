"""What either tier of blame finds."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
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


def failure(error: Exception, phase: Phase, kind: Kind, reached: str | None = None) -> Finding:
    log.exception("guarded found a fault but failed to find its origin")
    return Finding(phase, kind, reached=reached, note=f"finding the origin failed: {error!r}")
