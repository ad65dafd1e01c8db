"""The lines of a run log. docs/files.md describes them."""

import json
import linecache
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from guarded.fault import Fault, places_of, short_path

FORMAT = "guarded.runlog"
VERSION = 3

_MOST_SOURCES = 5
_LONGEST_ERROR = 300  # characters


def path_of_rank(path: str, rank: int) -> str:
    stem, extension = os.path.splitext(path)
    return f"{stem}.rank{rank}{extension}" if rank else path


def metric_name(measure: str, module: str) -> str:
    """The outermost module has an empty name, and is called "root" here."""
    return f"{measure}/{module or 'root'}"


def start(rank: int) -> str:
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return _line(type="start", format=FORMAT, version=VERSION, rank=rank, time=now)


def modules(names: Sequence[str]) -> str:
    return _line(type="modules", names=list(names))


class Pace(NamedTuple):
    """What the host knows of a step when it takes it."""

    time: float  # since the epoch
    lr: float | None  # of the first group, as the user has set it
    rate_factor: float = 1.0
    is_test: bool = False  # of a rewind, so it updates nothing

    @property
    def rate_in_effect(self) -> float:
        return (self.lr or 0.0) * self.rate_factor


def step(
    number: int,
    loss: float | None,
    norm: float,
    clip: float,
    skipped: bool,
    norms: Sequence[float],
    pace: Pace | None = None,
) -> str:
    by_module = ",".join([_number(value, ".4g") for value in norms])
    return (
        f'{{"type":"step","step":{number},"loss":{_number(loss)},"norm":{_number(norm)},'
        f'"clip":{_number(clip)},"skipped":{"true" if skipped else "false"},'
        f'{"" if pace is None else _fields_of(pace)}"norms":[{by_module}]}}\n'
    )


def _fields_of(pace: Pace) -> str:
    text = f'"time":{pace.time:.3f},"lr":{_number(pace.lr, ".6g")},'
    if pace.rate_factor != 1:
        text += f'"rate_factor":{_number(pace.rate_factor)},'
    return text + '"test":true,' if pace.is_test else text


def fault(fault: Fault) -> str:
    """The blamed lines are copied, since the log may be read where the code is not. No others are:
    a log gets passed around, and the next line may hold a key."""
    sources = []
    for file, line in places_of(fault)[:_MOST_SOURCES]:
        text = [row.rstrip() for row in linecache.getlines(file)[line - 1 : line]]
        sources.append({"file": short_path(file), "line": line, "first": line, "text": text})
    return _line(type="fault", fault=fault.to_dict(), report=str(fault), sources=sources)


def health(number: int, figures: Mapping[tuple[str, str], float]) -> str:
    """`figures` are finite, and their keys are a measure and a module."""
    by_measure: dict[str, dict[str, float]] = {}
    for (measure, module), value in figures.items():
        by_measure.setdefault(measure, {})[module] = float(f"{value:.4g}")
    return _line(type="health", step=number, figures=by_measure)


def alert(fields: Mapping[str, Any], report: str, rank: int) -> str:
    value = fields["value"] if math.isfinite(fields["value"]) else "Infinity"
    return _line(type="alert", alert={**fields, "value": value}, report=report, rank=rank)


def rewind(fields: Mapping[str, Any], report: str, rank: int) -> str:
    return _line(type="rewind", rewind=dict(fields), report=report, rank=rank)


def end(how: str, error: BaseException | None = None) -> str:
    """`how` is "exit", "error" or "sigterm"."""
    if error is None:
        return _line(type="end", how=how)
    text = f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")
    return _line(type="end", how=how, error=text[:_LONGEST_ERROR])


def lost(count: int) -> str:
    return _line(type="lost", count=count)


def _line(**fields: Any) -> str:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False) + "\n"


def _number(value: float | None, digits: str = ".9g") -> str:
    """JSON has no NaN or Inf, so they are strings, which `float` reads back."""
    if value is None:
        return "null"
    if math.isfinite(value):
        return format(value, digits)
    return '"NaN"' if math.isnan(value) else '"Infinity"' if value > 0 else '"-Infinity"'
