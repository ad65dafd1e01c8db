"""What either tier of blame finds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from guarded.blame.links import Site
from guarded.fault import Kind


@dataclasses.dataclass(frozen=True)
class Origin:
    sites: Sequence[Site]  # likeliest first
    kind: Kind
    exact: bool = False
    path: Sequence[Site] = ()  # from the origin to the fault
    mask: Site | None = None  # where the deliberate Inf was written that the culprit misused
    inputs: Sequence[tuple[str, Any]] = ()  # of the user's operator, by name
    caveat: str | None = None  # why it is not exact
