"""What any front end finds out about a fault, and the one function that makes a `Fault` of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from guarded.fault import Fault, Kind, Phase
from guarded.ranks import current_rank
from guarded.records.program import Place

Rows = Sequence[tuple[str, str]]


class Culprit(NamedTuple):
    """One call of an operator that gives the value again. A fault file can hold it."""

    op: Any
    args: Any
    kwargs: Any
    inputs: Sequence[tuple[str, Any]]  # of the user's operator, by name


@dataclasses.dataclass(frozen=True)
class Finding:
    phase: Phase
    kind: Kind
    op: str | None = None
    module: str | None = None
    module_type: str | None = None
    tensor: str | None = None
    place: Place | None = None
    other_places: Sequence[Place | None] = ()  # that the probes leave open
    exact: bool = False
    rank: int | None = None  # if it is not this one
    seen: Rows = ()  # at its birth and on its way
    outputs: str | None = None  # of a watched module that held it
    reached: str | None = None
    gradients: Rows = ()  # that came back to watched modules
    why: str | None = None
    caveat: str | None = None  # why it is not exact
    note: str | None = None
    culprit: Culprit | None = None  # if no graph can be replayed in its place
    samples: Sequence[int] = ()  # the rows of the batch at fault


def describe(finding: Finding, step: int = 0) -> Fault:
    file, line = finding.place or (None, None)
    rows = [
        *finding.seen,
        ("outputs", finding.outputs),
        ("reached", finding.reached),
        *finding.gradients,
        ("why", finding.why),
        ("note", finding.caveat and f"not exact: {finding.caveat}"),
        ("note", finding.note),
    ]
    return Fault(
        phase=finding.phase,
        kind=finding.kind,
        op=finding.op,
        module=finding.module,
        file=file,
        line=line,
        tensor=finding.tensor,
        step=step,
        rank=current_rank() if finding.rank is None else finding.rank,
        exact=finding.exact,
        suspects=tuple(dict.fromkeys(filter(None, [finding.place, *finding.other_places]))),
        module_type=finding.module_type,
        details=tuple((label, text) for label, text in rows if text),
        samples=tuple(finding.samples),
    )


def with_rows(fault: Fault, *rows: tuple[str, str]) -> Fault:
    """For what happened to a fault after it was found."""
    return dataclasses.replace(fault, details=(*fault.details, *rows))
