"""A fault, the error that carries it, and its message."""

import contextlib
import dataclasses
import linecache
import math
import operator
import os
from collections.abc import Iterable
from typing import Any, Literal

Phase = Literal["input", "parameter", "forward", "backward", "optimizer", "outside"]
Kind = Literal["nan", "inf", "spike"]

_MOST_SUSPECTS_SHOWN = 5
_MOST_SAMPLES_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Fault:
    """A non-finite value that reached something that matters, or a spike, and where it began.

    `str(fault)` is the report. `details` holds the rows of it that no other field gives.
    `samples` are the rows of the batch at fault, worst first, within its `microbatch` and `rank`.

    >>> fault = guarded.Fault(phase="input", kind="nan", tensor="x", step=3, exact=True)
    >>> print(fault)
    NaN came in with the input `x`, step 3
    >>> fault.to_dict()["phase"]
    'input'
    """

    phase: Phase
    kind: Kind
    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    tensor: str | None = None
    step: int = 0
    microbatch: int = 0
    rank: int = 0
    exact: bool = False
    suspects: tuple[tuple[str, int], ...] = ()
    module_type: str | None = None
    details: tuple[tuple[str, str], ...] = ()
    # (file, line, text) as they were, for a fault that is read away from its source files.
    source_lines: tuple[tuple[str, int, str], ...] = dataclasses.field(
        default=(), compare=False, repr=False
    )
    samples: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "samples", tuple(map(operator.index, self.samples)))

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain JSON values."""
        fields = dataclasses.asdict(self)
        del fields["source_lines"]
        fields["suspects"] = [list(place) for place in self.suspects]
        fields["details"] = [list(row) for row in self.details]
        fields["samples"] = list(self.samples)
        return fields

    def __str__(self) -> str:
        rows = []
        if self.module is not None and (self.module or self.module_type):
            of_type = f" ({self.module_type})" if self.module_type else ""
            rows.append(("module", f"{self.module or 'the model itself'}{of_type}"))
        if not self.exact and len(self.suspects) > 1:
            shown = self.suspects[:_MOST_SUSPECTS_SHOWN]
            rows += [("suspects", self._source(*place)) for place in shown]
            if len(self.suspects) > len(shown):
                rows.append(("suspects", f"and {len(self.suspects) - len(shown)} more"))
        elif self.file and self.line:
            rows.append(("source", self._source(self.file, self.line)))
        if self.samples:
            rows.append(("samples", self._samples()))
        return as_report(self._headline(), (*rows, *self.details))

    def _source(self, file: str, line: int) -> str:
        kept = [text for *place, text in self.source_lines if place == [file, line]]
        text = kept[0] if kept else linecache.getline(file, line)
        return f"{short_path(file)}:{line}   {text.strip()}".rstrip()

    def _samples(self) -> str:
        shown = ", ".join(map(str, self.samples[:_MOST_SAMPLES_SHOWN]))
        if len(self.samples) == 1:
            return f"row {shown} of the batch"
        more = len(self.samples) - _MOST_SAMPLES_SHOWN
        return f"rows {shown}{f' and {more} more' if more > 0 else ''} of the batch, worst first"

    def _headline(self) -> str:
        likely = "" if self.exact else "probably "
        op = f" of `{self.op}`" if self.op else ""
        what = {
            "input": f"{likely}came in with the input `{self.tensor}`",
            "parameter": f"{likely}was stored in `{self.tensor}`",
            "forward": f"{likely}born in the forward pass{op}",
            "backward": f"{likely}born in the backward pass{op}",
            "optimizer": f"{likely}born in the optimizer's update of `{self.tensor}`",
            "outside": f"{likely}born in `{self.op}`, in code that is not guarded"
            if op
            else "came from code that is not guarded",
        }[self.phase]
        when = f"step {self.step}"
        when += f", micro-batch {self.microbatch}" if self.microbatch else ""
        when += f", rank {self.rank}" if self.rank else ""
        if self.kind == "spike":
            return f"Gradient spike, {when}"
        return f"{'NaN' if self.kind == 'nan' else 'Inf'} {what}, {when}"


class NonFiniteError(RuntimeError):
    """Raised for a fault, which is in `.fault`.

    >>> error = guarded.NonFiniteError(guarded.Fault(phase="forward", kind="inf", op="log"))
    >>> error.fault.op
    'log'
    """

    __module__ = "guarded"

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


def as_report(headline: str, rows: Iterable[tuple[str, str]]) -> str:
    lines, previous = [headline], None
    for label, text in rows:
        lines.append(f"  {'' if label == previous else label:<8} {text}")
        previous = label
    return "\n".join(lines)


def kind_of(reading: float) -> Kind:
    return "nan" if math.isnan(reading) else "inf"


def places_of(fault: Fault) -> list[tuple[str, int]]:
    """Its own source line, then those of the other suspects."""
    own = [(fault.file, fault.line)] if fault.file and fault.line else []
    return list(dict.fromkeys([*own, *fault.suspects]))


def short_path(file: str) -> str:
    with contextlib.suppress(OSError):  # the working directory may be gone
        file = file.removeprefix(os.getcwd() + os.sep)
    return file
