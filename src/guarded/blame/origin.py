"""What either tier of blame finds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from guarded.blame.links import Site
from guarded.blame.replay import Replay
from guarded.fault import Kind
from guarded.records.record import Record


@dataclasses.dataclass(frozen=True)
class Origin:
    sites: Sequence[Site]  # likeliest first
    kind: Kind
    exact: bool = False
    path: Sequence[Site] = ()  # from the origin to the fault
    mask: Site | None = None  # where the deliberate Inf was written that the culprit misused
    inputs: Sequence[tuple[str, Any]] = ()  # of the user's operator, by name
    caveat: str | None = None  # why it is not exact
    replays: Mapping[Record, Replay] = dataclasses.field(default_factory=dict)
